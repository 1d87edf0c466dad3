"""Train a classifier with Lightning, and one line for CUDA graphs.

Needs lightning. It learns on which of three spirals a point lies.
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from te_graph_runtime import graph_trainer

ARMS = 3


def spirals(count):
    arm, radius = torch.randint(ARMS, (count,)), 0.2 + torch.rand(count)
    angle = 2 * torch.pi * arm / ARMS + 4 * radius + 0.1 * torch.randn(count)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return DataLoader(TensorDataset(points, arm), batch_size=64)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = (each for _ in range(3) for each in (nn.GELU(), nn.Linear(64, 64)))
        self.net = nn.Sequential(nn.Linear(2, 64), *hidden, nn.GELU(), nn.Linear(64, ARMS))

    def training_step(self, batch, _):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, _):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=4)
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()

    torch.manual_seed(0)
    trainer = lightning.Trainer(
        devices=1, max_epochs=options.epochs, logger=False, enable_checkpointing=False
    )
    graphs = graph_trainer(trainer, on_fallback="warn" if has_gpu else "silent")
    trainer.fit(Classifier(), spirals(4096), spirals(512))

    print(graphs)
    accuracy = trainer.callback_metrics["accuracy"].item()
    assert accuracy > 0.9 and bool(graphs.stats.replays) == has_gpu, accuracy
    print(f"It puts {accuracy:.0%} of the held-out points on the right spiral.")
    if not has_gpu:
        print("There is no CUDA device, so every call ran eagerly.")


if __name__ == "__main__":
    main()
