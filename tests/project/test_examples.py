"""Each example checks its own result, and with no GPU ends by saying so."""

import pytest

from tests.support import DEVICE, ROOT, python
from tests.transformer_models import llama, save_with_a_tokenizer

pytestmark = pytest.mark.long

ENDINGS_ON_A_GPU = {
    "cuda_core_stack": "Equal to eager.",
    "cuda_core_while": "Equal to eager.",
    "custom_framework_minimal": "Equal to eager after 5 replays.",
    "custom_framework_pipeline": "Equal to eager after 16 replays.",
    "finetune_lora": "Done after 6 replays.",
    "finetune_trainer": "The loss on held-out text fell",
    "optional_te_fp8": "after 20 replays.",
    "quick_start": "Equal to eager, at",
    "train_gpt": "of eager after 2400 replays.",
    "train_lightning": "on the right spiral.",
    "train_ppo": "The agent has learned to balance",
    "train_ranks": "The loss fell",
}


def save_a_small_model(folder):
    pytest.importorskip("peft")
    return save_with_a_tokenizer(llama()[0], folder)


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("examples/*.py")))
def test_example(name, tmp_path):
    steps = {"finetune_lora": 3, "finetune_trainer": 24}.get(name)
    arguments = [save_a_small_model(tmp_path), "--steps", steps] if steps else []
    launcher = []
    if name == "train_ranks":
        launcher, arguments = ["-m", "torch.distributed.run", "--standalone"], ["--sharded"]
    output = python(*launcher, ROOT / "examples" / f"{name}.py", *arguments).stdout
    print(output)
    expected = ENDINGS_ON_A_GPU[name] if DEVICE == "cuda" else "There is no CUDA device"
    assert expected in output.splitlines()[-1]
