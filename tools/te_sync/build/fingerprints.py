"""Notice when upstream changes code that a patch discards, or moves one of its anchors."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass

from ..inputs import lock
from ..inputs.series import Patch
from ..language.journal import EditContext
from ..project import FINGERPRINTS, Project
from .generate import Generation

Accepted = dict[str, set[str]]


@dataclass(frozen=True)
class Change:
    """An edit that meets other code in the new upstream than at the pin."""

    patch: Patch
    new: EditContext
    old_text: str


def read(project: Project) -> Accepted:
    path = project.root / FINGERPRINTS
    if not path.exists():
        return {}
    try:
        return {name: set(hashes) for name, hashes in lock.read_versioned(path)["accepted"].items()}
    except (KeyError, AttributeError, TypeError):
        raise lock.damaged(path, "it has no table of accepted hashes") from None


def dumps(accepted: Accepted) -> str:
    table = {name: sorted(hashes) for name, hashes in sorted(accepted.items()) if hashes}
    return json.dumps({"format": lock.FORMAT, "accepted": table}, indent=2) + "\n"


def including(accepted: Accepted, generations: Iterable[Generation]) -> Accepted:
    """Return `accepted` with every fingerprint of the generations added."""
    merged = {name: set(hashes) for name, hashes in accepted.items()}
    for generation in generations:
        for outcome in generation.outcomes:
            hashes = merged.setdefault(outcome.patch.name, set())
            hashes.update(edit.fingerprint for edit in outcome.journal.contexts)
    return merged


def changes(accepted: Accepted, pinned: Generation | None, new: Generation) -> list[Change]:
    """Return the edits of `new` that are neither accepted nor the same as at the pin."""
    known = including(accepted, [pinned] if pinned else [])
    old = {
        (outcome.patch.name, edit.line, edit.pattern): edit.text
        for outcome in (pinned.outcomes if pinned else ())
        for edit in outcome.journal.contexts
    }
    return [
        Change(outcome.patch, edit, old.get((outcome.patch.name, edit.line, edit.pattern), ""))
        for outcome in new.outcomes
        for edit in outcome.journal.contexts
        if edit.fingerprint not in known.get(outcome.patch.name, ())
    ]
