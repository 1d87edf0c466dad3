"""A tensor whose call was put off is a real one to whatever may get hold of it."""

import concurrent.futures
import copy
import ctypes
import pickle
import queue
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import dlpack
from torch.utils.checkpoint import checkpoint

from tests.steps import UNITS, WHOLE
from tests.support import DEVICE, WIDTH, randn
from tests.tape.stepping import checked
from tests.training import Net

pytestmark = pytest.mark.slow

#: The step at which a test does something for the first time. The plain path replays by then.
LATE = 10


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class Tagged(torch.Tensor):
    pass


class Counting(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.sin
        return func(*args, **(kwargs or {}))


def _sine(x):
    return x.sin()


def in_a_thread(y):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: y.detach().sum().item()).result()


def under_a_mode(y):
    with Counting() as mode:
        return torch.sin(y) * mode.count


def on_a_default_device(y):
    with torch.device(DEVICE):
        return y + torch.ones(WIDTH)


def reseeded(y):
    first = torch.rand_like(y)
    torch.manual_seed(7)
    return y + first + torch.rand_like(y)


def forked(y):
    with torch.random.fork_rng():
        first = torch.rand_like(y)
    return first - torch.rand_like(y) + y


def in_inference_mode(y):
    with torch.inference_mode():
        inner = (y * 2).reshape(-1)[::2]
    return y + inner.clone().sum()


def under_autocast(y):
    with torch.autocast(DEVICE, torch.bfloat16):
        narrow = y @ y.T
        with torch.autocast(DEVICE, enabled=False):
            wide = y @ y.T
    return (narrow.float() + wide) * (narrow.dtype is torch.bfloat16)


def hooked(y):
    y.register_hook(torch.sign)
    return y


def reshaped_in_place(y):
    return (y + 1).unsqueeze_(0).transpose_(1, 2)


def without_gradients(y):
    with torch.no_grad():
        scale = y.abs().max()
    return y / scale * (not scale.requires_grad) * y.requires_grad * (not y.is_leaf)


USES = {
    "function": Doubling.apply,
    "parameter": lambda y: y + nn.Parameter(y.detach()).sum().item(),
    "variable": lambda y: y + torch.autograd.Variable(y.detach()),
    "subclass": lambda y: (y.as_subclass(Tagged) * 2).as_subclass(torch.Tensor),
    "script": lambda y: torch.jit.script(_sine)(y),
    "vmap": torch.vmap(torch.sin),
    "func.grad": lambda y: y + torch.func.grad(lambda z: z.sin().sum())(y.detach()),
    "checkpoint": lambda y: checkpoint(_sine, y, use_reentrant=False),
    "reentrant": lambda y: checkpoint(_sine, y, use_reentrant=True),
    "dlpack": lambda y: y + dlpack.from_dlpack(dlpack.to_dlpack(y.detach())),
    "deepcopy": lambda y: y + copy.deepcopy(y.detach()),
    "pickle": lambda y: y + pickle.loads(pickle.dumps(y.detach())),
    "nested": lambda y: y + torch.tensor([y[0, 0].detach(), y[0, 1].detach()]).sum().item(),
    "storage": lambda y: y * y.untyped_storage().nbytes(),
    "strided": lambda y: y.as_strided((2, 2), (1, 3)),
    "repr": lambda y: y * len(repr(y.detach().round())),
    "class": lambda y: y * (type(y) is torch.Tensor),
    "history": lambda y: y * (y.grad_fn is not None),
    "thread": lambda y: y * in_a_thread(y),
    "mode": under_a_mode,
    "default device": on_a_default_device,
    "seed": reseeded,
    "fork": forked,
    "inference": in_inference_mode,
    "autocast": under_autocast,
    "hook": hooked,
    "layout": reshaped_in_place,
    "no grad": without_gradients,
}
#: Their kernels stay eager.
EAGER = {*"function parameter subclass script vmap func.grad checkpoint reentrant".split()}


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", USES)
def test_on_a_path_that_is_new_and_then_recurs(name):
    def body(s, x):
        y = s.model(x)
        return s.descend((USES[name](y) if s.i >= LATE else y).square().mean())

    checked(body, UNITS if name in EAGER else WHOLE, steps=22, least=4)


@pytest.mark.slow
def test_a_compiled_function_is_not_compiled_again():
    graphs = []
    compiled = torch.compile(_sine, backend=lambda graph, _: graphs.append(graph) or graph)
    checked(lambda s, x: s.descend(compiled(s.model(x) * 2).mean()), UNITS, steps=14, least=4)
    assert len(graphs) == 1


@pytest.mark.gpu
def test_triton_streams_and_events():
    from tests import kernels

    def setup(s):
        s.total, s.stream = torch.zeros(8, device=DEVICE), torch.cuda.Stream()

    def body(s, x):
        y = s.model(x)
        if s.i >= LATE:
            kernels.accumulate(s.total, y.detach()[0] * 2)
            s.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(s.stream):
                s.log.append(s.total * 3)
                done = s.stream.record_event()
            done.synchronize()
        return s.descend(y.square().mean())

    checked(body, UNITS, setup=setup, least=6)


@pytest.mark.gpu
def test_a_setting_that_changes_in_the_middle_holds_from_there_on():
    def body(s, x):
        wide = x.repeat(32, 16)
        exact = wide @ wide.T
        torch.backends.cuda.matmul.allow_tf32 = s.i >= LATE
        rounded = wide @ wide.T
        torch.backends.cuda.matmul.allow_tf32 = False
        return exact, rounded

    checked(body, tolerance=0)


def test_results_share_memory_as_in_eager():
    def body(s, x):
        y = x * 2
        row, flat, alias, of_x = y[0], y.view(-1), y.detach(), x.T
        left, right = y.chunk(2, 1)
        y.add_(1)
        y.sum().item()
        row.zero_(), right.mul_(3), of_x[0].add_(1)
        return y, flat, alias, left, x, (x[:, ::2].reshape(-1).add_(1), x)

    checked(body)


def test_an_intermediate_that_is_kept_only_now_and_then():
    def body(s, x):
        hidden = s.model[:2](x)
        if s.i in (LATE, 17):
            s.log.append(hidden)
        loss = s.model[2:](hidden).square().mean()
        del hidden
        return s.descend(loss)

    checked(body)


def test_no_mark_on_a_tensor_lasts_into_the_next_step():
    def setup(s):
        s.seen = weakref.WeakValueDictionary()

    def body(s, x):
        y, z = s.model(x), x * 2
        s.log.append((hasattr(y, "tag"), len(s.seen)))
        y.tag, s.seen[id(z)] = 1, z
        loss = (y + z).square().mean()
        del y, z
        return s.descend(loss)

    checked(body, setup=setup)


def test_a_history_that_is_used_up_raises_and_one_that_is_retained_works():
    def body(s, x):
        loss = s.loss(x)
        s.optimizer.zero_grad()
        loss.backward(retain_graph=s.i % 2 == 0)
        loss.item()
        try:
            loss.backward()
        except RuntimeError as error:
            s.log.append("second time" in str(error))
        s.optimizer.step()
        return loss.requires_grad

    checked(body, steps=30, least=8)


@pytest.mark.parametrize("is_a_view", [False, True])
def test_a_leaf_that_the_step_makes_gets_its_gradient(is_a_view):
    def body(s, x):
        leaf = (x.detach() if is_a_view else x * 2).requires_grad_()
        s.descend(s.loss(leaf))
        return leaf.grad, leaf.is_leaf

    checked(body)


def test_a_tensor_that_gains_a_history_in_place():
    def body(s, x):
        total = torch.zeros(4, WIDTH, device=DEVICE)
        first = total[0]
        before = total.requires_grad
        total[1:] += s.model(x)[1:]
        s.log.append((before, total.requires_grad, first.requires_grad))
        return s.descend(total.square().mean())

    checked(body)


def test_a_gradient_that_is_held_is_clipped_and_a_late_hook_runs():
    def body(s, x):
        if s.i == 14:
            s.model[0].weight.register_hook(lambda grad: s.log.append(s.i) or grad * 2)
        s.optimizer.zero_grad()
        s.loss(x).backward()
        s.log.append(s.model[0].weight.grad)
        norm = nn.utils.clip_grad_norm_(s.model.parameters(), 0.01)
        if norm.isfinite():
            s.optimizer.step()

    checked(body, steps=30)


def test_an_error_leaves_the_work_before_it_done():
    def body(s, x):
        s.kept = s.model(x).detach()
        s.model[0].bias.data.add_(0.01)
        if s.i in (LATE, 15):
            raise KeyError(s.i)
        return s.descend(s.loss(x))

    def setup(s):
        s.kept = None

    def catching(s, x):
        try:
            return body(s, x)
        except KeyError:
            return s.kept

    checked(catching, setup=setup)


def test_another_thread_gets_what_the_step_puts_into_a_queue():
    def setup(s):
        s.jobs = queue.Queue()

        def work():
            while (job := s.jobs.get()) is not None:
                s.log.append(job.sum().item())
                s.jobs.task_done()

        threading.Thread(target=work, daemon=True).start()

    def body(s, x):
        s.jobs.put(s.descend(s.loss(x)) * 2)
        s.jobs.join()
        if s.i == 23:
            s.jobs.put(None)

    checked(body, setup=setup)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_attention_layers_keep_their_fused_path():
    def encoder():
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True, device=DEVICE)
        return nn.TransformerEncoder(layer, 1).eval()

    def body(s, x):
        for _ in range(64):
            x = x.sin()
        mask = torch.arange(2, device=DEVICE).expand(2, 2) > 0
        with torch.no_grad():
            y = s.model(x.view(2, 2, WIDTH), src_key_padding_mask=mask)
        assert not y[:, 1].any()  # Only that path leaves the padding out.
        return y

    checked(body, UNITS, model=encoder, steps=14)


@pytest.mark.parametrize("change", ["scale", "mode", "frozen", "hook", "weight", "forward"])
def test_a_module_that_is_skipped_is_guarded(change):
    def body(s, x):
        if s.i == 20:
            layer = s.model.last
            {
                "scale": lambda: setattr(layer, "scale", 3.0),
                "mode": layer.eval,
                "frozen": lambda: layer.up.requires_grad_(False),
                "hook": lambda: layer.up.register_forward_hook(lambda *call: call[2] * 2),
                "weight": lambda: setattr(layer.up, "bias", nn.Parameter(randn(2 * WIDTH))),
                "forward": lambda: setattr(layer.down, "forward", lambda y: y[:, :WIDTH]),
            }[change]()
        loss = s.loss(x)
        s.model.last.scale, scale = 100.0, s.model.last.scale  # Too late for that forward.
        result = s.descend(loss)
        s.model.last.scale = scale
        return result

    assert "Skipped:\n  Net" in str(checked(body, model=Net, steps=30))


def test_indexing_with_arrays_leaves_the_class_of_tensors_as_it_was():
    def body(s, x):
        y = s.model(x)
        y[np.array([0, 2]), 1] = 0.5
        with pytest.raises(IndexError):
            y[np.array([0]), 0, 0]
        return s.descend(y[np.array([s.i % 4, 1])].square().mean()), list(x)

    checked(body)
    assert "__getitem__" not in vars(torch.Tensor)
    assert not ctypes.pythonapi.PySequence_Check(ctypes.py_object(randn()))


def test_a_tracer_that_was_there_comes_back():
    def tracer(*_):
        return None

    outer = sys.gettrace()
    sys.settrace(tracer)
    try:
        checked(lambda s, x: s.descend(s.loss(x)), steps=14)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(outer)
    assert not torch.overrides._get_current_function_mode_stack()
