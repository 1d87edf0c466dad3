"""Show what patches do to the file, as unified diffs."""

from __future__ import annotations

import tempfile
from pathlib import Path

import git

from ..build.generate import Generation, Outcome, Status
from ..errors import SyncError


def unified(old: str, new: str, *, ignore_whitespace: bool = False, colour: bool = False) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        for side, text in (("a", old), ("b", new)):
            Path(scratch, side).mkdir()
            Path(scratch, side, "graph.py").write_bytes(text.encode())
        output = git.Git(scratch).diff(
            *("--no-index", "--no-prefix", "--no-ext-diff", "--histogram"),
            f"--color={'always' if colour else 'never'}",
            *(["--ignore-all-space"] if ignore_whitespace else []),
            *("a/graph.py", "b/graph.py"),
            with_exceptions=False,  # Exit status 1 means that the files differ.
            strip_newline_in_stdout=False,
        )
    return "".join(output.splitlines(keepends=True)[2:])


def outcome_of(generation: Generation, name: str) -> Outcome:
    outcomes = {outcome.patch.name: outcome for outcome in generation.outcomes}
    if Path(name).stem not in outcomes:
        raise SyncError(f"There is no patch {name!r}. The series has: {', '.join(outcomes)}.")
    return outcomes[Path(name).stem]


def of_patches(generation: Generation, name: str, *, ignore_whitespace: bool, colour: bool) -> str:
    """Return the effect of the named patch, or with an empty name, of each one."""
    outcomes = [outcome_of(generation, name)] if name else generation.outcomes
    return "\n".join(
        f"# {o.patch.name}: {o.patch.summary}\n"
        + (
            f"# Absorbed by {generation.upstream.pin}.\n"
            if o.status is Status.ABSORBED
            else unified(o.before, o.after, ignore_whitespace=ignore_whitespace, colour=colour)
        )
        for o in outcomes
    )
