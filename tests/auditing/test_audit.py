"""The audit finds what no guard sees, and otherwise changes nothing."""

import copy
import functools
import itertools
import types

import numpy
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import (
    FallbackError,
    FallbackWarning,
    graph_layers,
    graph_model,
    graph_step,
    make_graphed_callables,
)
from te_graph_runtime._compat import cuda, modes
from te_graph_runtime._dispatch.audit import next_audit
from te_graph_runtime._tracing.operator_trace import OperatorTrace, first_difference
from tests.launches import unseen
from tests.support import (
    DEVICE,
    Block,
    Lambda,
    both,
    close,
    grads,
    linear,
    pair,
    randn,
    stack,
    step,
)

SCALE = 1.0


def configured(config, **options):
    """Return a pair whose forward reads `config` and `SCALE` where no guard sees it."""
    scale, hidden = unseen(lambda: config.scale), unseen(lambda: SCALE)
    return pair(Lambda(lambda layer, x: layer(x) * scale() * hidden()), audit=True, **options)


def train(model, steps=9):
    return [step(model) for _ in range(steps)]


def test_a_changed_global_retires_the_graph(monkeypatch):
    models = configured(types.SimpleNamespace(scale=2))
    both(models, lambda model: train(model, 3))
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    words = r"has 1.0 for `mul` at .*test_audit.py:\d+, but eager now has 0.5"
    with pytest.warns(FallbackWarning, match=words):
        both(models, train, replays=[], fallbacks={"audit": 9})


@pytest.mark.no_replay
def test_a_change_before_the_first_call_never_reaches_a_result():
    models = configured(config := types.SimpleNamespace(scale=2), on_fallback="error")
    config.scale = 3
    with pytest.raises(FallbackError, match=r"has 2 for .* now has 3"):
        step(models[0])


def test_another_tensor_in_a_closure_while_the_old_one_lives():
    scales = randn(8), randn(8)
    models = configured(config := types.SimpleNamespace(scale=scales[0]), on_fallback="silent")
    both(models, lambda model: train(model, 3))
    config.scale = scales[1]
    both(models, step, replays=[], fallbacks={"audit": 1})


class _Escaping(torch.autograd.Function):
    """Doubles its input, and its gradient, in one pass with a kernel that no graph records."""

    @staticmethod
    @unseen
    def double(x, escapes):
        if not (escapes and cuda.is_capturing()):
            return x * 2
        with modes.untraced():
            return torch.ones_like(x) if DEVICE == "cpu" else torch.empty_like(x)

    @staticmethod
    def forward(ctx, x, where):
        ctx.where = where
        return _Escaping.double(x, where == "output")

    @staticmethod
    def backward(ctx, grad):
        return _Escaping.double(grad, ctx.where == "gradient"), None


@pytest.mark.parametrize("where", ["output", "gradient"])
def test_a_kernel_that_escaped_the_capture(where):
    models = pair(Lambda(lambda layer, x: _Escaping.apply(layer(x), where)), audit=True)
    with pytest.warns(FallbackWarning, match=f"a replay's {where} .* escaped the capture"):
        both(models, step, replays=["forward"], fallbacks={"audit": 1})
    both(models, step, replays=[], fallbacks={"audit": 1})


def stateful():
    return nn.Sequential(Block(dropout=0.5), nn.BatchNorm1d(8, device=DEVICE), Block(dropout=0.5))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("around", [None, True, False])
def test_it_leaves_results_as_they_were(direct, around):
    def run(model):
        torch.manual_seed(1)
        if around is None:
            return train(model), grads(model), model[1].running_var
        wrapped = functools.partial(checkpoint, model, use_reentrant=around)
        return train(wrapped), grads(model), model[1].running_var

    audited = stateful()
    plain, options = copy.deepcopy(audited), {"direct_param_grads": direct, "on_fallback": "error"}
    graphs = graph_layers(audited, lambda: audited(randn(grad=True)), audit=True, **options)
    graph_layers(plain, lambda: plain(randn(grad=True)), **options)
    close(run(audited), run(plain))
    assert (
        graphs.stats.eager["audit_call"] == (0 if around else 2 * 3)
        and graphs.stats.replays >= 7 * 3
    )


def test_a_pipeline_is_audited_without_eager_calls():
    config = types.SimpleNamespace(scale=2)
    scale = unseen(lambda: config.scale)
    module = Lambda(lambda layer, x: layer(x) * scale())
    (graphed,) = make_graphed_callables((module,), ((randn(),),), _order=[1, -1], audit=True)
    for _ in range(8):
        graphed(randn()).sum().backward()
    assert graphed.stats.replays == 8
    config.scale = 3
    with pytest.raises(FallbackError, match="an audit retired"):
        graphed(randn())


def test_a_long_run_has_few_audits():
    graphed, _ = pair(nn.Tanh(), (randn(),), audit=True)
    for _ in range(1000):
        graphed(torch.ones(4, 8, device=DEVICE))
    assert graphed.stats.eager == {"audit_call": 8}


@pytest.mark.parametrize(("value", "count"), [("1", 1), (" True ", 1), ("0", 0), ("", 0)])
def test_the_variable(value, count, monkeypatch):
    monkeypatch.setenv("TE_GRAPH_RUNTIME_AUDIT", value)
    models = stack(1)
    both(models, lambda model: train(model, 4))
    assert models[0][0].stats.eager["audit_call"] == count


def test_a_bad_value_of_the_variable(monkeypatch):
    monkeypatch.setenv("TE_GRAPH_RUNTIME_AUDIT", "often")
    with pytest.raises(ValueError, match="TE_GRAPH_RUNTIME_AUDIT must be 1 or 0"):
        pair()


@pytest.mark.slow
@pytest.mark.gpu
def test_a_compiled_layer_with_dropout_passes():
    def run(**options):
        torch.manual_seed(0)
        layer = torch.compile(nn.Sequential(linear(), nn.Dropout(0.5)))
        make_graphed_callables(layer, (randn(grad=True),), on_fallback="error", **options)
        return train(layer), layer.forward.stats.replays

    close(run(audit=True), run())


class _Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


class _StarredReversal(_Reversal):
    @staticmethod
    def forward(ctx, *args):
        ctx.strength = args[1]
        return args[0].view_as(args[0])


class _ReversalWithoutCtx(_Reversal):
    @staticmethod
    def forward(x, strength):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.strength = inputs[1]


@pytest.mark.parametrize(
    "forward",
    [
        pytest.param(lambda m, x, value: _Reversal.apply(m(x), value), id="only in the backward"),
        pytest.param(lambda m, x, value: _StarredReversal.apply(m(x), value), id="in *args"),
        pytest.param(lambda m, x, value: _ReversalWithoutCtx.apply(m(x), value), id="no ctx"),
        pytest.param(lambda m, x, value: x * (m.bias if value == 1 else m.other), id="a parameter"),
    ],
)
def test_a_change_that_leaves_the_operators_and_their_shapes_alike(forward):
    config = types.SimpleNamespace(value=1.0)
    value = unseen(lambda: config.value)
    module = Lambda(lambda layer, x: forward(layer, x, value()))
    module.linear.other = nn.Parameter(randn(8))
    models = pair(module, audit=True, on_fallback="silent")
    both(models, lambda model: train(model, 3))
    config.value = 0.5
    both(models, step, replays=[], fallbacks={"audit": 1})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_trace_has_the_floats_of_a_function_in_every_grad_mode(mode):
    x = randn(8)
    with mode(), OperatorTrace() as trace:
        _Reversal.apply(x, 0.5)
    assert trace.operators[-1].arguments[-1] == "0.5"


def test_a_trace_tells_arrays_apart_by_their_values():
    def traced(value):
        with OperatorTrace() as trace:
            torch.as_tensor(numpy.full(8, value))
        return trace.operators

    assert first_difference(traced(1), traced(1)) is None
    assert "checksum" in first_difference(traced(1), traced(2))


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_audits_come_in_every_phase_of_a_short_cycle(period):
    calls = itertools.accumulate(range(20), lambda call, _: next_audit(call), initial=4)
    assert {call % period for call in calls} == set(range(period))


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["model", "step"])
def test_a_recurrent_layer_with_dropout_inside_a_model_is_no_finding(entry):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
            self.lstm = nn.LSTM(16, 16, 2, dropout=0.5)

        def forward(self, tokens):
            return self.head(self.lstm(self.embedding(tokens))[0])

    def train(tokens):
        model.zero_grad()
        (loss := model(tokens).square().mean()).backward()
        return loss.detach()

    model, tokens = Words().to(DEVICE), torch.arange(32, device=DEVICE).view(8, 4)
    if entry == "model":
        handle = graph_model(model, on_fallback="error")
    else:
        handle = train = graph_step(train, on_fallback="error")
    losses = [train(tokens).item() for _ in range(48)]
    assert handle.stats.replays >= 42 and len(set(losses)) > 40
