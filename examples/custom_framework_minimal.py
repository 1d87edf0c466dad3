"""Graph one module that takes a keyword tensor, and train it beside an eager copy."""

import copy

import torch
from torch import nn

from te_graph_runtime import make_graphed_callables


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x, *, gate):
        return x + gate * self.mlp(x)


def main():
    has_gpu = torch.cuda.is_available()
    torch.set_default_device("cuda" if has_gpu else "cpu")
    torch.manual_seed(0)
    block = GatedBlock(64)
    eager = copy.deepcopy(block)

    # Samples give the shapes, dtypes and requires_grad of real calls. Their values do not matter.
    make_graphed_callables(
        block,
        (torch.zeros(8, 64),),
        sample_kwargs={"gate": torch.zeros(8, 1)},
        on_fallback="error" if has_gpu else "silent",
    )

    models = {"graphed": block, "eager": eager}
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.5) for name, m in models.items()}
    for step in range(5):
        x, gate = torch.randn(8, 64), torch.rand(8, 1)
        for name, model in models.items():
            loss = model(x, gate=gate).square().mean()
            loss.backward()
            optimizers[name].step()
            optimizers[name].zero_grad()
            print(f"step {step} {name:8}{loss.item():.6f}")
    torch.testing.assert_close(block.state_dict(), eager.state_dict())
    print(f"Equal to eager after {block.stats.replays} replays.")
    if not has_gpu:
        print("There is no CUDA device, so every call ran eagerly.")


if __name__ == "__main__":
    main()
