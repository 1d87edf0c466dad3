"""Check the footprint of each launch from Inductor, or from TE's extension."""

import functools
import itertools
import sys

import torch
from torch import nn
from torch.nn import functional

from te_graph_runtime._branches.operator_log import diverting_foreign_launches
from tests.databases import setup
from tests.databases.footprints import Footprints
from tests.support import DEVICE


def compiled():
    """It has reductions, random numbers, concatenation, a scan, and writes in place."""
    table, norm = nn.Embedding(50, 64, device=DEVICE), nn.BatchNorm1d(64, device=DEVICE)
    counts = torch.zeros(2, 50, device=DEVICE)

    @torch.compile
    def loss(tokens):
        x = functional.dropout(norm(table(tokens)), 0.1)
        counts[1].index_add_(0, tokens, x.detach().sum(1))
        joined = torch.cat([x.softmax(1), (x @ x.T).cumsum(1), functional.layer_norm(x, [64])], 1)
        return functional.cross_entropy(joined, tokens)

    yield lambda: loss(torch.randint(50, (32,), device=DEVICE)).backward()


def of_te():
    import transformer_engine.pytorch as te
    import transformer_engine_torch as extension
    from transformer_engine.common import recipe

    x = torch.randn(128, 2, 256, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    recipes = None, recipe.DelayedScaling(), recipe.Float8CurrentScaling()
    kinds = [("gelu", "LayerNorm"), ("swiglu", "RMSNorm")]
    for one, (activation, norm) in itertools.product(recipes, kinds):
        options = {"activation": activation, "normalization": norm, "params_dtype": x.dtype}
        layer = te.TransformerLayer(256, 512, 4, **options)

        def step(layer=layer, one=one):
            with te.autocast(enabled=bool(one), recipe=one):
                y = layer(x)
            y.float().square().mean().backward()

        yield step

    def the_rest():
        flat, (scale, amax) = x.detach().flatten(0, 1), torch.ones(2, 1, device=DEVICE)
        quantizer = te.Float8Quantizer(scale, amax, extension.DType.kFloat8E4M3)
        for name in ("gelu", "relu", "silu", "geglu", "swiglu"):
            grad = getattr(extension, name)(flat, None)
            getattr(extension, f"d{name}")(grad, flat, quantizer)
            if not name.endswith("glu"):
                getattr(extension, f"dbias_d{name}")(grad, flat, quantizer)
        quantizer(flat).dequantize(), extension.bgrad_quantize(flat, quantizer)
        quantizer.set_usage(columnwise=False)
        quantizer(flat).update_usage(columnwise_usage=True)
        tall = torch.randn(1 << 14, 256, device=DEVICE, dtype=x.dtype)
        te.cpp_extensions.general_gemm(tall, tall, layout="NT")  # cuBLAS uses its workspace.

    yield the_rest


def here(launch):
    """Inductor names the stream of a launch."""
    stream = torch.cuda.current_stream().cuda_stream
    return functools.partial(launch, stream=stream) if "stream" in launch.keywords else launch


def main(kind):
    """Print the names of what was checked, and of what launches and was not."""
    setup.begin()
    footprints = Footprints()

    def run(launcher, launch):
        result, name = launch(), launcher.name
        if not torch.cuda.is_current_stream_capturing():
            with setup.checking(name):
                is_known = footprints.check(lambda log: log.run_foreign(launcher, here(launch)))
                print(name if is_known else f"unknown:{name}")
            footprints.tidy()
        return result

    for step in {"inductor": compiled, "te": of_te}[kind]():
        step()
        with diverting_foreign_launches(run):
            step()
    setup.end()


if __name__ == "__main__":
    main(sys.argv[1])
