"""`graph_trainer` under transformers' Trainer and its subclasses."""

import copy
import functools
import gc
import io
import itertools
import math
import os
import pickle
import weakref

import pytest
import torch
from torch import nn

from te_graph_runtime import FallbackWarning, describe, graph_trainer
from te_graph_runtime._compat import cuda, loss_filter, trainers
from te_graph_runtime._dispatch import eager_cost
from tests import launches, transformer_models
from tests.ranks import on_ranks
from tests.steps import WHOLE, same
from tests.support import DEVICE

transformers = pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*pin_memory")]
TIMES = "runtime", "per_second"


def documents(count, shortest=8, longest=8):
    source = torch.Generator().manual_seed(0)
    lengths = torch.randint(shortest, longest + 1, (count,), generator=source).tolist()
    return [{"input_ids": torch.randint(1, 50, (n,), generator=source)} for n in lengths]


def collate(batch):
    tokens = nn.utils.rnn.pad_sequence([each["input_ids"] for each in batch], batch_first=True)
    mask = (tokens > 0).long()
    mask[0, -1] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return transformers.BatchEncoding(
        {"input_ids": tokens, "attention_mask": mask, "labels": labels}
    )


class Witness(transformers.TrainerCallback):
    def __init__(self):
        self.events = []
        for name in (name for name in dir(self) if name.startswith("on_")):
            setattr(self, name, lambda _, state, *a, name=name, **k: self.note(name, state))

    def note(self, name, state):
        self.events.append((name, state.global_step))


def arguments_for(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "max_steps": 14,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": DEVICE == "cpu",
        "report_to": [],
        "disable_tqdm": True,
    }
    return kind(str(folder), **defaults | options)


def trainer_for(folder, build="gpt2", kind=transformers.Trainer, data=None, calls=(), **options):
    model, arguments = getattr(transformer_models, build)()[0], arguments_for(folder, **options)
    return kind(model, arguments, collate, data or documents(42), documents(32), callbacks=[*calls])


def shown_by(trainer):
    logs = trainer.state.log_history
    logs = [{k: v for k, v in each.items() if not k.endswith(TIMES)} for each in logs]
    return logs, dict(trainer.model.state_dict()), trainer.state.num_input_tokens_seen


def compared(make, run=lambda trainer: trainer.train() and None, tolerance=1e-3, least=7):
    """Return the handle of a run whose logs, weights and events are eager's."""
    results = []
    for is_graphed in (False, True):
        torch.manual_seed(0)
        (trainer := make()).add_callback(witness := Witness())
        handle = graph_trainer(trainer, on_fallback="error") if is_graphed else None
        results.append((run(trainer), shown_by(trainer), witness.events))
    same(results[1], results[0], tolerance)
    assert handle.stats.replays >= least, handle
    return handle


CASES = {
    "plain": {"include_num_input_tokens_seen": "non_padding", "warmup_steps": 3},
    "accumulation": {"gradient_accumulation_steps": 3, "lr_scheduler_type": "cosine"},
    "no clipping": {"max_grad_norm": 0, "logging_nan_inf_filter": False, "optim": "adamw_torch"},
    "bert": {"build": "bert", "label_smoothing_factor": 0.1, "neftune_noise_alpha": 5},
    "lora": {"build": "lora", "bf16": True},
    "checkpointing": {"build": "llama", "gradient_checkpointing": True},
}


@pytest.mark.parametrize("name", CASES)
def test_a_run_is_eagers(name, tmp_path):
    tolerance = 2e-2 if "bf16" in CASES[name] else 1e-3
    handle = compared(lambda: trainer_for(tmp_path, **CASES[name]), tolerance=tolerance)
    assert handle.tier == WHOLE or name in ("bert", "checkpointing"), handle


@pytest.fixture
def tf32_turned_off_again(monkeypatch):
    """With torch_compile, transformers and Accelerate each turn it on, for all later tests."""
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.gpu
@pytest.mark.usefixtures("tf32_turned_off_again")
@pytest.mark.parametrize("option", ["fp16", "torch_compile"])
def test_a_run_that_needs_a_gpu(option, tmp_path):
    def run(trainer):
        if scaler := trainer.accelerator.scaler:  # Then it overflows again and again.
            scaler.set_growth_interval(2), scaler.set_growth_factor(2.0**10)
        trainer.train()

    compared(lambda: trainer_for(tmp_path, max_steps=24, **{option: True}), run, 2e-2)


def test_evaluation_checkpoints_the_best_model_and_resuming(tmp_path):
    def run(trainer):
        trainer.train()
        first = shown_by(trainer)[0]
        trainer.train(str(tmp_path / "checkpoint-7"))
        return first, trainer.predict(documents(16)).predictions.mean(0).tolist()

    often = {"eval_strategy": "steps", "eval_steps": 7, "save_strategy": "steps", "save_steps": 7}
    compared(lambda: trainer_for(tmp_path, load_best_model_at_end=True, **often), run, least=32)


def test_callbacks_that_edit_gradients_freeze_a_layer_and_copy_the_model(tmp_path):
    class Meddler(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            model.transformer.wpe.weight.grad.mul_(state.global_step % 2)

        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 10:
                model.transformer.h[0].requires_grad_(False)
                model.extra = nn.Linear(2, 2, device=DEVICE)
            elif state.global_step == 13:
                model.transformer.h[1].eval()
                (
                    twin := pickle.loads(pickle.dumps(copy.deepcopy(model)))
                ).extra.bias.sum().backward()
                twin.zero_grad()
                assert twin.extra.bias.grad is None

    compared(lambda: trainer_for(tmp_path, calls=[Meddler()], max_steps=24), least=9)


def test_a_callback_that_gives_the_clipped_gradients_other_data(tmp_path):
    class Negator(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for parameter in model.parameters() if state.global_step >= 14 else ():
                parameter.grad.data = -parameter.grad.data

    compared(lambda: trainer_for(tmp_path, calls=[Negator()], max_steps=18))


def test_a_loss_of_ones_own_that_reads_the_step_and_logs(tmp_path):
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            loss = model(**inputs).loss * min(1.0, (self.state.global_step + 1) / 40)
            self.log({"own": loss.item()})
            return loss

    assert compared(lambda: trainer_for(tmp_path, kind=Own, max_steps=20)).tier == WHOLE


def spoiled(spoil):
    """Return a class whose steps return what `spoil` makes of their loss and number."""

    class Spoiled(transformers.Trainer):
        def training_step(self, *args):
            self.count = getattr(self, "count", 0) + 1
            return spoil(super().training_step(*args), self.count)

    return Spoiled


def not_finite(loss, count):
    return loss * {5: math.nan, 9: math.inf, 10: -math.inf, 17: math.nan}.get(count, 1.0)


@pytest.mark.parametrize("has_the_filter", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_losses_that_are_not_finite(dtype, has_the_filter, tmp_path):
    kind = spoiled(lambda loss, count: not_finite(loss, count).to(dtype))
    options = {"logging_steps": 3, "max_steps": 12, "gradient_accumulation_steps": 2}

    def make():
        return trainer_for(tmp_path, kind=kind, logging_nan_inf_filter=has_the_filter, **options)

    def run(trainer):
        assert math.isfinite(trainer.train().training_loss) == has_the_filter

    compared(make, run, 2e-2 if dtype is torch.bfloat16 else 1e-3)


@pytest.mark.parametrize("is_known", [True, False])
def test_only_the_known_loop_is_spared_its_look_at_the_loss(is_known, tmp_path, monkeypatch):
    monkeypatch.setattr(
        loss_filter, "_is_the_known_loop", loss_filter._is_the_known_loop.__wrapped__
    )
    if not is_known:
        monkeypatch.setattr(loss_filter, "_FINGERPRINT", "another")
    isnan, answers = torch.isnan, []
    monkeypatch.setattr(torch, "isnan", lambda x: answers.append(isnan(x)) or answers[-1])
    handle = graph_trainer(trainer := trainer_for(tmp_path))
    trainer.train()
    assert handle.stats.replays and {*map(type, answers)} == {bool if is_known else torch.Tensor}
    assert type(trainer._tr_loss) is torch.Tensor


def test_a_wrapper_around_the_step_gets_the_loss_itself(tmp_path):
    def run(trainer):
        own, losses = trainer.training_step, []
        trainer.training_step = lambda *args: losses.append(own(*args)) or losses[-1]
        trainer.train()
        return [(type(each).__name__, bool(each.isnan())) for each in losses]

    compared(lambda: trainer_for(tmp_path, kind=spoiled(not_finite), max_steps=20), run)


def test_lengths_that_vary_and_the_advice_to_pad(tmp_path):
    options = {"data": documents(60, 4, 16), "max_steps": 60, "per_device_train_batch_size": 1}
    handle = compared(lambda: trainer_for(tmp_path, **options), least=0)
    padding = handle._runner.padding
    padding._seconds.extend([1e-5] * 20)
    padding._seconds.extend([1.0] * 200)
    assert "pad_to_multiple_of=16 they would have had 1" in (padding.advice(1.0) or str(handle))


def test_the_handle(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=8)
    before, first = set(vars(trainer)), graph_trainer(trainer)
    with graph_trainer(trainer) as handle:
        with handle.disabled():
            trainer.train()
        assert handle.stats.eager == {"disabled": 8} and not handle.memory_bytes
        trainer.train()
        assert handle.stats.replays and describe(handle, file=io.StringIO())
        assert str(handle).startswith("Trainer, tier: whole step.")
    assert not (first.stats.eager or handle.memory_bytes)
    assert not {"train", "training_step"} & (set(vars(trainer)) - before)
    assert not {"train", "zero_grad", "forward"} & set(vars(trainer.model))


def test_a_release_that_is_not_known_has_its_model_graphed(tmp_path, monkeypatch):
    def lacking(trainer):
        raise trainers.Unknown("its Trainer has no `training_step`")

    monkeypatch.setattr(trainers, "methods_of", lacking)
    with pytest.warns(FallbackWarning, match="^Trainer: .*no `training_step`.*as by graph_model"):
        handle = graph_trainer(trainer := trainer_for(tmp_path, max_steps=20))
    trainer.train()
    assert handle.stats.replays >= 6, handle


@pytest.mark.no_replay
def test_anything_else_is_refused():
    with pytest.raises(TypeError, match=r"got a Linear.*graph_step.*graph_model"):
        graph_trainer(nn.Linear(2, 2))


def test_seq2seq(tmp_path):
    def make():
        size = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **size)
        arguments = arguments_for(tmp_path, transformers.Seq2SeqTrainingArguments, max_steps=15)
        model = transformers.T5ForConditionalGeneration(config)
        return transformers.Seq2SeqTrainer(model, arguments, collate, documents(40))

    compared(make)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["SFT", "DPO"])
@pytest.mark.long
def test_trl(method, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = {"prompt": "the self the", "chosen": " return the self", "rejected": " self self the"}
    rows = rows if method == "DPO" else {"text": "the self return the self self the"}
    torch.manual_seed(0)
    folder = transformer_models.save_with_a_tokenizer(transformer_models.llama()[0], tmp_path / "m")

    def make():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="?")
        return getattr(trl, f"{method}Trainer")(
            str(folder),
            args=arguments_for(tmp_path, getattr(trl, f"{method}Config"), bf16=False, max_steps=24),
            train_dataset=datasets.Dataset.from_list([rows] * 40),
            processing_class=tokenizer,
        )

    compared(make)


def with_a_parameter_on_the_side(trainer):
    model, extra = trainer.model, nn.Parameter(torch.zeros(50, device=DEVICE))
    kind = type(model)

    class Own(kind):
        def named_parameters(self, *args, **kwargs):
            yield from super().named_parameters(*args, **kwargs)
            yield "extra", extra

    model.__class__ = Own
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + extra)


def with_a_layer_that_stays_in_eval_mode(trainer):
    class Later(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 9:
                layer = model.transformer.h[0]
                layer.train = lambda mode=True: nn.Module.train(layer, False)

    trainer.add_callback(Later())


def with_a_layer_that_gets_another_class(trainer):
    class Frozen(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    class Later(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 9:
                model.transformer.drop.__class__, model.transformer.drop.p = Frozen, 0.5

    trainer.add_callback(Later())


def with_a_mode_switch_that_poses_as_torchs(trainer):
    class Scheduled(nn.Dropout):
        @functools.wraps(nn.Module.train)
        def train(self, mode=True):
            self.p = min(self.p + 0.25 * (trainer.state.global_step == 9), 0.5)
            return super().train(mode)

    trainer.model.transformer.drop = Scheduled(0.0)


def with_a_child_that_is_not_registered(trainer):
    class Parent(nn.Identity):
        def children(self):
            return iter([child])

        def forward(self, x):
            return x * (1 + child.training)

    class Later(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            child.eval()

    child, trainer.model.transformer.drop = nn.Identity(), Parent()
    trainer.add_callback(Later())


def with_a_layer_that_gets_another_dict(trainer):
    class Later(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 9:
                bias = nn.Parameter(layer.bias.detach().clone())
                layer.__dict__ = vars(layer) | {"_parameters": layer._parameters | {"bias": bias}}

    layer = trainer.model.transformer.ln_f
    trainer.add_callback(Later())


def with_gradients_that_are_kept(trainer):
    trainer.model.zero_grad = functools.partial(trainer.model.zero_grad, set_to_none=False)


@pytest.mark.parametrize(
    "change",
    [
        with_a_parameter_on_the_side,
        with_a_layer_that_stays_in_eval_mode,
        with_a_layer_that_gets_another_class,
        with_a_mode_switch_that_poses_as_torchs,
        with_a_child_that_is_not_registered,
        with_a_layer_that_gets_another_dict,
        with_gradients_that_are_kept,
    ],
)
def test_a_walk_of_the_programs_own_is_made(change, tmp_path):
    def run(trainer):
        change(trainer)
        trainer.train()
        return [each.grad is None for each in trainer.model.parameters()]

    compared(lambda: trainer_for(tmp_path), run, least=3)


def test_a_copy_of_the_trainer_and_a_later_patch_of_its_class(tmp_path):
    class Own(transformers.Trainer):
        pass

    handle, seen = graph_trainer(trainer := trainer_for(tmp_path, kind=Own)), []
    Own.training_step = lambda *args: seen.append(1) or transformers.Trainer.training_step(*args)
    trainer.train()
    assert len(seen) == 14 and handle.stats.replays
    assert copy.copy(trainer).train.__self__ is not trainer


@pytest.mark.parametrize("kept", ["trainer", "handle", "model"])
def test_an_earlier_optimizer_is_freed(kept, tmp_path):
    handle = graph_trainer(trainer := trainer_for(tmp_path, max_steps=9))
    trainer.train()
    reference, model = weakref.ref(trainer.optimizer.optimizer), trainer.model
    assert handle.stats.replays
    if kept == "trainer":
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()
    else:
        handle = handle.reset() or handle if kept == "handle" else None
        del trainer
    gc.collect(), gc.collect()
    assert reference() is None and model.training


def test_masks_that_are_sometimes_full_leave_the_step_whole(tmp_path):
    def make():
        sizes = itertools.cycle(itertools.product((7, 8, 9), (0, 0, 1)))

        def by_turns(batch):
            length, is_full = next(sizes)
            batch = collate([{"input_ids": each["input_ids"][:length]} for each in batch])
            batch["attention_mask"][0, -1] = is_full
            return batch

        trainer = trainer_for(tmp_path, "llama", data=documents(64, 9, 9), max_steps=64)
        trainer.data_collator = by_turns
        return trainer

    assert "needs a graph of its own" not in str(compared(make, least=16))


def test_a_run_that_the_gpu_bounds_captures_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(eager_cost, "LARGE_RESULTS", 0)
    monkeypatch.setattr(cuda, "Stopwatch", launches.BusyGpu)
    handle = compared(lambda: trainer_for(tmp_path), least=0)
    assert handle.stats.eager == {"warmup": 3, "no_gain": 11} and not handle.memory_bytes
    assert handle.tier == "eager" and "keeps the GPU busy" in str(handle)


def test_a_run_replays_once_the_gpu_no_longer_bounds_it(tmp_path, monkeypatch):
    idle = cuda.Stopwatch
    monkeypatch.setattr(eager_cost, "LARGE_RESULTS", 0)
    monkeypatch.setattr(eager_cost, "REFUSAL_LIFE", 8)

    class Neighbour(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            clock = launches.BusyGpu if state.global_step < 5 else idle
            monkeypatch.setattr(cuda, "Stopwatch", clock)

    handle = compared(lambda: trainer_for(tmp_path, calls=[Neighbour()], max_steps=22))
    assert handle.stats.eager["no_gain"] == 5 and handle.tier == WHOLE


def test_a_run_goes_on_while_its_graphs_try_branches(tmp_path, monkeypatch):
    captures = launches.trying_branches(monkeypatch)
    compared(lambda: trainer_for(tmp_path, max_steps=30), least=16)
    assert True in captures and not captures[-1]


def test_the_update_gets_no_graph_while_no_step_replays(tmp_path):
    def make():
        lengths = itertools.count(4)
        trainer = trainer_for(tmp_path, "bert", data=documents(40, 16, 16), max_steps=10)
        trainer.data_collator = lambda batch: collate(
            [{"input_ids": each["input_ids"][:n]} for n in [next(lengths)] for each in batch]
        )
        return trainer

    handle = compared(make, least=0)
    assert not handle.stats.replays and not handle.memory_bytes


def test_sentence_transformers(tmp_path):
    library, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    transformer_models.save_with_a_tokenizer(transformer_models.bert()[0].bert, tmp_path)
    pairs = {"anchor": ["def self", "return self def"], "positive": ["self", "def def return"]}
    rows = datasets.Dataset.from_dict({name: texts * 24 for name, texts in pairs.items()})

    def make():
        model = library.SentenceTransformer(str(tmp_path), device=DEVICE)
        options = arguments_for(
            tmp_path, library.SentenceTransformerTrainingArguments, max_steps=20
        )
        loss = library.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        return library.SentenceTransformerTrainer(model, options, rows, loss=loss)

    compared(make)


def on_this_rank(folder, options, tier):
    rank = str(torch.distributed.get_rank())
    size = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1" if DEVICE == "cuda" else "2"}
    os.environ.update(size, RANK=rank, LOCAL_RANK="0", MASTER_ADDR="localhost", MASTER_PORT="1")
    options = {"max_steps": 40, "data": documents(400), **options}
    handle = compared(lambda: trainer_for(folder, **options), least=1)
    assert handle.stats.share_replayed >= 0.8 and handle.tier == tier, handle


@pytest.mark.long
def test_a_run_on_two_ranks_is_eagers(tmp_path):
    accumulation = {"gradient_accumulation_steps": 2, "ddp_find_unused_parameters": False}
    cases = ({}, WHOLE), ({"build": "llama", **accumulation}, WHOLE)
    on_ranks(*(functools.partial(on_this_rank, tmp_path, *case) for case in cases))
