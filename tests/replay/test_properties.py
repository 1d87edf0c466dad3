"""Do random things to a graphed model and an eager twin: equal results, or our error."""

import contextlib
import copy
import functools

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch import nn
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import GraphError, make_graphed_callables
from tests.support import DEVICE, WIDTH, Block, close, grads, randn

LAYERS = st.integers(0, 2)


class Twins(RuleBasedStateMachine):
    @initialize(direct=st.booleans(), clone=st.booleans())
    def build(self, direct, clone):
        torch.manual_seed(0)
        model = nn.ModuleList(Block(0.25) for _ in range(3))
        self.models, self.losses, self.seed = (model, copy.deepcopy(model)), [], 0
        self.options = {"direct_param_grads": direct, "clone_outputs": clone}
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
        self.models[1].train()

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

        results = self.each(run)
        close(results[0][0], results[1][0])
        if mode != "no_grad":
            self.losses.append(results)
            if finish:
                self.backward(-1)

    @precondition(lambda self: self.losses)
    @rule(which=st.sampled_from([0, -1]))
    def backward(self, which):
        (loss, x), (twin_loss, twin_x) = self.losses.pop(which)
        try:
            loss.backward()
        except GraphError:
            self.zero_grad(True)
        else:
            twin_loss.backward()
            close(x.grad, twin_x.grad)

    @rule()
    def forget_losses(self):
        self.losses.clear()

    @rule(to_none=st.booleans())
    def zero_grad(self, to_none):
        self.each(lambda model: model.zero_grad(to_none))

    @precondition(lambda self: not self.losses)
    @rule(
        layer=LAYERS, change=st.sampled_from(["step", "data", "freeze", "mode", "child", "reset"])
    )
    def change(self, layer, change):
        def apply(model):
            block = model[layer]
            if change == "step":
                torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()
            elif change == "data":
                block.up.bias.data = torch.randn(2 * WIDTH, device=DEVICE)
            elif change == "freeze":
                block.down.requires_grad_(not block.down.weight.requires_grad)
            elif change == "reset":
                getattr(block, "reset", list)()
            else:
                target = block if change == "mode" else block.dropout
                target.train(not target.training)

        self.each(apply)

    @invariant()
    def gradients_are_equal(self):
        close(*map(grads, self.models))


TestTwins = Twins.TestCase
TestTwins.settings = settings(
    max_examples=40,
    stateful_step_count=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
