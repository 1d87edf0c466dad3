"""Fine-tune a pretrained causal language model with LoRA, with one line for CUDA graphs.

Needs transformers and peft. It trains on Python's own library source.
"""

import argparse
import sysconfig
from pathlib import Path

import peft
import torch
import transformers

from te_graph_runtime import graph_layers

BATCH, LENGTH = 2, 128


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M", help="name or folder"
    )
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if has_gpu else ("cpu", torch.float32)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear")).train()
    text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text(encoding="utf-8")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(device)

    def loss_of_a_batch():
        starts = torch.randint(len(tokens) - LENGTH, (BATCH, 1))
        batch = tokens[starts + torch.arange(LENGTH)]
        return model(input_ids=batch, labels=batch, use_cache=False).loss

    policy = "error" if has_gpu else "silent"
    graphs = graph_layers(base.base_model.layers, loss_of_a_batch, on_fallback=policy)

    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(options.steps):
        loss = loss_of_a_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == options.steps - 1:
            print(f"step {step:3}  loss {loss.item():.3f}")
    print(f"Done after {graphs.stats.replays} replays.")
    if not has_gpu:
        print("There is no CUDA device, so every call ran eagerly.")


if __name__ == "__main__":
    main()
