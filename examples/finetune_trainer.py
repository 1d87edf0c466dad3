"""Fine-tune a pretrained language model with Hugging Face's Trainer, and one line for CUDA graphs.

Needs transformers and accelerate. It trains on the paragraphs of Python's own documentation.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
import transformers

from te_graph_runtime import graph_trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="name or folder")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    has_gpu = torch.cuda.is_available()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    paragraphs = sorted({text for topic in topics.values() for text in topic.split("\n\n")})
    texts = [" ".join(text.split()) for text in paragraphs if len(text.split()) > 20]
    documents = [tokenizer(text, truncation=True, max_length=128) for text in texts]
    held_out = documents[::50]
    del documents[::50]

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=options.steps, bf16=has_gpu, save_strategy="no", report_to=[]
        )
        # Fewer shapes need fewer graphs, so more calls replay.
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=False, pad_to_multiple_of=16
        )
        trainer = transformers.Trainer(model, arguments, collator, documents, held_out)
        graphs = graph_trainer(trainer, on_fallback="warn" if has_gpu else "silent")
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]

    print(graphs)
    assert after < before and bool(graphs.stats.replays) == has_gpu, (before, after)
    print(f"The loss on held-out text fell from {before:.2f} to {after:.2f}.")
    if not has_gpu:
        print("There is no CUDA device, so every call ran eagerly.")


if __name__ == "__main__":
    main()
