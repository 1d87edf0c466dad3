"""`graph_trainer` under Lightning."""

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_trainer
from te_graph_runtime._compat import trainers
from tests.steps import same
from tests.support import DEVICE, WIDTH
from tests.training import Net

lightning = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore:.*LeafSpec"),
]


class Automatic(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Net(), []

    def training_step(self, x, index):
        loss = (self.net(x) - x).square().mean() * (1 + self.current_epoch)
        self.log("loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, x, index):
        self.log("held_out", (self.net(x) - x).abs().mean())

    def on_train_batch_end(self, *_):
        self.seen.append(
            {name: each.item() for name, each in self.trainer.callback_metrics.items()}
        )

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(WIDTH, 1), False

    def training_step(self, x, index):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with optimizer.toggle_model():
                loss = sign * (self.critic(self.net(x)) - self.critic(x)).tanh().mean()
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
        self.log("loss", loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(each.parameters(), 0.02) for each in (self.net, self.critic)]


CASES = {
    "automatic": (Automatic, {"gradient_clip_val": 0.5}),
    "accumulation": (Automatic, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}),
    "manual": (Manual, {}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.long
def test_two_fits_are_eagers(name, tmp_path):
    def fitted(is_graphed):
        torch.manual_seed(0)
        (kind, options), data = CASES[name], torch.randn(50, WIDTH, device="cpu")
        model, loader = kind().cpu(), list(data.split(4))
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=DEVICE, max_epochs=2, default_root_dir=tmp_path, **quiet, **options
        )
        handle, counts = graph_trainer(trainer, on_fallback="error") if is_graphed else None, []
        for epochs in (2, 4):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(model, iterable(loader), iterable(loader))
            counts += [handle.stats.replays] if handle else []
        return (model.seen, dict(model.state_dict())), handle, counts

    (expected, *_), (actual, handle, counts) = fitted(False), fitted(True)
    same(actual, expected, 3e-2 if name == "accumulation" else 1e-3)
    assert counts[0] >= 20 and counts[1] - counts[0] >= 26, handle


@pytest.mark.parametrize(
    ("limits", "expected"), [({"max_epochs": 2}, [4, 4, 2, 2]), ({"max_steps": 3}, [3, 2, 1])]
)
def test_the_batches_that_are_left(limits, expected, tmp_path):
    class Counting(Automatic):
        def on_train_batch_start(self, *_):
            left.append(trainers.batches_left(self.trainer))

    left, quiet = (
        [],
        dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False),
    )
    trainer = lightning.Trainer(accelerator=DEVICE, default_root_dir=tmp_path, **quiet, **limits)
    trainer.fit(Counting().cpu(), iterable([torch.randn(4, WIDTH, device="cpu")] * 2))
    assert left == expected


def iterable(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)
