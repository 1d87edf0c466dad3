"""Whatever happens to one rank alone, none hangs, and all get eager's results."""

import contextlib
import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from te_graph_runtime import graph_step
from te_graph_runtime._compat import cuda
from te_graph_runtime._dispatch import audit, memory_pressure
from te_graph_runtime._dispatch.step_graphs import StepPool
from te_graph_runtime._steps.capture import StepCapture
from te_graph_runtime._steps.survey import StepSurvey
from te_graph_runtime.errors import Cause, Mismatch
from tests import launches
from tests.parallel.programs import AFTER, MODELS, QUIET, training
from tests.ranks import on_ranks
from tests.steps import same
from tests.support import DEVICE

pytestmark = pytest.mark.long
NOWHERE = Mismatch(Cause.SIDE_EFFECT, "it is unwell")
_expected = {}


def out_of_memory(*_):
    raise torch.OutOfMemoryError("unwell")


def at_a_collective(number, fail):
    """Fail in the middle of each capture, with other streams still forked."""

    def inject(patch):
        own, counts = StepCapture._expect, {}

        def expect(capture, collective):
            if next(counts.setdefault(capture, itertools.count())) == number:
                counts.clear()
                fail()
            own(capture, collective)

        patch.setattr(StepCapture, "_expect", expect)

    return inject


def in_the_survey(patch):
    own = StepSurvey.trace
    patch.setattr(
        StepSurvey, "trace", lambda s, call: (own(s, call), s.blockers.append(NOWHERE))[0]
    )


def in_an_audit(patch):
    patch.setattr(audit.Auditor, "_difference", lambda *_: "it is unwell")
    patch.setattr("te_graph_runtime._steps.capture.first_audit", lambda *_: 1)


def wait_for_the_gpu():
    torch.ones((), device=DEVICE).item()


PATCHES = {
    "survey": in_the_survey,
    "before a capture": lambda patch: patch.setattr(StepCapture, "_prepare", out_of_memory),
    "early in a capture": at_a_collective(1, out_of_memory),
    "late in a capture": at_a_collective(3, out_of_memory),
    "aborted capture": at_a_collective(2, wait_for_the_gpu),
    "after a capture": lambda patch: patch.setattr(StepCapture, "_finish", out_of_memory),
    "no room": lambda patch: patch.setattr(StepPool, "fits", lambda pool: False),
    "audit": in_an_audit,
}


def survives(model, inject=None, event=None, reads=QUIET, **options):
    """`inject` patches, and `event` happens after some calls, on the last rank alone. The others
    must go on replaying. Return how many more of its calls were eager than of the first rank's."""
    is_unwell, handles = dist.get_rank() == dist.get_world_size() - 1, []

    def between(index, step, model, optimizer):
        if event and is_unwell:
            event(index, handles[0] if handles else None, model)

    def wrap(function):
        handles.append(graph_step(function, on_fallback="silent", **options if is_unwell else {}))
        return handles[0]

    steps = 22 if reads == AFTER else 14
    program = training(MODELS[model], between=between, reads=reads, steps=steps)
    torch.manual_seed(0)
    if (key := (model, reads, event is change_an_attribute)) not in _expected:
        _expected[key] = program(lambda function: function)
    with pytest.MonkeyPatch.context() as patch:
        if inject and is_unwell:
            inject(patch)
        torch.manual_seed(0)
        same(program(wrap), _expected[key])
    assert is_unwell or handles[0].stats.share_replayed > 0.3, handles[0]
    assert not cuda.is_capturing()
    eager_calls = [torch.zeros((), device=DEVICE) for _ in range(dist.get_world_size())]
    dist.all_gather(
        eager_calls, torch.full((), float(steps) - handles[0].stats.replays, device=DEVICE)
    )
    return eager_calls[-1] - eager_calls[0]


def with_each_patch(model):
    usual = survives(model)
    for name, inject in PATCHES.items():
        assert survives(model, inject) > usual, name
    survives(model, PATCHES["late in a capture"], reads=AFTER)


def change_an_attribute(index, step, model):
    if index in (8, 11):
        getattr(model, "module", model).last.scale = index / 16


def with_each_event(model):
    def give_back(index, step, model):
        if step and index == 9:
            memory_pressure.give_back()

    def reset(index, step, model):
        if step and index == 9:
            step.reset()

    def disable(index, step, model):
        if step and index == 0:
            stack.enter_context(step.disabled())

    captures = []
    survives(model, lambda patch: captures.append(launches.trying_branches(patch)))
    assert all(map(any, captures)), captures
    usual = survives(model, branches=4)
    with contextlib.ExitStack() as stack:
        for event in (change_an_attribute, give_back, reset, disable):
            assert survives(model, event=event) > usual, event


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("scenario", [with_each_patch, with_each_event])
def test_one_of_two_ranks_is_unwell(scenario, model):
    on_ranks(functools.partial(scenario, model), eager_ranks=[1])


def among_four():
    survives("fsdp", PATCHES["late in a capture"])
    survives("ddp", PATCHES["aborted capture"])


def test_one_of_four_ranks_is_unwell():
    on_ranks(among_four, world_size=4, eager_ranks=[3])
