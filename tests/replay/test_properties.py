"""Do random things to a graphed model and an eager twin, and predict what each call does.

`Rules` says which calls replay, which fall back and why, and which backwards are refused. Every
count must match it, and whatever is not refused must equal eager.
"""

import contextlib
import copy
import dataclasses
import functools
import io
import math
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import FallbackError, describe, make_graphed_callables
from tests.support import DEVICE, WIDTH, Block, close, grads, randn

LAYERS = st.integers(0, 2)


@dataclasses.dataclass(eq=False)
class Call:
    """A replayed forward."""

    layer: int


class Rules:
    """What docs/correctness.md promises for layers that were captured together, in order.

    A call is pending from its forward to its backward. Its activations are safe only from the
    graphs of later layers, which were captured between the two. Without them, its backward
    recomputes the forward.
    """

    def __init__(self, twin):
        self.twin, self.pending = twin, []
        self.was_frozen = [not block.down.weight.requires_grad for block in twin]
        self.moved, self.reset = set(), set()
        #: For each layer, its "forward" and "backward" replays, and its fallbacks by cause.
        self.counts = [Counter() for _ in twin]

    def forward(self, layers, rows, scale, has_grad):
        """Return the calls that replay."""
        calls = []
        for layer in layers:
            block = self.twin[layer]
            if layer in self.reset or not block.training:
                continue
            unfrozen = self.was_frozen[layer] and block.down.weight.requires_grad
            causes = {
                "shape": rows != 4,
                "keyword": scale != 1.0,
                "mode": not block.dropout.training,
                "parameter": layer in self.moved or unfrozen,
                "order": self.is_blocked(layer),
            }
            if cause := next(filter(causes.get, causes), None):
                self.counts[layer][cause] += 1
            else:
                calls.append(Call(layer))
                self.replay(calls[-1], has_grad)
        return calls

    def backward(self, calls, mode):
        """Return the errors of which one must be raised: none if the backward succeeds."""
        try:
            # A recomputation takes the route of its forward. Only a reentrant one can be blocked.
            for call in calls if mode != "plain" else ():
                if mode == "reentrant" and self.is_blocked(call.layer):
                    return [FallbackError]
                self.overwrite(call.layer)
                self.replay(call, True)
            for call in reversed(calls):
                if call in self.pending and call.layer not in self.reset:
                    self.overwrite(call.layer)
                    self.counts[call.layer]["backward"] += 1
            return []
        finally:
            self.forget(calls)

    def is_blocked(self, layer):
        return any(call.layer >= layer for call in self.pending)

    def replay(self, call, has_grad):
        self.counts[call.layer]["forward"] += 1
        if has_grad:
            self.pending.append(call)

    def overwrite(self, layer):
        self.pending = [call for call in self.pending if call.layer < layer]

    def forget(self, calls):
        self.pending = [call for call in self.pending if call not in calls]


def error_of(loss):
    """Run a backward, and return the type of its error. A traceback would keep the calls alive."""
    try:
        loss.backward()
    except RuntimeError as error:
        assert type(error) is not RuntimeError or "modified by an inplace" in str(error)
        randn(grad=True).sum().backward()  # Wait for autograd's thread to drop the failed node.
        return type(error)
    return None


class Twins(RuleBasedStateMachine):
    @initialize(direct=st.booleans(), clone=st.booleans())
    def build(self, direct, clone):
        torch.manual_seed(0)
        model = nn.ModuleList(Block(0.25) for _ in range(3))
        self.models, self.losses, self.seed = (model, copy.deepcopy(model)), [], 0
        self.options = {"direct_param_grads": direct, "clone_outputs": clone}
        self.errors = []
        self.capture()

    def each(self, action):
        self.seed += 1
        results = []
        for model in self.models:
            torch.manual_seed(self.seed)
            results.append(action(model))
        return results

    @precondition(lambda self: not self.losses)
    @rule()
    def capture(self):
        samples = [(randn(grad=True),)] * 3
        make_graphed_callables(
            self.models[0].train(), samples, on_fallback="silent", **self.options
        )
        self.rules = Rules(self.models[1].train())

    @rule(
        layers=st.one_of(st.just([0, 1, 2]), st.lists(LAYERS, min_size=1, max_size=3)),
        rows=st.sampled_from([4, 4, 4, 1]),
        scale=st.sampled_from([1.0, 1.0, 1.0, 2.0]),
        mode=st.sampled_from(["plain", "plain", "no_grad", "checkpoint", "reentrant"]),
        finish=st.booleans(),
    )
    def forward(self, layers, rows, scale, mode, finish):
        def chain(model, x):
            for index in layers:
                x = model[index](x, scale=scale)
            return x.sin()

        def run(model):
            x, function = randn(rows, WIDTH, grad=True), functools.partial(chain, model)
            if mode in ("checkpoint", "reentrant"):
                function = functools.partial(
                    checkpoint, function, use_reentrant=mode == "reentrant"
                )
            with torch.no_grad() if mode == "no_grad" else contextlib.nullcontext():
                return function(x).mean(), x

        calls = self.rules.forward(layers, rows, scale, mode in ("plain", "checkpoint"))
        results = self.each(run)
        close(results[0][0], results[1][0])
        if mode != "no_grad":
            self.losses.append((*results, calls, mode))
            if finish:
                self.backward(-1)

    @rule(
        modes=st.lists(
            st.sampled_from(["plain", "checkpoint", "reentrant"]), min_size=2, max_size=3
        )
    )
    def forward_layers_apart(self, modes):
        """Leave several replays pending at once, which chance alone seldom does."""
        for layer, mode in enumerate(modes):
            self.forward([layer], 4, 1.0, mode, False)

    @precondition(lambda self: self.losses)
    @rule(which=st.sampled_from([0, -1]))
    def backward(self, which):
        (loss, x), (twin_loss, twin_x), calls, mode = self.losses.pop(which)
        expected, error = self.rules.backward(calls, mode), error_of(loss)
        assert error in (expected or [None])
        self.errors.append(error)
        if error:
            self.zero_grad(True)
        else:
            twin_loss.backward()
            close(x.grad, twin_x.grad)

    @rule()
    def forget_losses(self):
        self.losses.clear()
        self.rules.pending.clear()

    @rule(to_none=st.booleans())
    def zero_grad(self, to_none):
        self.each(lambda model: model.zero_grad(to_none))

    @rule(
        layer=LAYERS,
        change=st.sampled_from(["step", "data", "freeze", "mode", "child", "reset"]),
        trains=st.booleans(),
    )
    def change(self, layer, change, trains):
        def apply(model):
            block = model[layer]
            if change == "step":
                torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
            elif change == "data":
                block.up.bias.data = torch.randn(2 * WIDTH, device=DEVICE)
                self.rules.moved.add(layer)
            elif change == "freeze":
                block.down.requires_grad_(not block.down.weight.requires_grad)
            elif change == "reset":
                getattr(block, "reset", list)()
                self.rules.reset.add(layer)
            else:
                target = block if change == "mode" else block.dropout
                target.train(not target.training)

        self.forget_losses()
        self.each(apply)
        if trains:
            self.forward([0, 1, 2], 4, 1.0, "plain", True)

    @invariant()
    def gradients_are_equal(self):
        close(*map(grads, self.models))

    @invariant()
    def counts_are_as_predicted(self):
        for layer, (block, counts) in enumerate(
            zip(self.models[0], self.rules.counts, strict=True)
        ):
            if layer not in self.rules.reset:
                launches = {row.kind: row.replays for row in describe(block, file=io.StringIO())}
                assert Counter(launches) + block.stats.fallbacks == counts
            assert block.stats.replays == counts["forward"]


@pytest.mark.long
def test_random_programs_follow_the_rules(monkeypatch):
    monkeypatch.setattr("te_graph_runtime._layers.recomputation.IN_A_ROW", math.inf)
    monkeypatch.setattr("te_graph_runtime._dispatch.eager_calls.QUIET_RECOMPUTATIONS", math.inf)
    options = settings(
        max_examples=40,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Twins, settings=options)


@pytest.mark.parametrize(
    ("modes", "which", "errors"),
    [
        (["plain", "plain"], -1, [None, None]),
        (["plain", "plain"], 0, [None, None]),
        (["plain", "checkpoint"], 0, [None, None]),
        (["checkpoint", "plain"], 0, [None, None]),
        (["reentrant", "plain"], 0, [FallbackError, None]),
    ],
)
def test_each_refusal_is_reached_whatever_chance_picks(modes, which, errors):
    twins = Twins()
    twins.build(direct=False, clone=False)
    twins.forward_layers_apart(modes)
    for _ in modes:
        twins.backward(which)
        twins.gradients_are_equal(), twins.counts_are_as_predicted()
    assert twins.errors == errors


@pytest.mark.parametrize(
    ("change", "counts"),
    [
        ("data", {"parameter": 2}),
        ("freeze", {"parameter": 1, "forward": 1, "backward": 1}),
        ("child", {"mode": 1, "forward": 1, "backward": 1}),
        ("mode", {"forward": 1, "backward": 1}),
        ("reset", {}),
    ],
)
def test_so_is_each_change_and_its_undoing(change, counts):
    twins = Twins()
    twins.build(direct=True, clone=False)
    twins.change(1, "freeze", trains=False)
    twins.capture()
    for _ in range(2):
        twins.change(1, change, trains=True)
        twins.gradients_are_equal(), twins.counts_are_as_predicted()
    assert twins.rules.counts[1] == counts
