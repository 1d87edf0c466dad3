"""Build hook: put the generated runtime into every wheel, sdist and editable install."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

sys.path.insert(0, str(Path(__file__).parent))

from te_sync.build import interface
from te_sync.errors import ConflictError, SyncError
from te_sync.inputs import upstream
from te_sync.inputs.lock import sha256
from te_sync.project import GRAPH, LICENCE, PACKAGE, Project


class GenerateRuntime(BuildHookInterface):  # type: ignore[type-arg]
    """Generates the runtime before Hatch collects the files, unless it is already fresh."""

    def dependencies(self) -> list[str]:
        project = Project(Path(self.root))
        if project.is_fresh():
            return []
        needs = list(self.metadata.core.optional_dependencies["sync"])
        if self._reads_installed_release(project):
            needs.append(f"{upstream.DISTRIBUTION}=={project.lock().pin.version}")
        return needs

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project = Project(Path(self.root))
        try:
            if project.is_fresh():
                self._check_interface(project)
            else:
                self._generate(project)
        except SyncError as error:
            raise SystemExit(f"te-graph-runtime: {error}") from None
        except ModuleNotFoundError as error:
            needs = " ".join(
                f"'{need}'" for need in self.metadata.core.optional_dependencies["sync"]
            )
            raise SystemExit(f"te-graph-runtime: {error}. Run: pip install {needs}") from None

    def _check_interface(self, project: Project) -> None:
        """A fresh graph.py may still use a name that the runtime has lost since."""
        if problems := interface.problems(project.read(GRAPH) or "", project.root / PACKAGE):
            raise ConflictError("\n  ".join(["graph.py does not fit the runtime:", *problems]))

    def _generate(self, project: Project) -> None:
        from te_sync.commands import sync

        lock = project.lock()
        if self._reads_installed_release(project):
            source = upstream.from_installed(lock.pin)
        else:
            source = project.pinned_upstream()
        files = sync.generated(project, source).files()
        if sha256(files[GRAPH]) != lock.output_sha256:
            raise ConflictError(
                "The patches do not match upstream.lock. Run `python tools/sync.py`."
            )
        sync.refuse_hand_edits(project, [GRAPH])
        project.write({path: files[path] for path in (GRAPH, LICENCE)})

    @staticmethod
    def _reads_installed_release(project: Project) -> bool:
        return not (project.lock().pin.repo or os.environ.get(upstream.OVERRIDE_VARIABLE))
