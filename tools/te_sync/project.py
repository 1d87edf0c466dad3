"""The files of a checkout: where they are, whether they are fresh, and writing them all or none."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import SyncError
from .inputs import lock, series, upstream

PACKAGE = Path("src/te_graph_runtime")
GRAPH = PACKAGE / "graph.py"
API = PACKAGE / "_api.py"
LICENCE = PACKAGE / "LICENSE.upstream"
SEAMS = "_seams"
LOCK = Path("upstream.lock")
MANUAL = Path("UPSTREAM.md")
PATCHES = Path("patches")
FINGERPRINTS = PATCHES / "fingerprints.json"


@dataclass(frozen=True)
class Project:
    """A checkout of this project, through which every command reads and writes its files."""

    root: Path

    def lock(self) -> lock.Lock:
        return lock.read(self.root / LOCK)

    def patches(self) -> list[series.Patch]:
        return series.read(self.root / PATCHES)

    def read(self, path: Path) -> str | None:
        file = self.root / path
        return file.read_text("utf-8-sig", "replace") if file.exists() else None

    def is_fresh(self) -> bool:
        """Say whether the generated runtime is the one that the lock and the patches describe."""
        locked = self.lock()
        return (
            lock.sha256(self.read(GRAPH) or "") == locked.output_sha256
            and series.digest(self.patches()) == locked.series_sha256
            and (self.root / LICENCE).exists()
        )

    def pinned_upstream(self) -> upstream.Upstream:
        """Return the upstream that the lock names, hash checked."""
        pin = self.lock().pin
        if override := os.environ.get(upstream.OVERRIDE_VARIABLE):
            return upstream.from_path(Path(override), pin)
        # Imported here so that is_fresh() needs only the standard library.
        if pin.repo:
            from .inputs import repository

            return repository.pinned(pin)
        from .inputs import releases

        return releases.fetch(pin.version).checked(pin, releases.wheel_path(pin.version))

    def outdated(self, files: Mapping[Path, str]) -> list[Path]:
        return [path for path, text in files.items() if self.read(path) != text]

    def write(self, files: Mapping[Path, str]) -> None:
        """Replace the files that differ. After any failure or interrupt, all are as before."""
        targets = {self.root / path: files[path] for path in self.outdated(files)}
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
            for target, text in targets.items():
                cleanup.callback(_staged(target).unlink, missing_ok=True)
                try:
                    _staged(target).write_bytes(text.encode())
                except OSError as error:
                    raise SyncError(f"Cannot write {target}: {error.strerror}.") from None
            for target in targets:
                if target.exists():
                    undo.callback(target.write_bytes, target.read_bytes())
                else:
                    undo.callback(target.unlink, missing_ok=True)
                _staged(target).replace(target)
            undo.pop_all()


def _staged(target: Path) -> Path:
    return target.with_name(f".{target.name}.new")
