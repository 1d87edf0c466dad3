"""Time a launch-bound LoRA step of a Llama of SmolLM2-135M's size, eager and graphed."""

import copy

import peft
import torch
import transformers

import models
import timing
from te_graph_runtime import graph_layers

CONFIG = models.llama_config(layers=30)


def training_step(model, batch, **options):
    model = copy.deepcopy(model)
    if options:
        graph_layers(model.get_base_model().model.layers, lambda: model(**batch), **options)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, fused=True)

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main():
    with torch.device("cuda"):
        base = transformers.LlamaForCausalLM(CONFIG).bfloat16()
        tokens = torch.randint(CONFIG.vocab_size, (2, 128))
        mask = (torch.arange(128) < torch.tensor([[128], [100]])).long()
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens}
    times = timing.medians(
        {
            "eager": training_step(model, batch),
            "ours": training_step(model, batch, on_fallback="error"),
            "direct": training_step(model, batch, on_fallback="error", direct_param_grads=True),
        }
    )
    for name, seconds in times.items():
        print(f"{name:8}{seconds * 1e3:8.1f} ms{times['eager'] / seconds:6.1f}x")


if __name__ == "__main__":
    main()
