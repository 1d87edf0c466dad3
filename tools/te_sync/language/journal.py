"""What one patch did to the file: the edits that it made and the ones that failed."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Failure:
    """An edit that could not be made."""

    line: int
    problem: str
    pattern: str = ""
    scope: str = ""


@dataclass(frozen=True)
class EditContext:
    """The code that an edit discarded and the blocks that its anchors were under."""

    line: int
    pattern: str
    structure: str
    text: str
    scope: str = ""

    @classmethod
    def of(
        cls, line: int, pattern: str, traces: Iterable[tuple[str, str]], scope: str = ""
    ) -> EditContext:
        """`traces` are as `edit_context` gives them."""
        structure, text = zip((pattern, pattern), *traces, strict=True)
        return cls(line, pattern, "\n".join(structure), "\n".join(text), scope)

    @property
    def place(self) -> str:
        is_inside = self.scope and not self.pattern.startswith(f"def {self.scope}(")
        return self.pattern + (f" (in {self.scope})" if is_inside else "")

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.structure.encode()).hexdigest()[:16]


@dataclass
class Journal:
    """One patch's edits and failures. Failures do not raise, so one run reports them all."""

    patch: Path
    failures: list[Failure] = field(default_factory=list)
    contexts: list[EditContext] = field(default_factory=list)

    def line(self) -> int:
        """Return the line of the patch that is running."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_filename != str(self.patch):
            frame = frame.f_back
        return frame.f_lineno if frame else 0

    def fail(self, failure: Failure) -> None:
        if failure not in self.failures:
            self.failures.append(failure)

    def note(self, pattern: str, traces: Iterable[tuple[str, str]], scope: str = "") -> None:
        """Record what the running edit depends on."""
        self.contexts.append(EditContext.of(self.line(), pattern, traces, scope))
