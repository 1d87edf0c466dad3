"""What a live step makes and drops is freed."""

import gc
import weakref

import torch
from torch import nn, optim

from te_graph_runtime import graph_step
from te_graph_runtime._dispatch import collection
from tests.steps import UNITS, WHOLE, losses
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import checked, having
from tests.training import Layer


def alive_after(body, tier, steps, least):
    references = []
    step = checked(body, tier, steps, least, having(references=lambda: references))
    gc.collect(), gc.collect()
    assert step.tier and len(references) >= 20
    return sum(each() is not None for each in references)


def test_an_optimizer_for_each_step():
    def body(s, x):
        delta = torch.zeros_like(x, requires_grad=True)
        s.references.append(weakref.ref(inner := optim.Adam([delta], 0.1)))
        s.loss(x + delta).backward()
        inner.step()
        return s.descend(s.loss(x + delta.detach()))

    assert alive_after(body, UNITS, 30, 10) <= 4


def test_a_module_for_each_step():
    def body(s, x):
        s.references.append(weakref.ref((head := nn.Linear(WIDTH, WIDTH, device=DEVICE)).weight))
        return [s.descend(head(s.model(x)).square().mean()) for _ in range(3)]

    assert alive_after(body, UNITS, 24, 10) <= 4


def test_a_module_for_every_few_steps():
    def body(s, x):
        if s.i % 4 == 0:
            s.head = nn.Linear(WIDTH, WIDTH, device=DEVICE)
            s.references.append(weakref.ref(s.head.weight))
        return [s.head(x).sum().item() for _ in range(4)]

    assert alive_after(body, WHOLE, 160, 10) <= 18


def test_code_that_is_compiled_in_each_step():
    def body(s, x):
        s.references.append(weakref.ref(code := compile("abs(1)", "<config>", "eval")))
        return s.descend(s.loss(x) * eval(code))

    assert alive_after(body, WHOLE, 24, 10) <= 4


def test_a_module_that_all_steps_share_keeps_no_others():
    """transformers has such modules as globals."""
    shared, references = Layer(), []
    for _ in range(2):
        model, history = Layer(), []
        step = graph_step(lambda x, m=model, h=history: h.append(shared(m(x)).sum().item()))
        losses(step, 12)
        assert step.stats.replays
        references.append(weakref.ref(model))
    gc.collect()
    assert references[0]() is None


def test_a_full_collection_that_comes_by_itself_ends_no_segment():
    class Holder:
        def forget_the_dropped(self):
            pass

    collection.before_each(holder := Holder())
    callback, details = collection._on_collection, {"generation": 2}

    def body(s, x):
        loss = s.loss(x)
        callback("stop", details)
        return s.descend(loss)

    families = [each for each in checked(body)._runner.live.segments if each.graphed]
    assert holder and len(families) == 1


class Waiting(Layer):
    def forward(self, x):
        y = super().forward(x)
        return y * (self.training or y.sum().item() > -1e9)


def with_heads(then=lambda: None):
    trunk, calls = Layer(), []

    @graph_step
    def step(head, x):
        calls.append(len(calls))
        head(trunk(x)).square().mean().backward()
        then()

    return step


def test_a_module_that_has_waited_blocks_only_itself_and_in_that_mode():
    step, head = with_heads(), Waiting().eval()
    for _ in range(20):
        step(head, randn())
    head.train()
    for rows in range(5, 65):
        step(head, randn(rows, WIDTH))
    trees = step._runner.units.trees
    revealed = [
        (module is head, mode) for t in trees for module, mode in t.shared.blockers._revealed
    ]
    assert step.stats.replays and revealed in ([], [(True, False)])
    reference, head, trees = weakref.ref(head), Waiting(), None
    for _ in range(10):
        step(head, randn())
    gc.collect(), gc.collect()
    assert reference() is None


def test_collections_that_all_come_inside_a_live_step_free_a_model():
    is_collecting = []
    step, first, second = with_heads(lambda: is_collecting and gc.collect()), Layer(), Layer()
    for head in [second] * 10 + [first] * 10:
        step(head, randn())
    reference, first, head = weakref.ref(first), None, None
    is_collecting.append(True)
    for _ in range(3):
        step(second, randn())
    assert step.stats.replays and reference() is None
