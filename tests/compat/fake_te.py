"""A package that passes for Transformer Engine on any machine, and draws when it is imported."""

SOURCE = """
import contextlib, random, sys, types
import numpy, torch

random.random(), numpy.random.random(), torch.rand(1)
if torch.cuda.is_initialized():
    torch.rand(1, device="cuda")
DURING_IMPORT = getattr(sys.modules["__main__"], "during_import", lambda: None)()

flag, autocasts, seen = [], [], []
dist_group_type = object
is_graph_capturing = lambda: bool(flag)
set_capture_start, set_capture_end = lambda: flag.append(True), flag.clear
get_all_rng_states, graph_safe_rng_available = dict, lambda: True
is_fp8_activation_recompute_enabled = in_fp8_activation_recompute_phase = bool
make_graphed_callables = None

class Recipe:
    def __repr__(self):
        return "a recipe"

class DelayedScaling(Recipe): pass
class BasicOperation: pass
class Sequential: pass
class OperationFuser: pass
class DotProductAttention: pass

get_default_fp8_recipe = Recipe

class FP8GlobalStateManager:
    quantization_state = types.SimpleNamespace(
        skip_fp8_weight_update_tensor=None, is_first_fp8_module=False,
        global_amax_buffer={}, global_amax_history_buffer={}, global_scale_buffer={},
    )
    is_fp8_enabled = lambda: bool(autocasts and autocasts[-1][0])
    is_fp8_calibration = is_first_fp8_module = bool
    get_fp8_recipe, get_fp8_group = Recipe, lambda: None
    add_fp8_tensors_to_global_buffer = lambda meta: None

@contextlib.contextmanager
def autocast(enabled=True, _graph=False, **_):
    autocasts.append((enabled, _graph))
    try:
        yield
    finally:
        autocasts.pop()

class TransformerEngineBaseModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fp8_meta = {}

    def forward(self, x):
        seen.append((is_graph_capturing(), *autocasts[-1:]))
        return x * (2 if FP8GlobalStateManager.is_fp8_enabled() else 3)

for name in '''common common.recipe pytorch.constants pytorch.quantization pytorch.distributed
    pytorch.module.base pytorch.ops pytorch.ops.op pytorch.ops.fuser pytorch.graph
    pytorch.attention.dot_product_attention'''.split():
    sys.modules["transformer_engine." + name] = sys.modules[__name__]
"""


def write(folder, source=SOURCE):
    """Return the `path` under which a new process finds it."""
    (package := folder / "transformer_engine").mkdir()
    (package / "__init__.py").write_text("__version__ = '2.16.0'")
    (package / "pytorch.py").write_text(source)
    return [folder]
