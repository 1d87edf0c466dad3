"""Regenerate the runtime from Transformer Engine's graph.py and patches/series.

Exit status: 0 for success or nothing to do, 1 for a conflict or drift, 2 for a wrong call or an
upstream that cannot be had. UPSTREAM.md is the manual.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import SyncError
from ..project import Project

#: Each edit builds a new syntax tree. At Python's default, collecting takes a third of a run.
GC_THRESHOLD = 100_000


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--te", metavar="REF", help="move the pin to v2.17, 2.17.1 or latest; with --repo, any ref")
    add("--repo", metavar="URL_OR_PATH", help="take --te from this git repository")
    add("--accept", action="store_true", help="accept upstream's changes under the patches")
    add("--note", metavar="TEXT", help="with --accept, what was ported, or why nothing was")
    add("--force", action="store_true", help="overwrite a generated file that was edited by hand")
    add("-w", "--ignore-whitespace", action="store_true", help="with --diff, hide reindented lines")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--dry-run", action="store_true", help="report, and write nothing")
    mode(
        "--check", action="store_true", help="exit 1 if lock, patches and generated files disagree"
    )
    mode("--diff", nargs="?", const="", metavar="PATCH", help="print each patch's effect, or one's")
    mode("--show", metavar="PATCH", help="print the file as this patch sees it")
    mode("--review", metavar="BASE", help="print Markdown that compares with a git revision")
    mode("--matrix", action="store_true", help="print patches against the supported releases")
    mode("--verify", action="store_true", help="run upstream's tests on our function (needs a GPU)")
    mode(
        "--mutate",
        nargs="?",
        const=0,
        type=int,
        metavar="COUNT",
        help="check that no change to upstream would be lost; COUNT tries a sample",
    )
    mode("--export", metavar="DIR", help="write the series as git format-patch files")
    options = parser.parse_args(arguments)

    at_pin = options.check or options.matrix or (options.review, options.mutate) != (None, None)
    shows = options.verify or (options.diff, options.show, options.export) != (None, None, None)
    if options.export == "":
        parser.error("--export needs a directory")
    if options.repo is not None and options.te is None and not options.verify:
        parser.error("--repo needs --te, to name a tag, branch or commit")
    if options.te is not None and at_pin:
        parser.error("--te does not go with --check, --review, --matrix or --mutate")
    if options.ignore_whitespace and options.diff is None:
        parser.error("--ignore-whitespace needs --diff")
    if options.accept and (shows or (options.te is None and not options.matrix)):
        parser.error("--accept goes with a move of the pin (--te) or with --matrix")
    if options.note is not None and not options.accept:
        parser.error("--note needs --accept")
    if options.mutate is not None and options.mutate < 0:
        parser.error("--mutate takes a positive count")
    if options.force and (at_pin or shows):
        parser.error("--force only goes with a run that regenerates")
    return options


def _run(project: Project, options: argparse.Namespace) -> str:
    # Each command imports what it needs, so that --help works before anything is installed.
    from . import sync

    if options.check:
        return sync.check(project)
    if options.review is not None:
        from .review import review

        return review(project, options.review)
    if options.mutate is not None:
        from .mutate import mutate

        return mutate(project, options.mutate)
    if options.verify:
        from .upstream_tests import verify

        return verify(project, options.te, options.repo)
    if options.show is not None:
        from ..build.generate import generate
        from .diffs import outcome_of

        upstream = sync.target(project, options.te, options.repo)
        return outcome_of(generate(project, upstream, project.patches()), options.show).before
    if options.diff is not None or options.export is not None:
        from . import diffs, export

        generation = sync.generated(project, sync.target(project, options.te, options.repo))
        if options.export is not None:
            return export.export(generation, Path(options.export))
        blind, colour = options.ignore_whitespace, sys.stdout.isatty()
        return diffs.of_patches(generation, options.diff, ignore_whitespace=blind, colour=colour)
    note = " ".join((options.note or "").split()) if options.accept else None
    with contextlib.nullcontext() if options.dry_run else sync.exclusive(project):
        if options.matrix:
            from .matrix import matrix

            return matrix(project, note)
        upstream = sync.target(project, options.te, options.repo)
        return sync.sync(project, upstream, note=note, force=options.force, dry_run=options.dry_run)


def main(project: Project, arguments: Sequence[str]) -> tuple[int, str]:
    """Run one command line. Return the exit status, and the report or the error to print."""
    options = _parse(arguments)
    try:
        return 0, _run(project, options)
    except SyncError as error:
        return error.exit_status, str(error)
    except ModuleNotFoundError as error:
        return SyncError.exit_status, f"{error}. Install the tool's needs: pip install -e '.[dev]'"
    except (OSError, UnicodeError) as error:
        return SyncError.exit_status, f"Cannot read or write a file: {error}"
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, "Interrupted. Nothing was changed."
