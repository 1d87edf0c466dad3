"""Train a small GPT on Python's own library source, graphed and eager, and compare the losses."""

import copy
import sysconfig
import time
from pathlib import Path

import torch
from torch import nn

from te_graph_runtime import graph_layers

STEPS, MICROBATCHES, BATCH, LENGTH, WIDTH = 200, 2, 8, 128, 128


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(6)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1]) + self.position
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def load_batches():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    starts = torch.randint(len(text) - LENGTH, (STEPS, MICROBATCHES, BATCH, 1))
    return text[starts + torch.arange(LENGTH + 1)].long().cuda()


def train(model, batches):
    torch.manual_seed(1)  # The same dropout masks for both models.
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True), []
    start = time.perf_counter()
    for microbatches in batches:
        for tokens in microbatches:
            loss = model(tokens)
            (loss / MICROBATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), time.perf_counter() - start


def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, and this comparison needs one.")
        return
    torch.manual_seed(0)
    model, batches = GPT().cuda(), load_batches()
    eager = copy.deepcopy(model)

    graphs = graph_layers(model.blocks, lambda: model(batches[0, 0]), on_fallback="error")

    losses, seconds = train(model, batches)
    expected, eager_seconds = train(eager, batches)
    for step in (*range(0, STEPS, 40), STEPS - 1):
        print(f"step {step:3}  graphed {losses[step]:.4f}  eager {expected[step]:.4f}")
    print(f"{seconds:.1f} s graphed, {eager_seconds:.1f} s eager")
    error = (losses - expected).abs().max()
    assert losses[-10:].mean() < losses[0] / 2
    torch.testing.assert_close(losses, expected, rtol=0, atol=0.01)
    print(f"Within {error:.1e} of eager after {graphs.stats.replays} replays.")


if __name__ == "__main__":
    main()
