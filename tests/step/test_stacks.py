"""Steps of real models: transformers, PEFT, torch.compile, TE's FP8 and DDP."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from tests import transformer_models
from tests.ranks import on_ranks
from tests.steps import PARTS, UNITS, compared, losses, mlp, plain_step, state_of
from tests.support import DEVICE, WIDTH, randn
from tests.training import Net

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


def ddp():
    """Rank 0 has one shape and rank 1 has two, so one replays while the other does not."""
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}):

        def program(wrap, options=options):
            net = Net()
            if options.get("find_unused_parameters"):
                net.unused = nn.Linear(2, 2, device=DEVICE)
            model = DistributedDataParallel(net, bucket_cap_mb=1e-3, **options)
            optimizer, history = optim.SGD(model.parameters(), 0.02), []

            @wrap
            def step(x, update):
                with contextlib.nullcontext() if update else model.no_sync():
                    (loss := model(x).square().mean()).backward()
                if update:
                    optimizer.step()
                    optimizer.zero_grad()
                return loss.detach()

            torch.manual_seed(1 + dist.get_rank())
            for index in range(48):
                rows = 4 + dist.get_rank() * (index // 2 % 2)
                history.append(step(randn(rows, WIDTH), update=index % 2 == 1))
            return history, state_of(net)

        assert compared(program, PARTS, audit=not options).stats.replays >= 24


def ddp_as_people_build_it():
    on_the_gpu = DEVICE == "cuda"
    ways = {
        "device_ids": {"device_ids": [0] if on_the_gpu else None},
        "a device": {"device_ids": [torch.device("cuda:0")], "output_device": 0}
        if on_the_gpu
        else {},
        "static": {"static_graph": True},
        "side stream": {},
        "hooks": {},
        "compressed": {},
    }
    for way, options in ways.items():

        def program(wrap, way=way, options=options):
            net, stream = Net(), torch.cuda.Stream()
            for parameter in net.parameters() if way == "hooks" else ():
                parameter.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
                parameter.register_post_accumulate_grad_hook(lambda p: (p.grad.mul_(2), None)[1])
            torch.cuda.synchronize()
            with torch.cuda.stream(stream) if way == "side stream" else contextlib.nullcontext():
                model = DistributedDataParallel(net, **options)
            torch.cuda.synchronize()
            if way == "compressed":
                model.register_comm_hook(None, default_hooks.fp16_compress_hook)
            optimizer = optim.SGD(model.parameters(), 0.02)

            @wrap
            def step(x):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                if on_the_gpu:  # So that a reducer that does not wait is sure to come too early.
                    torch.cuda._sleep(2_000_000)
                loss.backward()
                optimizer.step()
                return loss.detach()

            torch.manual_seed(1 + dist.get_rank())
            return losses(step, 16), state_of(net)

        assert compared(program, PARTS).stats.replays >= 6, way


def own_collective():
    @torch.library.custom_op("tests::summed", mutates_args=())
    def summed(value: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := value.clone())
        return total

    for reduce, is_ddp in ((dist.all_reduce, False), (summed, False), (summed, True)):

        def program(wrap, reduce=reduce, is_ddp=is_ddp):
            model = DistributedDataParallel(mlp()) if is_ddp else mlp()
            inner = plain_step(model, optim.SGD(model.parameters(), 0.02))
            torch.manual_seed(1 + dist.get_rank())
            return losses(wrap(lambda x: (loss := inner(x), reduce(loss))))

        assert "communicates with other ranks" in str(compared(program, UNITS))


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


@pytest.mark.long
def test_on_two_ranks():
    on_ranks(ddp, ddp_as_people_build_it, own_collective)
