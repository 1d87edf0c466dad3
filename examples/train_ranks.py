"""Train a small language model under DDP or FSDP2, with each step as one graph.

torchrun --nproc-per-node gpu examples/train_ranks.py --sharded
"""

import argparse
import os
import sysconfig
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from te_graph_runtime import graph_step

BATCH, LENGTH, WIDTH = 8, 64, 64


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, WIDTH), nn.Linear(WIDTH, 256)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(LENGTH))

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def batches(count):
    """Each rank draws its own pieces of Python's library."""
    source = Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long().cuda()
    torch.manual_seed(1 + dist.get_rank())
    for starts in torch.randint(len(text) - LENGTH, (count, BATCH, 1), device="cuda"):
        yield text[starts + torch.arange(LENGTH + 1, device="cuda")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="use FSDP2 in the place of DDP")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no CUDA device, and this example needs one.")
        return
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")

    torch.manual_seed(0)
    model = Model().cuda()
    if options.sharded:
        for module in (*model.blocks, model):
            fully_shard(module)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    @graph_step
    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        return mean

    losses = [step(tokens) for tokens in batches(options.steps)]
    assert losses[-1] < 0.7 * losses[0]
    if dist.get_rank() == 0:
        print(step)
        print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
