"""Time whole runs under a trainer, captures included, and compare their losses with eager's."""

import argparse
import functools
import gc
import itertools
import tempfile
import time
from statistics import median

import torch
import transformers
from torch import nn

import models
import timing
from reporting import table, verdict
from te_graph_runtime import graph_model, graph_trainer

CONTENDERS = ["eager", "graph_trainer", "graph_model", "reduce-overhead"]
#: The most by which the mean loss of a run's last steps may differ from eager's, as a part of it.
LOSS_LIMIT, LAST = 0.03, 50
#: An untimed run of this many steps loads the kernels, and compiles them for torch.compile.
WARM_UP = 16


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())


def arguments(kind, folder, steps, who, **options):
    return kind(
        folder,
        max_steps=steps,
        bf16=True,
        logging_steps=min(LAST, steps),
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        torch_compile_mode=who if who == "reduce-overhead" else None,
        **options,
    )


def handle_for(who, trainer, model):
    if who == "graph_trainer":
        return graph_trainer(trainer)
    return graph_model(model) if who == "graph_model" else None


def timed(trainer, who):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(clock := Clock())
    handle = handle_for(who, trainer, trainer.model)
    seconds = timing.seconds(trainer.train)
    return seconds, clock.times, trainer.state.log_history[-2]["loss"], handle


def under_transformers(build, rows, multiple, shortest=8, longest=128):
    """Lengths are padded to a `multiple`. Without one, no length recurs."""

    def collate(is_classifier, batch):
        tokens = nn.utils.rnn.pad_sequence([each["input_ids"] for each in batch], batch_first=True)
        tokens = nn.functional.pad(tokens, (0, -tokens.shape[1] % (multiple or 1)))
        labels = tokens[:, 0] % 2 if is_classifier else tokens.masked_fill(tokens == 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    def run(who, steps, folder):
        count = steps * rows
        lengths = torch.randint(shortest, longest + 1, (count,))
        lengths = lengths if multiple else shortest + torch.randperm(count)
        documents = [{"input_ids": torch.randint(1, 1000, (n,))} for n in lengths.tolist()]
        options = arguments(
            transformers.TrainingArguments, folder, steps, who, per_device_train_batch_size=rows
        )
        with torch.device("cuda"):
            model = build()
        collator = functools.partial(collate, "Classification" in type(model).__name__)
        return timed(transformers.Trainer(model, options, collator, documents), who)

    return run


def large_model():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=1000)
    return transformers.LlamaForCausalLM(config)


def under_trl(who, steps, folder):
    """SFT with its defaults, on a model of the sizes of Qwen3-0.6B with LoRA."""
    import datasets
    import peft
    import trl
    from tokenizers import Tokenizer
    from tokenizers.models import WordLevel

    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    words = Tokenizer(WordLevel({"_": 0, "?": 1}, "?"))
    lengths = torch.randint(8, 129, (8 * steps,)).tolist()
    rows = {"input_ids": [torch.randint(2, 1000, (n,)).tolist() for n in lengths]}
    with torch.device("cuda"):
        model = transformers.Qwen3ForCausalLM(config)
    trainer = trl.SFTTrainer(
        model,
        arguments(trl.SFTConfig, folder, steps, who),
        train_dataset=datasets.Dataset.from_dict(rows),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="_", eos_token="?"
        ),
        peft_config=peft.LoraConfig(),
    )
    return timed(trainer, who)


def under_lightning(who, steps, folder):
    import lightning

    task, times, losses = models.task("vit"), [], []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            is_compiled = who == "reduce-overhead"
            self.net = torch.compile(task.model, mode=who) if is_compiled else task.model

        def training_step(self, batch, _):
            self.log("loss", loss := task.loss(self.net, *batch))
            return loss

        def on_train_batch_end(self, output, *_):
            times.append(time.perf_counter())
            losses.append(output["loss"].clone())

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)

    quiet = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    trainer = lightning.Trainer(
        max_steps=steps, default_root_dir=folder, **dict.fromkeys(quiet, False)
    )
    handle = handle_for(who, trainer, model := Classifier())
    batches = torch.utils.data.DataLoader([task.batch] * steps, batch_size=None)
    seconds = timing.seconds(lambda: trainer.fit(model, batches))
    return seconds, times, torch.stack(losses[-LAST:]).float().mean().item(), handle


#: Each run, with its least gain over eager.
RUNS = {
    "bert": (under_transformers(models.bert_model, 8, 16), 4),
    "lora": (under_transformers(models.lora_model, 4, 16), 5),
    "longest": (under_transformers(models.bert_model, 8, 1), 1.6),
    "never twice": (under_transformers(models.bert_model, 1, None), 1 / 1.05),
    "large": (under_transformers(large_model, 8, 1024, 900, 1024), 1 / 1.05),
    "lightning": (under_lightning, 3),
    "trl": (under_trl, 1 / 1.05),
}


def measured(title, who, steps):
    torch.manual_seed(0)
    precision = torch.backends.fp32_precision
    with tempfile.TemporaryDirectory() as folder:
        seconds, times, loss, handle = RUNS[title][0](who, steps, folder)
    torch.backends.fp32_precision = precision  # For torch.compile, the Trainer turns TF32 on.
    late = median(b - a for a, b in itertools.pairwise(times[-LAST:]))
    if handle is not None:
        with handle:
            print(f"{title}, {who}: {handle}\n", flush=True)
    gc.collect()
    return {"seconds": seconds, "late ms": 1e3 * late, "loss": loss}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS[1:], default=CONTENDERS[1:])
    parser.add_argument("--steps", type=int, default=400, help=f"a multiple of {LAST}")
    options = parser.parse_args()
    # cuDNN plans its attention once for each shape, and whoever went first would pay for all.
    torch.backends.cuda.enable_cudnn_sdp(False)
    results, names = {}, ["eager", *options.contenders]
    for title in options.runs:
        for who in {"eager", "reduce-overhead"} & {*names}:
            measured(title, who, WARM_UP)
        row = results[title] = {who: measured(title, who, options.steps) for who in names}
        if ours := row.get("graph_trainer"):
            print(f"{title}: {row}")
            ratio = ours["seconds"] / row["eager"]["seconds"]
            verdict(f"{title}: time over eager's", ratio, 1 / RUNS[title][1])
            error = abs(ours["loss"] / row["eager"]["loss"] - 1)
            verdict(f"{title}: distance from eager's loss", error, LOSS_LIMIT)
    for field in ("seconds", "late ms"):
        table(results, names, field, 3)


if __name__ == "__main__":
    main()
