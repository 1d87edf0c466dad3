"""A capture session can be driven without the generated code."""

import copy
import dataclasses

import pytest
import torch

from te_graph_runtime._capture.environment import capture_environment
from te_graph_runtime._capture.plan import CapturePlan
from te_graph_runtime._capture.session import CaptureSession, Phase
from te_graph_runtime._capture.state_restorer import StateRestorer
from te_graph_runtime._core import schedule
from te_graph_runtime._core.options import Options
from te_graph_runtime._frontends.callables import Frontend
from te_graph_runtime._graphs.pool import Pool
from tests.support import Block, both, randn, step


def run_each_pass(session, around):
    plan, outputs = session.plan, {}
    for each in plan.steps:
        if each.kind == "forward":
            with around(each):
                outputs[each.entry] = session.forward(plan.args[each.entry], {})
            continue
        gradient = torch.zeros_like(outputs[each.entry])
        with around(each):
            session.backward([outputs.pop(each.entry)], [gradient])
        plan.args[each.entry][0].grad = None


def test_our_own_code_drives_a_session_to_frozen_records():
    model = torch.nn.Sequential(Block(), Block())
    twin, pool = copy.deepcopy(model), Pool.of(torch.cuda.graph_pool_handle())
    samples = [(randn(grad=True),) for _ in model]
    plan = CapturePlan(list(model), schedule.steps(2, 2), samples, [{}, {}], Options())
    with capture_environment(None, True), StateRestorer() as restorer:
        with CaptureSession(plan, restorer) as session:
            with pytest.raises(RuntimeError, match="inside warming"):
                session.forward(samples[0], {})
            torch.cuda.synchronize()
            with torch.cuda.stream(session.stream):
                run_each_pass(session, session.warming)
            torch.cuda.synchronize()
            run_each_pass(session, lambda each: session.capturing(each, pool))
            with pytest.raises(RuntimeError, match="from CAPTURE to WARMUP"):
                run_each_pass(session, session.warming)
            records = session.finish()
    assert session.phase is Phase.FINISHED
    assert not any("forward" in vars(block) for block in model)
    with pytest.raises(dataclasses.FrozenInstanceError):
        records[0].backward = None
    Frontend().deliver(records)
    both((model, twin), step)
