"""Use FP8 where Transformer Engine and the GPU allow it, and plain PyTorch elsewhere."""

import contextlib

import torch
from torch import nn

from te_graph_runtime import make_graphed_callables


def choose_precision():
    """Return a layer, the options for its capture, and a context for each forward."""
    with contextlib.suppress(ImportError, OSError):
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling

        if te.is_fp8_available():
            options = {"enabled": True, "recipe": DelayedScaling()}
            return te.Linear(256, 256), options, lambda: te.autocast(**options)
    return nn.Linear(256, 256, device="cuda"), {}, contextlib.nullcontext


def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, and FP8 needs one.")
        return
    layer, options, precision = choose_precision()
    x = torch.randn(128, 256, device="cuda")
    make_graphed_callables(layer, (x,), on_fallback="error", **options)

    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=1e-2), []
    for _ in range(20):
        with precision():  # The same settings as the capture, or the call falls back.
            y = layer(x)
        loss = (y - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    kind = "FP8" if options else "FP32"
    print(f"{kind} loss {losses[0]:.3f} -> {losses[-1]:.3f} after {layer.stats.replays} replays.")


if __name__ == "__main__":
    main()
