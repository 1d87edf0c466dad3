"""Real transformers and PEFT models, made from small configs, through one call."""

import copy

import pytest
import torch

from te_graph_runtime import graph_layers
from tests.support import DEVICE, grads
from tests.transformer_models import bert, gpt2, llama, lora, vit

pytestmark = pytest.mark.slow


def batch_for(model, length=16):
    if "ViT" in type(model).__name__:
        pixels = torch.randn(3, 3, 16, 16, device=DEVICE)
        return {"pixel_values": pixels, "labels": torch.randint(2, (3,), device=DEVICE)}
    tokens = torch.randint(50, (3, length), device=DEVICE)
    mask = torch.arange(length, device=DEVICE) < torch.randint(4, length, (3, 1), device=DEVICE)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant", "reentrant"])
@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("build", [gpt2, llama, bert, vit, lora])
@pytest.mark.long
def test_training_equals_eager(build, autocast, checkpointing):
    model, layers_of = build()
    model.to(DEVICE).train()
    twin = copy.deepcopy(model)
    for each in (model, twin) if checkpointing else ():
        each.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})

    def forward(each):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return each(**batch_for(each))

    handle = graph_layers(layers_of(model), lambda: forward(model), on_fallback="error")
    for seed in range(3):
        results = []
        for each in (model, twin):
            torch.manual_seed(seed)
            loss = forward(each).loss
            loss.backward()
            results.append((loss.detach(), grads(each)))
        tolerance = 2e-3 if autocast else 1e-5
        torch.testing.assert_close(*results, rtol=10 * tolerance, atol=tolerance)
        for each in (model, twin):
            torch.optim.SGD(each.parameters(), lr=0.1).step()
            each.zero_grad()
    assert handle.stats.replays == 6


def test_the_kv_cache_is_filled_and_generation_is_eager():
    model, layers_of = llama()
    model.to(DEVICE).train()
    twin, batch = copy.deepcopy(model), batch_for(model)
    handle = graph_layers(layers_of(model), lambda: model(**batch), on_fallback="error")
    caches = [each(**batch).past_key_values for each in (model, twin)]
    torch.testing.assert_close(*([(c.keys, c.values) for c in cache.layers] for cache in caches))
    prompt = batch["input_ids"][:1, :4]
    texts = [
        each.eval().generate(prompt, max_new_tokens=3, do_sample=False) for each in (model, twin)
    ]
    assert torch.equal(*texts) and handle.stats.replays == 2


@pytest.mark.no_replay
def test_reset_gives_checkpointing_back():
    model, layers_of = gpt2()
    model.to(DEVICE).train().gradient_checkpointing_enable()
    function = layers_of(model)[0]._gradient_checkpointing_func
    graph_layers(layers_of(model), lambda: model(**batch_for(model))).reset()
    assert layers_of(model)[0]._gradient_checkpointing_func is function


@pytest.mark.no_replay
@pytest.mark.gpu
def test_checkpointing_inside_the_graphs_lowers_memory():
    from te_graph_runtime import describe

    def pool_bytes(checkpointing):
        model, layers_of = llama(num_hidden_layers=12, hidden_size=256, intermediate_size=1024)
        model.to(DEVICE).train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        with graph_layers(layers_of(model), lambda: model(**batch_for(model, 512))) as handle:
            return describe(handle)[0].pool_bytes

    assert pool_bytes(True) < 0.35 * pool_bytes(False)


def test_a_disabled_adapter_is_noticed():
    model, layers_of = lora()
    twin, batch = copy.deepcopy(model.to(DEVICE).train()), batch_for(model)
    handle = graph_layers(layers_of(model), lambda: model(**batch), on_fallback="silent")
    with torch.no_grad(), model.disable_adapter(), twin.disable_adapter():
        torch.testing.assert_close(model(**batch).logits, twin(**batch).logits)
    model(**batch).loss.backward()
    assert (handle.stats.replays, handle.stats.fallbacks) == (2, {"attribute": 2})


def test_outputs_that_hooks_collect_inside_a_layer_fall_back_and_others_replay():
    model, layers_of = llama()
    model.to(DEVICE).train().set_attn_implementation("eager")
    batch, asking = batch_for(model), {"output_attentions": True}
    runs = (lambda extra=extra: model(**batch, **extra) for extra in ({}, asking))
    handle = graph_layers(layers_of(model), *runs, on_fallback="silent")
    assert len(model(**batch, **asking).attentions) == 2
    model(**batch).loss.backward()
    assert (handle.stats.replays, handle.stats.fallbacks.total()) == (2, 2)
