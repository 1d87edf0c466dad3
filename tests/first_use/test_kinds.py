"""Kinds of call are captured as they recur, and their graphs go when they are of no more use."""

import copy
import functools
import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from te_graph_runtime import FallbackWarning, graph_layers, graph_model
from te_graph_runtime._core.call_key import CallKey
from te_graph_runtime._core.fallbacks import Stats
from te_graph_runtime._dispatch import learner
from tests.launches import unseen
from tests.support import DEVICE, WIDTH, close, randn
from tests.training import Layer, Net, graph_count, graphed_units, is_live, one_call, train, trained
from tests.variables import Settings, variables

pytestmark = pytest.mark.slow


def test_the_third_call_replays_and_warm_up_is_no_fallback():
    handle = trained(Net(), steps=3, on_fallback="error")
    assert (handle.stats.replays, handle.stats.eager) == (1, {"warmup": 2})
    assert not handle.stats.fallbacks and graphed_units(handle) == [""]


def test_each_shape_gets_a_graph_in_one_pool_whatever_their_order():
    def loss_of(model, step):
        return model(randn((3, 9, 5)[step % 3], WIDTH)).square().mean()

    handle = trained(Net(), loss_of, 18)
    (unit,) = handle
    assert len(unit.replays) == 3 and len({r.record.forward.pool for r in unit.replays}) == 1


def evaluating(model, step):
    model.train(step % 2 == 0)
    with torch.set_grad_enabled(model.training):
        return one_call(model, step)


def in_inference_mode_first(model, step):
    with torch.inference_mode(step < 8):
        return one_call(model.eval(), step)


def under_autocast(model, step):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=step % 2 == 0):
        return one_call(model, step).float()


def with_a_setting_on_and_off(model, step):
    model.last.scale = (1.0, 0.5)[step % 2]
    return one_call(model, step)


def with_a_frozen_part(model, step):
    model.stack.requires_grad_(step % 2 == 1)
    return one_call(model, step)


@pytest.mark.parametrize(
    "loss_of",
    [
        evaluating,
        in_inference_mode_first,
        under_autocast,
        with_a_setting_on_and_off,
        with_a_frozen_part,
    ],
)
def test_two_kinds_each_get_a_graph(loss_of):
    handle = trained(Net(), loss_of, 20, audit=False, on_fallback="error")
    assert graph_count(handle) == 2 and handle.stats.replays >= 14


def test_weights_that_move_are_captured_again_and_the_old_graph_goes():
    def loss_of(model, step):
        for parameter in model.parameters() if step == 6 else ():
            parameter.data = parameter.data.clone()
        return one_call(model, step)

    handle = trained(Net(), loss_of, audit=False)
    assert (graph_count(handle), handle.stats.replays) == (1, 8)


def test_the_graph_of_a_setting_that_is_gone_for_good_is_freed(monkeypatch):
    monkeypatch.setattr(learner, "REVIEW_INTERVAL", 8)

    def loss_of(model, step):
        model.last.scale = 1.0 if step < 4 else 0.5
        return one_call(model, step)

    assert graph_count(trained(Net(), loss_of, 18)) == 1


def test_a_setting_that_changes_on_each_call_makes_it_live():
    def loss_of(model, step):
        model.last.scale = 1 / (1 + step)
        return one_call(model, step)

    handle = trained(Net(), loss_of, 30)
    assert is_live(handle) and re.search("keeps changing.*last.scale", str(handle))


def test_an_argument_that_changes_on_each_call_does_too():
    class Scheduled(Net):
        def forward(self, x, step):
            return super().forward(x) / (1 + step)

    handle = trained(Scheduled(), lambda model, step: model(randn(), step=step).sum(), 24)
    assert is_live(handle) and "`step` has a new value" in str(handle)


@pytest.mark.no_replay
def test_shapes_that_never_repeat_are_never_captured_and_that_is_said(monkeypatch):
    monkeypatch.setattr(learner, "REVIEW_INTERVAL", 64)
    with pytest.warns(FallbackWarning, match="pad_to_multiple_of"):
        handle = trained(Net(), lambda model, step: model(randn(2 + step, WIDTH)).mean(), 70)
    assert handle.stats.eager.keys() == {"warmup"} and not graph_count(handle)


class _Pooling(Net):
    def forward(self, items, x):
        return super().forward(x + items.mean(0))


def test_the_parts_behind_an_input_that_never_repeats_its_size_are_graphed():
    handle = trained(_Pooling(), lambda m, step: m(randn(2 + step, WIDTH), randn()).mean(), 50)
    assert graphed_units(handle) == ["stack", "last"] and handle.stats.replays > 2 * 36


def captures_of(keys):
    """Return the captures and the replays of a unit that gets calls of these kinds."""
    stats, graphed = Stats(), set()
    policy = learner.Learner("", stats, None, bool)
    for key in keys:
        policy.calls += 1
        if key not in graphed:
            kind = policy.kind_of(CallKey((), {}, key), None, False)
            if kind.stage is learner.Stage.DUE:
                policy.charge(kind, False)
                graphed.add(key)
        stats.replays += key in graphed
    return len(graphed), stats.replays


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 300), st.integers(1, 8), st.integers(0, 99))
def test_captures_never_cost_much_more_than_replays_save(shapes, burst, seed):
    draw = random.Random(seed).randrange
    keys = [key for _ in range(2000 // burst) for key in [draw(shapes)] * burst]
    captures, replays = captures_of(keys)
    loss = captures * learner.CAPTURE_COST - replays * learner.REPLAY_SAVING
    assert loss <= learner.ADVANCE + learner.ALLOWANCE * len(keys)
    assert shapes > 8 or captures == shapes


@pytest.mark.parametrize("where", variables())
def test_a_changed_variable_gets_a_new_graph(where):
    def run(wrap):
        get, set_ = variables()[where]

        class Reading(Layer):
            def forward(self, x):
                return super().forward(x) * get()

        def loss_of(model, step):
            if step in (6, 12):
                set_(step / 8)
            return one_call(model, step)

        torch.manual_seed(0)
        return wrap(model := Reading()), train(model, loss_of, 18)

    handle, actual = run(functools.partial(graph_model, audit=False))
    close(actual, run(id)[1])
    assert handle.stats.replays >= 9


def test_a_variable_that_only_a_backward_or_only_one_shape_reads():
    first, second, third = Settings(), Settings(), Settings()

    class Reading(Layer):
        def forward(self, x):
            (y := super().forward(x)).register_hook(lambda grad: grad * third.plain)
            return y * (first if len(x) == 4 else second).plain

    def loss_of(model, step):
        second.plain, third.plain = 1 + (step > 9), 1 + (step > 19)
        return model(randn(4 + step % 2, WIDTH)).mean()

    assert trained(Reading(), loss_of, 30, audit=False).stats.replays >= 12


def test_a_loss_that_a_helper_collects_is_collected_by_replays():
    collected = []

    def collect(y):
        collected.append(y.square().mean())
        return y

    class Collecting(Layer):
        def forward(self, x):
            return collect(super().forward(x))

    def loss_of(model, step):
        collected.clear()
        return one_call(model, step) + sum(collected)

    assert graphed_units(trained(Net(Collecting()), loss_of, 20)) == [""]


@pytest.mark.no_replay
def test_a_capture_leaves_a_classs_counter_and_a_small_cache_as_they_were():
    table = functools.lru_cache(2)(lambda rows: torch.ones(rows, 1, device=DEVICE))

    class Counting(Layer):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x) + table(len(x))

    trained(Counting(), lambda m, step: m(randn(3 + step % 3, WIDTH)).mean(), on_fallback="silent")
    assert Counting.calls == 24


def test_state_on_the_module_is_no_changed_variable():
    class Keeping(Layer):
        def forward(self, x):
            self.box.last, self.table["last"] = (y := super().forward(x)).detach(), x.detach() + 1
            return y * self.box.plain

    model = Keeping()
    model.box, model.table = Settings(), {}
    assert graphed_units(trained(model)) == [""]


def forwards_of(loss_of, steps, model=None):
    """Return how often each step under `graph_model` has run a layer's Python."""
    runs, counts, model = [], [], model or Net()
    note = unseen(lambda: runs.append(model_in_use[0] is model))

    class Counted(Layer):
        def forward(self, x):
            y = nn.LeakyReLU()(super().forward(note() or x))
            return y.sin() if len(x) == 7 else y

    def counted(each, step):
        model_in_use[0], before = each, sum(runs)
        loss = loss_of(each, step)
        counts.extend([sum(runs) - before] * (each is model))
        return loss

    model.last, model_in_use = Counted(), [None]
    trained(model, counted, steps, on_fallback="error")
    return counts


def test_a_further_shape_on_a_known_path_is_captured_in_one_pass():
    counts = forwards_of(lambda model, step: model(randn(5 + step // 4, WIDTH)).mean(), 12)
    assert counts[4:8] == [1, 1, 1, 0]
    assert counts[10] > 1 and counts[11] == 0  # That shape takes another path.


def test_weights_that_move_are_captured_in_one_pass():
    def loss_of(model, step):
        if step == 4:
            model.double().float()
        return one_call(model, step)

    assert forwards_of(loss_of, 9)[4:] == [1, 1, 1, 0, 0]


def test_a_change_that_no_guard_sees_is_noticed_by_the_audit_and_captured_again():
    hidden = [1]
    read = unseen(lambda: hidden[0])

    class Reading(Layer):
        def forward(self, x):
            return super().forward(x) * read()

    def loss_of(model, step):
        # The first graph's ninth call is audited. What that finds goes for the second too.
        hidden[0] = 1 if step < 10 else 2
        return one_call(model, step) + (model(randn(5, WIDTH)).mean() if step else 0)

    with pytest.warns(FallbackWarning, match="an audit retired its graph.*captured again"):
        handle = trained(Reading(), loss_of, 18)
    assert graph_count(handle) == 2 and handle.stats.replays > 8


def test_layers_with_no_run_capture_on_first_use():
    model = Net()
    twin, handle = copy.deepcopy(model), graph_layers(model.stack, audit=False)
    close(train(model), train(twin))
    assert [unit.stats.replays for unit in handle] == [10, 10]
    with pytest.raises(TypeError, match="`pool` is no option of graph_model"):
        graph_layers(model.stack, pool=None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory_budget": "4GB"}, "number of bytes"),
        ({"memory_budget": 0.5}, "must be in bytes"),
        ({"memory_budget": -1}, "must be in bytes"),
        ({"on_fallback": "loud"}, "must be one of"),
        ({"audit": 1}, "True, False or None"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, words):
    model = Net()
    with pytest.raises((TypeError, ValueError), match=words):
        graph_model(model, **options)
    assert "forward" not in vars(model)


class _Marked(torch.Tensor):
    pass


class _Discerning(Layer):
    def forward(self, x, other):
        scale = 1 + (x is other) + 2 * x.is_contiguous() + 4 * isinstance(other, _Marked)
        return super().forward(x + other) * scale


@pytest.mark.parametrize(
    "unusual",
    [
        pytest.param(lambda x: (x, x), id="the same tensor"),
        pytest.param(lambda x: (randn(WIDTH, 4).T, x), id="transposed"),
        pytest.param(lambda x: (randn(), x.as_subclass(_Marked)), id="a subclass"),
    ],
)
def test_what_a_forward_can_tell_of_its_arguments_is_part_of_the_kind(unusual):
    def loss_of(model, step):
        x, other = unusual(randn()) if step % 2 else (randn(), randn())
        return model(x, other=other).as_subclass(torch.Tensor).square().mean() / 64

    handle = trained(_Discerning(), loss_of, 16, audit=False, on_fallback="error")
    assert (graph_count(handle), handle.stats.replays) == (2, 12)


def test_forwards_that_never_get_a_backward_are_blamed_for_that(monkeypatch):
    monkeypatch.setattr(learner, "REVIEW_INTERVAL", 64)
    handle = graph_model(model := nn.Sequential(Layer()))
    with pytest.warns(FallbackWarning, match=r"await their backward.*no_grad"):
        kept = [model(randn()) for _ in range(70)]
    assert len(kept) > handle.stats.eager["order"] > handle.stats.replays > 0


def test_computed_parameters_run_eagerly_and_leave_the_graphs_alone():
    def loss_of(model, step):
        doubled = {name: 2 * value for name, value in model.named_parameters()}
        return torch.func.functional_call(model, doubled, randn()).mean() + one_call(model, step)

    with pytest.warns(FallbackWarning, match="functional_call"):
        assert graphed_units(trained(Layer(), loss_of)) == [""]


def test_further_shapes_with_cudnns_kernels_share_no_workspace_with_their_tensors():
    def loss_of(model, step):
        return model(randn(2 + step % 3, 2, WIDTH)).square().mean()

    model = nn.Sequential(nn.Conv1d(2, 4, 3, padding=1), Layer(), Layer()).to(DEVICE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert trained(model, loss_of, 24, on_fallback="error").stats.replays == 18
