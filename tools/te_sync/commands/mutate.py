"""Change each statement of upstream's file in turn, and check that no change would be lost."""

from __future__ import annotations

import collections
import functools
import gc
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor

from tqdm import tqdm

from ..build import mutants, reliance
from ..build.mutants import Fate, Mutant
from ..build.reliance import Survey
from ..errors import ConflictError
from ..project import Project
from . import sync


def mutate(project: Project, count: int) -> str:
    """Try a sample of `count` changes that is the same on every run, or with 0, all of them."""
    upstream = sync.generated(project, project.pinned_upstream()).upstream
    chosen = mutants.mutants_of(upstream.source)
    if 0 < count < len(chosen):
        chosen = random.Random(0).sample(chosen, count)
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(None, context, gc.set_threshold, gc.get_threshold()) as workers:
        results = workers.map(functools.partial(_fate, project), chosen)
        fates = list(tqdm(results, total=len(chosen), leave=False, disable=None, file=sys.stderr))
    counts = collections.Counter(fates)
    lines = [f"Of {len(chosen)} changes to {upstream.pin}:"]
    lines += (f"  {counts[fate]:>4} {fate.value}" for fate in Fate)
    missed = [
        f"  {fate.name.lower()}: {mutant.description}"
        for mutant, fate in zip(chosen, fates, strict=True)
        if fate in (Fate.LOST, Fate.REORDERED)
    ]
    if missed:
        advice = "A rebase would miss these. Call watch() on that code in the patch that edits it."
        raise ConflictError("\n".join([*lines, advice, *missed]))
    return "\n".join(lines)


@functools.cache
def _pinned(project: Project) -> Survey:
    return reliance.survey(project, project.pinned_upstream())


def _fate(project: Project, mutant: Mutant) -> Fate:
    return mutants.fate(project, _pinned(project), mutant)
