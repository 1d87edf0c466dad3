"""Check the footprint of each known operator."""

import contextlib
import itertools
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal import common_methods_invocations as samples
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from te_graph_runtime._core import memory
from te_graph_runtime._tracing import known_operators
from tests.databases import setup
from tests.databases.footprints import Footprints
from tests.support import DEVICE

SAMPLES = 3
#: These take long, and come down to operators that are barriers or have samples of their own.
LEFT_OUT = ("linalg.", "fft.", "sparse", "masked.", "jiterator", "signal.", "svd", "pca", "lu")


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.signatures, self.checked = set(), set()
        self._footprints = Footprints()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        signature = func, *((t.dtype, t.is_contiguous(), t.dim() > 1) for t in tensors[:2])
        is_due = known_operators.is_known(func) and signature not in self.signatures
        is_due = is_due and all(each.numel() for each in tensors[:1])
        if not (is_due and all(map(memory.is_plain, tensors))):
            return func(*args, **kwargs)
        copies = tree_map_only(torch.Tensor, with_its_storage_copied, (args, kwargs))
        if "attention_backward" in str(func):  # Under a capture, its forward's seed is on the GPU.
            copies = tree_map_only(torch.Tensor, torch.Tensor.cuda, copies)
        result = func(*args, **kwargs)
        with setup.checking(func):
            if self._footprints.check(lambda _: func(*copies[0], **copies[1])):
                self.signatures.add(signature)
                self.checked.add(known_operators.name_of(func))
        self._footprints.tidy()
        return result


def with_its_storage_copied(tensor):
    if not tensor.is_cuda or tensor._is_zerotensor():
        return tensor
    return memory.over(memory.copy_of(tensor.untyped_storage()), tensor, tensor.storage_offset())


def forward_and_backward(function, *args, **kwargs):
    results = [each for each in tree_leaves(function(*args, **kwargs)) if torch.is_tensor(each)]
    if flowing := [each for each in results if each.requires_grad and each.layout is torch.strided]:
        torch.autograd.backward(flowing, [torch.ones_like(each) for each in flowing])


def database(part, parts):
    for info in (each for each in samples.op_db[part::parts] if not each.name.startswith(LEFT_OUT)):
        supported = info.supported_dtypes(DEVICE)
        for dtype in [each for each in (torch.float32, torch.int64) if each in supported][:1]:
            grad = info.supports_autograd and dtype.is_floating_point
            found = list(itertools.islice(info.sample_inputs(DEVICE, dtype, grad), 8 * SAMPLES))
            for sample in found[:: -(-len(found) // SAMPLES) or 1]:
                yield info.op, (sample.input, *sample.args), sample.kwargs
            if found and info.inplace_variant and torch.is_tensor((last := found[-1]).input):
                yield info.inplace_variant, (last.input.detach(), *last.args), last.kwargs


def beyond_the_database():
    """Call the operators that only training code reaches."""
    x = torch.randn(2, 4, 64, 64, device=DEVICE, dtype=torch.float16, requires_grad=True)
    for backend in ("CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "FLASH_ATTENTION"):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            forward_and_backward(functional.scaled_dot_product_attention, x, x, x, dropout_p=0.1)
    x = x.detach().float().requires_grad_()
    norms = nn.BatchNorm2d(4), nn.InstanceNorm2d(4, track_running_stats=True), nn.RMSNorm(64)
    for layer in norms:
        for is_enabled in (True, False):
            with torch.backends.cudnn.flags(enabled=is_enabled):
                forward_and_backward(layer.to(DEVICE), x)
    wide = torch.randn(1 << 14, 256, device=DEVICE, dtype=torch.bfloat16)
    (wide.T @ wide).addmm_(wide.T, wide)  # cuBLAS splits these, and uses its workspace.
    model, scaler = nn.Linear(64, 64, device=DEVICE), torch.amp.GradScaler()
    kinds = torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD
    optimizers = [kind(model.parameters(), 0.1, fused=True) for kind in kinds]
    optimizers += [torch.optim.Adam(model.parameters(), amsgrad=True, capturable=True)]
    optimizers += [torch.optim.Adam(model.parameters(), maximize=True)]
    for optimizer in optimizers:
        scaler.scale(model(x).mean()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
    torch._foreach_copy_([wide[0], wide[1]], [wide[2], wide[3]])
    torch._foreach_reciprocal(torch._foreach_sub([wide[0]], [wide[1]]))
    torch._foreach_zero_([wide[0]])
    torch.ops.aten._safe_softmax(x, -1)
    forward_and_backward(torch.native_dropout, x, 0.5, True)
    torch.rand_like(x), torch.normal(x.detach(), 1.0), torch.bernoulli(x.detach().sigmoid())
    x.roll(1, 2), x.detach().prod(0), torch.scalar_tensor(1, device=DEVICE), x.new_ones(2)
    torch.rand(8, device=DEVICE), torch.ones(8, device=DEVICE), torch.zeros(8, device=DEVICE)


def main(part, parts):
    """Check a part of the database, and print the names of the operators that were checked."""
    setup.begin()
    checking = Checking()
    if part == 0:
        with checking:
            beyond_the_database()
    for function, args, kwargs in database(part, parts):
        with checking, contextlib.suppress(RuntimeError, TypeError):  # Eager refuses some.
            forward_and_backward(function, *args, **kwargs)
    print(*checking.checked)
    setup.end()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
