"""Real trainers and model libraries, unchanged but for one line."""

import copy

import pytest
import torch
from torch import nn

from te_graph_runtime import graph_layers, graph_model
from tests import transformer_models
from tests.support import DEVICE, WIDTH, randn
from tests.training import Net, graphed_units, train
from tests.transformer_models import SIZE, bert, gpt2, llama, lora

pytestmark = pytest.mark.long


def near(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=10 * tolerance, atol=tolerance)


def mixtral(experts="eager"):
    transformers = pytest.importorskip("transformers")
    config = transformers.MixtralConfig(
        **SIZE, num_key_value_heads=1, vocab_size=50, num_local_experts=4, output_router_logits=True
    )
    config._experts_implementation = experts
    return transformers.MixtralForCausalLM(config), None


def mixtral_in_one_graph():
    return mixtral("batched_mm")


def t5():
    transformers = pytest.importorskip("transformers")
    size = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(**size, vocab_size=50, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config), None


def collate(documents):
    """Pad to the longest."""
    tokens = nn.utils.rnn.pad_sequence([d["input_ids"] for d in documents], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def documents(count):
    source = torch.Generator().manual_seed(0)
    lengths = torch.randint(5, 9, (count,), generator=source).tolist()
    return [{"input_ids": torch.randint(1, 50, (n,), generator=source)} for n in lengths]


def batch(step):
    tensors = collate(documents(4 * step + 4)[-4:])
    return {name: tensor.to(DEVICE) for name, tensor in tensors.items()}


def run_trainer(model, folder, resume=None, **options):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=24,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=8,
        save_steps=8,
        use_cpu=DEVICE == "cpu",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    data = {"train_dataset": documents(128), "eval_dataset": documents(24)}
    trainer = transformers.Trainer(model, arguments, collate, **data)
    trainer.train(resume)
    history = trainer.state.log_history
    return [log[key] for log in history for key in ("loss", "eval_loss") if key in log]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (bert, {}),
        (gpt2, {"bf16": True}),
        (lora, {"gradient_checkpointing": True}),
        (t5, {}),
        (mixtral_in_one_graph, {}),
    ],
)
def test_trainer_replays_the_whole_model(build, options, tmp_path):
    model = build()[0]
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    losses = [run_trainer(each, tmp_path, **options) for each in (model, twin)]
    tolerance = 3e-3 if options.get("bf16") else 1e-4
    near(*losses, tolerance)
    near(model.state_dict(), twin.state_dict(), tolerance)
    assert graphed_units(handle)[0] == "" and handle.stats.share_replayed > 0.4, handle


def test_trainer_resumes(tmp_path):
    model = gpt2()[0]
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    expected = run_trainer(twin, tmp_path)
    near(run_trainer(model, tmp_path, str(tmp_path / "checkpoint-8")), expected)
    assert handle.stats.replays > 8


def test_experts_that_wait_stay_eager_and_the_balancing_loss_is_right(tmp_path):
    model = mixtral()[0]
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="silent")
    near(*(run_trainer(each, tmp_path) for each in (model, twin)))
    near(model.state_dict(), twin.state_dict())
    assert graphed_units(handle)[0] == "" and "as its shape depends on the data" in str(handle)


def test_a_copy_of_a_model_that_accelerate_has_wrapped_uses_its_own_weights():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    model = Net()
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    model, twin = accelerator.prepare(model, twin)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    near(train(model), train(twin))
    replays = handle.stats.replays
    near(train(copy.deepcopy(model)), train(copy.deepcopy(twin)))
    handle.reset()
    near(train(model), train(twin))
    assert handle.stats.replays == replays > 6


@pytest.mark.parametrize("whole", [True, False])
def test_the_cache_and_hidden_states_come_back_and_generation_is_as_before(whole):
    model = llama()[0].to(DEVICE)
    twin = copy.deepcopy(model)
    handle = graph_model(model) if whole else graph_layers(model.model.layers)
    kept = {model: [], twin: []}

    def loss_of(each, step):
        output = each(**batch(step), output_hidden_states=True)
        cache = [(layer.keys, layer.values) for layer in output.past_key_values.layers]
        kept[each].append((cache, output.hidden_states))
        return output.loss + output.hidden_states[1].mean()

    near(train(model, loss_of, 40), train(twin, loss_of, 40))
    near(*kept.values())
    assert handle.stats.share_replayed > 0.4 and len(graphed_units(handle)) == 2 - whole
    for step in range(4):
        prompt = batch(step)["input_ids"][:1, :4]
        texts = [m.eval().generate(prompt, max_new_tokens=6, do_sample=False) for m in kept]
        assert torch.equal(*texts)


def test_hidden_states_that_are_collected_from_inside_a_unit():
    model = bert()[0].to(DEVICE)
    twin, handle = copy.deepcopy(model), graph_model(model.bert.encoder)

    def loss_of(each, step):
        output = each(**batch(0), output_hidden_states=step >= 4)
        return output.loss + sum(states.square().mean() for states in output.hidden_states or ())

    near(train(model, loss_of, 16), train(twin, loss_of, 16))
    assert handle.stats.replays >= 6


def test_dpo_with_the_adapter_off_as_the_reference():
    def loss_of(model, step):
        pair = batch(0), batch(1)
        chosen, rejected = (model(**each).loss for each in pair)
        with torch.no_grad(), model.disable_adapter():
            references = [model(**each).loss for each in pair]
        return -nn.functional.logsigmoid(rejected - chosen + references[0] - references[1])

    model = lora()[0].to(DEVICE)
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    near(train(model, loss_of, 18), train(twin, loss_of, 18))
    assert graphed_units(handle) == [""] and handle.stats.share_replayed > 0.65


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x, _):
            self.log("loss", loss := self.net(x).square().mean())
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    model, data = Task().cpu(), torch.utils.data.DataLoader(torch.randn(48, WIDTH), 4)
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    for each in (model, twin):
        torch.manual_seed(0)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **quiet).fit(each, data, data)
    near(model.state_dict(), twin.state_dict())
    assert graphed_units(handle)[0] == "" and handle.stats.share_replayed > 0.6, handle


def test_timm():
    timm = pytest.importorskip("timm")
    size = {"img_size": 32, "embed_dim": 24, "depth": 2, "num_classes": 4}
    model = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.3, **size).to(DEVICE)
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="error")
    near(*(train(m, lambda m, _: m(randn(4, 3, 32, 32)).square().mean()) for m in (model, twin)))
    assert graphed_units(handle) == [""]


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    transformer_models.save_with_a_tokenizer(bert()[0].bert, tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device=DEVICE).train()
    twin, handle = copy.deepcopy(model), graph_model(model, on_fallback="silent")

    def loss_of(each, step):
        texts = ["def self", "return self def"], ["self return", "def def return"]
        features = (library.util.batch_to_device(each.preprocess(t), DEVICE) for t in texts)
        first, second = (each(feature)["sentence_embedding"] for feature in features)
        return nn.functional.cross_entropy(first @ second.T, torch.arange(2, device=DEVICE))

    near(train(model, loss_of, 20), train(twin, loss_of, 20))
    assert graphed_units(handle)[0] == "" and handle.stats.share_replayed > 0.5, handle


@pytest.mark.te
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("recipe", ["DelayedScaling", "Float8CurrentScaling"])
def test_tes_fp8_layers(recipe, is_split):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    results = []
    for is_graphed in (False, True):
        te.quantization.FP8GlobalStateManager.reset()
        torch.manual_seed(0)
        model = nn.Sequential(*(te.LayerNormMLP(32, 64) for _ in range(3)))
        chosen = getattr(recipes, recipe)()
        if is_split:
            model[1].register_forward_hook(lambda *_: None)
        handle = graph_model(model, on_fallback="error") if is_graphed else None

        def loss_of(model, step, chosen=chosen):
            with te.autocast(recipe=chosen):
                return model(randn(32 + 16 * (step % 2), 32) * (1 + step)).square().mean()

        results.append(train(model, loss_of, 16)[0])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert handle.stats.share_replayed > 0.5
