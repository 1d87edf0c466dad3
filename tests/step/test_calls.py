"""Arguments, results, gradients between steps, and the handle."""

import collections
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from te_graph_runtime import FallbackWarning, describe, graph_layers, graph_model, graph_step
from tests.steps import WHOLE, compared, losses, mlp, plain_step, same, state_of
from tests.support import DEVICE, ROOT, WIDTH, grads, python, randn
from tests.training import Net


def sgd(model):
    return optim.SGD(model.parameters(), 0.05, momentum=0.9)


def test_arguments_may_nest_lie_on_the_cpu_and_vary():
    def program(wrap):
        inner = plain_step(model := Net(), sgd(model))

        @wrap
        def step(batch, *, scale):
            x, (shift, twin) = batch["x"].to(DEVICE), batch["more"]
            return inner(x * scale + shift - twin / 2)

        history = []
        for index in range(48):
            shift = randn(WIDTH)
            more = [shift, shift if index % 2 else randn(WIDTH)]
            batch = collections.UserDict(x=torch.randn(4 + index % 2, WIDTH), more=more)
            history.append(step(batch, scale=[1, 0.5, 0.5][index % 3]))
        return history, state_of(model)

    assert compared(program).stats.replays >= 25


def test_a_write_to_an_argument_reaches_the_caller():
    def program(wrap):
        inner = plain_step(model := mlp(), sgd(model))
        step, total = wrap(lambda x, total: total.add_(inner(x)) * 2), torch.zeros(1, device=DEVICE)
        return [step(randn(), total) for _ in range(12)], total

    compared(program)


@pytest.mark.parametrize("kind", ["pop", "numpy", "awaits", "requires_grad"])
def test_calls_that_no_one_graph_can_stand_for(kind):
    def program(wrap):
        inner, history = plain_step(model := mlp(), sgd(model)), []
        step = wrap(
            {
                "pop": lambda batch: inner(batch.pop("x")),
                "numpy": lambda batch: inner(torch.as_tensor(batch["x"], device=DEVICE)),
                "awaits": lambda batch: model(batch["x"]).square().mean(),
                "requires_grad": lambda batch: inner(batch["x"]),
            }[kind]
        )
        for _ in range(16):
            x = randn(grad=kind == "requires_grad")
            loss = step(batch := {"x": x.cpu().numpy() if kind == "numpy" else x})
            if kind == "awaits":
                loss.backward()
            history.append((loss, list(batch), x.grad))
        return history, state_of(model)

    assert "Live, because" in str(compared(program))


@pytest.mark.parametrize("clears", ["before", "after", "in place", "outside", "by the model"])
def test_accumulation(clears):
    def program(wrap):
        optimizer, history = optim.Adam((model := mlp()).parameters(), 1e-2), []

        @wrap
        def step(x, is_first, update):
            if clears == "before" and is_first:
                optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            if update:
                optimizer.step()
                if clears in ("after", "in place", "by the model"):
                    owner = model if clears == "by the model" else optimizer
                    owner.zero_grad(set_to_none=clears != "in place")
            return loss  # It keeps the accumulators alive.

        for index in range(72):
            loss = step(randn(4 + index // 3 % 2, WIDTH), index % 3 == 0, update=index % 3 == 2)
            kept = model[0].weight.grad if index % 5 == 0 and clears == "in place" else None
            history.append((loss.detach(), copy.deepcopy(grads(model)), kept))
            if clears == "outside" and index % 3 == 2:
                optimizer.zero_grad()
        return history, state_of(model, optimizer)

    assert compared(program, audit=False).stats.replays >= 40


def test_gradients_that_are_kept_cleared_or_changed_between_steps():
    def program(wrap):
        step, kept = wrap(plain_step(model := mlp(), sgd(model))), []
        for index in range(40):
            step(randn(4 + index % 2, WIDTH))
            kept += [model[0].weight.grad, model[0].bias.grad[:2]][: index % 3]
            if index % 4 == 0:
                model.zero_grad()
            elif index % 7 == 0:
                model[2].weight.grad.data = torch.zeros_like(model[2].weight)
        getattr(step, "reset", bool)()
        return kept, grads(model)

    assert compared(program).stats.replays >= 20


def test_gradients_stay_views_of_the_users_buffer():
    def program(wrap):
        optimizer, history = sgd(model := mlp()), []
        sizes = [p.numel() for p in model.parameters()]
        flat = torch.zeros(sum(sizes), device=DEVICE)
        for parameter, piece in zip(model.parameters(), flat.split(sizes), strict=True):
            parameter.grad = piece.view_as(parameter)
        step = wrap(lambda x: model(x).square().mean().backward())
        for _ in range(12):
            step(randn())
            history.append(flat.clamp_(-0.01, 0.01).clone())
            optimizer.step()
            flat.zero_()
        return history

    compared(program)


def test_two_steps_share_their_models():
    def program(wrap):
        first, second = mlp(), mlp()
        both = nn.Sequential(first, second)
        steps = [wrap(plain_step(second, sgd(second))), wrap(plain_step(both, sgd(first)))]
        return [(step(randn()), copy.deepcopy(grads(both))) for step in steps * 14]

    compared(program)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_with_dropout_and_a_generator_of_its_own(is_reentrant):
    def program(wrap):
        optimizer = sgd(model := Net(nn.Identity()))
        generator = torch.Generator(DEVICE).manual_seed(1) if DEVICE == "cuda" else None

        @wrap
        def step(x):
            optimizer.zero_grad()
            for _ in range(2):
                y = (x + torch.rand(WIDTH, generator=generator, device=DEVICE)).requires_grad_()
                for layer in (*model.stack, model.last):
                    y = checkpoint(layer, y, use_reentrant=is_reentrant)
                y.square().mean().backward()
            optimizer.step()
            return y.detach()

        return losses(step), state_of(model), randn()

    compared(program)


def test_autocast_and_evaluation():
    def program(wrap):
        optimizer, history = sgd(model := Net()), []

        @wrap
        def step(x):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(x).square().mean()
            if torch.is_grad_enabled():
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            return loss.detach()

        for index in range(36):
            model.train(is_training := index % 3 > 0)
            with torch.inference_mode(not is_training):
                history.append(step(randn()))
        return history, state_of(model)

    assert compared(program).stats.replays >= 22


@pytest.mark.parametrize("entry", [graph_model, graph_layers])
def test_a_model_that_has_graphs_of_its_own(entry):
    def program(wrap):
        step = wrap(plain_step(model := Net(), sgd(model)))
        if hasattr(step, "stats"):
            with torch.random.fork_rng():
                given = [model] if entry is graph_model else [[model.last], lambda: model(randn())]
                entry(*given, on_fallback="silent")
        first = losses(step, 8)
        model.last.scale = 2.0
        return first, losses(step, 8)

    compared(program, audit=False)


class Trainer:
    def __init__(self):
        self.optimizer, self.model = sgd(model := mlp()), model
        self.step = self.loss = 0

    @graph_step
    def train(self, x):
        self.optimizer.zero_grad()
        (loss := self.model(x).square().mean()).backward()
        self.optimizer.step()
        return loss.detach()

    def fit(self, count):
        for _ in range(count):
            self.step, self.loss = self.step + 1, self.train(torch.ones(4, WIDTH, device=DEVICE))
        return self.loss


def test_a_method_has_a_handle_for_each_object_and_copies_start_anew():
    trainer = Trainer()
    twin = copy.deepcopy(trainer)
    with twin.train.disabled():
        same(trainer.fit(10), twin.fit(10))
    assert (trainer.train.stats.replays, twin.train.stats.eager) == (8, {"disabled": 10})
    for other in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
        assert not other.train.stats.replays
        same(other.fit(6), copy.deepcopy(twin).fit(6))
    assert trainer.train.tier == WHOLE and trainer.train.__name__ == "train"
    reference = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    assert reference() is None


def test_the_report_describe_and_reset():
    with graph_step(plain_step(model := mlp(), sgd(model))) as step:
        losses(step, 8)
        assert "tier: whole step. 6 of 8 calls replayed" in str(step) and step.memory_bytes
        (row,) = describe(step, file=io.StringIO())
        assert (row.kind, row.inputs, row.replays) == ("step", {"x": "float32[4, 8]"}, 6)
    losses(step, 8)
    assert (step.stats.replays, step.memory_bytes) == (6, 0)


def test_an_exception_reaches_the_caller_at_any_stage():
    inner = plain_step(model := mlp(), sgd(model))
    for failing in range(6):
        step = graph_step(lambda x, fails=[False]: 1 / (not fails[0]) * inner(x))
        losses(step, failing)
        step.__wrapped__.__defaults__[0][0] = True
        with pytest.raises(ZeroDivisionError):
            step(randn())
        step.__wrapped__.__defaults__[0][0] = False
        losses(step, 8)
        assert step.stats.replays and "item" not in vars(torch.Tensor)


@pytest.mark.no_replay
def test_a_step_that_does_not_fit_the_budget_holds_no_memory():
    step = graph_step(plain_step(model := mlp(), sgd(model)), memory_budget=16)
    with pytest.warns(FallbackWarning, match="memory budget"):
        losses(step)
    assert (step.memory_bytes, step.stats.replays) == (0, 0)


@pytest.mark.no_replay
def test_shapes_that_never_repeat_are_reported():
    step = graph_step(lambda x: x + 1)
    with pytest.warns(FallbackWarning, match="too seldom"):
        for rows in range(300):
            step(randn(rows, 1))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3,), {}, "must be a function"),
        ((abs,), {"branches": 0}, "branches must be"),
        ((abs,), {"memory_budget": 0.5}, "in bytes"),
        ((abs,), {"on_fallback": "never"}, "on_fallback must be"),
    ],
)
def test_bad_input(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        graph_step(*arguments, **options)


@pytest.mark.slow
def test_without_a_gpu_it_runs_eagerly_and_says_so():
    code = "import torch, te_graph_runtime as t; print(t.graph_step(torch.neg)(torch.ones(())))"
    result = python("-c", code, CUDA_VISIBLE_DEVICES="")
    assert "tensor(-1.)" in result.stdout and "no CUDA device" in result.stderr


@pytest.mark.gpu
def test_memory_is_flat():
    optimizer = optim.AdamW((model := Net()).parameters(), fused=True)
    step = graph_step(plain_step(model, optimizer, optim.lr_scheduler.LinearLR(optimizer)))
    allocated = []
    for _ in range(4):
        for _ in range(5_000):
            step(randn())
        allocated.append((torch.cuda.memory_allocated(), step.memory_bytes))
    assert allocated[-1] <= allocated[0] and step.stats.share_replayed > 0.99


@pytest.mark.slow
def test_a_step_may_make_a_module_though_compiled_code_ran_before_the_import():
    code = """
import torch
torch.compile(torch.neg, backend="eager")(torch.ones(()))
from tests import cpu_graphs
if not torch.cuda.is_available():
    cpu_graphs.install()
from te_graph_runtime import graph_step
from tests.support import randn
step = graph_step(lambda x: torch.nn.CrossEntropyLoss()(x, x))
[step(randn()) for _ in range(4)]
print(step)
"""
    report = python("-c", code, path=[ROOT]).stdout
    assert "2 of 4 calls replayed" in report and "Live" not in report, report
