"""The models that the benchmarks run. All are bf16, with one graph per layer."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

HEAD_SIZE = 64


class Block(nn.Module):
    """A pre-norm transformer block of 12 parameters."""

    def __init__(self, width):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE))
        mixed = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.projection(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class Experts(nn.Module):
    """64 parameters of 256 x 16, joined into two products."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(256, 16) / 32 for _ in range(64))

    def forward(self, x):
        weights = list(self.weights)
        return x + functional.gelu(x @ torch.cat(weights[:32], 1)) @ torch.cat(weights[32:], 1).t()


def te_layer():
    import transformer_engine.pytorch as te

    return te.TransformerLayer(512, 2048, 8, params_dtype=torch.bfloat16)


@dataclass(frozen=True)
class Workload:
    layer: Callable[[], nn.Module]
    depth: int
    shape: tuple[int, ...]
    microbatches: int = 1
    fp8: bool = False

    def layers(self):
        torch.manual_seed(0)
        with torch.device("cuda"):
            return tuple(self.layer().bfloat16() for _ in range(self.depth))

    def sample(self):
        return torch.randn(self.shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def precision(self):
        """Return the options for the capture, and a context for each forward."""
        if not self.fp8:
            return {}, contextlib.nullcontext
        import transformer_engine.pytorch as te
        from transformer_engine.common.recipe import DelayedScaling

        options = {"enabled": True, "recipe": DelayedScaling()}
        return options, lambda: te.autocast(**options)


TRAINING = {
    "small": Workload(lambda: Block(256), 24, (4, 64, 256)),
    "accum": Workload(lambda: Block(256), 24, (4, 64, 256), microbatches=4),
    "experts": Workload(Experts, 24, (4, 64, 256)),
    "fp8": Workload(te_layer, 12, (128, 2, 512), fp8=True),
    "large": Workload(lambda: Block(2048), 12, (2, 1024, 2048)),
}
CALL = Workload(lambda: nn.Linear(64, 64).eval(), 1, (8, 64))
CAPTURE = Workload(lambda: Block(1024), 16, (4, 512, 1024))
