"""Each example checks its own result, and with no GPU ends by saying so."""

import pytest

from tests.support import DEVICE, ROOT, python
from tests.transformer_models import llama

pytestmark = pytest.mark.slow

ENDINGS_ON_A_GPU = {
    "cuda_core_stack": "Equal to eager.",
    "cuda_core_while": "Equal to eager.",
    "custom_framework_minimal": "Equal to eager after 5 replays.",
    "custom_framework_pipeline": "Equal to eager after 16 replays.",
    "finetune_lora": "Done after 6 replays.",
    "optional_te_fp8": "after 20 replays.",
    "train_gpt": "of eager after 2400 replays.",
}


def save_a_small_model(folder):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("peft")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"?": 0, "def": 1, "self": 2, "return": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    llama()[0].save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_example(name, tmp_path):
    arguments = [save_a_small_model(tmp_path), "--steps", 3] if name == "finetune_lora" else []
    output = python(ROOT / "examples" / f"{name}.py", *arguments).stdout
    print(output)
    expected = ENDINGS_ON_A_GPU[name] if DEVICE == "cuda" else "There is no CUDA device"
    assert expected in output.splitlines()[-1]
