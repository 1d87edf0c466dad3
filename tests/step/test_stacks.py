"""Steps of real models: transformers, PEFT, torch.compile and TE's FP8."""

import pytest
import torch
from torch import nn, optim

from tests import transformer_models
from tests.steps import compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, randn

pytestmark = pytest.mark.slow
SHIFT = 0.0


@pytest.mark.parametrize("name", ["bert", "llama", "lora", "gpt2"])
@pytest.mark.long
def test_transformers(name):
    def program(wrap):
        transformers = pytest.importorskip("transformers")

        model = getattr(transformer_models, name)()[0].to(DEVICE).train()
        if name == "llama":
            model.gradient_checkpointing_enable()
        optimizer = optim.SGD(model.parameters(), 0.05, fused=True)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 4, 30)

        @wrap
        def step(batch):
            loss = model(**batch.to(DEVICE)).loss
            loss.backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            return loss.item()

        def batch(length):
            tokens = torch.randint(1, 50, (2, length), device=DEVICE)
            mask = torch.ones_like(tokens)
            mask[0, -2:] = 0
            fields = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
            return transformers.BatchEncoding(fields)

        return [step(batch(8 + 8 * (index % 2))) for index in range(24)], state_of(model)

    assert compared(program).stats.replays >= 12


class Shifted(nn.Module):
    def forward(self, x):
        return (x + SHIFT).sin()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_compiled_model(backend, monkeypatch):
    def program(wrap):
        torch.compiler.reset()
        monkeypatch.setitem(globals(), "SHIFT", 0.0)
        model = mlp(nn.LayerNorm(16), Shifted(), nn.Dropout(0.1), nn.LeakyReLU())
        compiled = torch.compile(model, backend=backend)
        step = wrap(plain_step(compiled, optim.Adam(model.parameters(), 1e-2, fused=True)))
        history = losses(step, 26)
        model[5].negative_slope = 0.5
        history += losses(step, 8)
        model.eval()
        return history, losses(step, 8), state_of(model)

    assert compared(program).stats.replays >= 26


@pytest.mark.te
@pytest.mark.parametrize("recipe", ["DelayedScaling", "Float8CurrentScaling"])
def test_tes_fp8_layers(recipe):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    def program(wrap):
        te.quantization.FP8GlobalStateManager.reset()
        layers = (te.TransformerLayer(128, 256, 2, params_dtype=torch.bfloat16) for _ in range(2))
        model, chosen = nn.Sequential(*layers), getattr(recipes, recipe)()
        optimizer = optim.AdamW(model.parameters(), 1e-3, fused=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            with te.autocast(recipe=chosen):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        history = [step(randn(128, 2, 128).bfloat16() * (1 + index)) for index in range(30)]
        return history, list(model.parameters())

    assert compared(program, tolerance=0).stats.replays >= 22


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_model_and_an_optimizer_from_accelerate(accumulation):
    accelerate = pytest.importorskip("accelerate")

    def program(wrap):
        accelerator = accelerate.Accelerator(gradient_accumulation_steps=accumulation)
        optimizer = optim.AdamW((net := mlp()).parameters(), 1e-2)
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 0.1, 1, 20)
        model, optimizer, scheduler = accelerator.prepare(net, optimizer, scheduler)

        @wrap
        def step(x):
            accelerator.backward(loss := model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        history = []
        for _ in range(40):
            with accelerator.accumulate(model):
                history.append(step(randn()))
                scheduler.step()
        return history, state_of(net, optimizer)

    assert compared(program, tolerance=0).stats.replays >= 24
