"""Time a sync against one libcst parse with positions, and see how it grows with the edits."""

import subprocess
import sys
import timeit
from pathlib import Path

import libcst
from libcst.metadata import MetadataWrapper, PositionProvider

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tools"))

from te_sync.build.generate import generate  # noqa: E402
from te_sync.project import Project  # noqa: E402

LIMIT = 10


def main():
    project = Project(ROOT)
    upstream, patches = project.pinned_upstream(), project.patches()
    command = [sys.executable, ROOT / "tools/sync.py", "--dry-run"]

    def parse():
        MetadataWrapper(libcst.parse_module(upstream.source)).resolve(PositionProvider)

    def sync():
        subprocess.run(command, check=True, capture_output=True)

    rounds = [
        [timeit.timeit(each, "gc.enable()", number=1) for each in (parse, sync)] for _ in range(5)
    ]
    one_parse, whole = map(min, zip(*rounds, strict=True))
    verdict = "met" if whole <= LIMIT * one_parse else "MISSED"
    print(f"sync {whole:.2f} s / parse {one_parse:.2f} s = {whole / one_parse:.1f}: {verdict}")

    for count in (len(patches) // 4, len(patches) // 2, len(patches)):
        outcomes = generate(project, upstream, patches[:count]).outcomes
        edits = sum(len(outcome.journal.contexts) for outcome in outcomes)
        took = min(
            timeit.repeat(
                lambda n=count: generate(project, upstream, patches[:n]), number=1, repeat=3
            )
        )
        print(
            f"{count:3} patches {edits:4} edits {took:5.2f} s {took / edits * 1e3:4.0f} ms an edit"
        )


if __name__ == "__main__":
    main()
