"""Run the series over every supported release."""

from __future__ import annotations

from tabulate import tabulate

from ..build import fingerprints
from ..build.generate import Generation, Status, generate
from ..errors import ConflictError
from ..inputs import releases
from ..project import FINGERPRINTS, Project
from . import report

CHANGED = "changed"


def matrix(project: Project, accept: bool) -> str:
    """Return patches against releases. With `accept`, record the fingerprints of exactly these."""
    patches = project.patches()
    pinned = generate(project, project.pinned_upstream(), patches)
    by_input = {pinned.upstream.pin.input_sha256: pinned}
    columns: dict[str, Generation] = {}
    for version in releases.SUPPORTED:
        upstream = releases.fetch(version)
        if upstream.pin.input_sha256 not in by_input:
            by_input[upstream.pin.input_sha256] = generate(project, upstream, patches)
        columns[version] = by_input[upstream.pin.input_sha256]

    failed = [generation for generation in by_input.values() if not generation.ok]
    accepted = fingerprints.read(project)
    news = []
    if accept and not failed:
        news = [
            report.changed(fingerprints.changes(accepted, pinned, g)) for g in by_input.values()
        ]
        accepted = fingerprints.including({}, by_input.values())
        project.write({FINGERPRINTS: fingerprints.dumps(accepted)})

    cells = {version: _cells(accepted, pinned, column) for version, column in columns.items()}
    table: str = tabulate({"patch": [patch.name for patch in patches], **cells}, "keys", "github")
    if failed:
        raise ConflictError("\n\n".join([table, *map(report.conflicts, failed)]))
    if any(CHANGED in column for column in cells.values()):
        raise ConflictError(
            f"{table}\n\nRead each change with `--te VERSION --dry-run`, then record them all with"
            " `--matrix --accept`."
        )
    return "\n\n".join([*(f"Accepted:\n\n{text}" for text in news if text), table])


def _cells(accepted: fingerprints.Accepted, pinned: Generation, column: Generation) -> list[str]:
    changed = {change.patch.name for change in fingerprints.changes(accepted, pinned, column)}
    return [
        CHANGED if o.patch.name in changed and o.status is not Status.CONFLICT else o.status.value
        for o in column.outcomes
    ]
