"""Train with FP8 attention under current scaling, for which TE keeps delayed scales of its own.

TE reads the variable that selects this when it is imported, so the test needs a process.
"""

import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import Float8CurrentScaling
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from te_graph_runtime import make_graphed_callables


def data():
    return torch.randn(128, 2, 256, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def scales_after_training(is_graphed):
    FP8GlobalStateManager.reset()
    torch.manual_seed(0)
    recipe, options = (
        Float8CurrentScaling(fp8_dpa=True),
        {"hidden_dropout": 0, "attention_dropout": 0},
    )
    layer = te.TransformerLayer(256, 512, 2, params_dtype=torch.bfloat16, **options)
    if is_graphed:
        make_graphed_callables(layer, (data(),), enabled=True, recipe=recipe, on_fallback="error")
    torch.manual_seed(1)
    for step in range(4):
        with te.autocast(recipe=recipe):
            y = layer(data())
        y.backward(data().detach() * 0.5**step)
    assert not is_graphed or layer.stats.replays == 4
    meta = layer.self_attention.core_attention.fp8_meta
    return [meta[key].scale.clone() for key in ("scaling_fwd", "scaling_bwd")]


if __name__ == "__main__":
    expected = scales_after_training(False)
    assert all((scale != 1).any() for scale in expected)
    torch.testing.assert_close(scales_after_training(True), expected, rtol=0.1, atol=0)
