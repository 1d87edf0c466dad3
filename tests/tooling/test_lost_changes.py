"""A change of upstream's either reaches the runtime or stops the rebase."""

import json
import re

import pytest

from te_sync.build import mutants, reliance, te_source
from te_sync.build.mutants import Fate
from te_sync.inputs.lock import Pin
from te_sync.inputs.upstream import OVERRIDE_VARIABLE, Upstream
from te_sync.project import FINGERPRINTS, Project
from tests.tooling.checkouts import GRAPH, move, replacing

pytestmark = pytest.mark.long

QUANTIZATION = "transformer_engine/pytorch/quantization.py"
BASE = "transformer_engine/pytorch/module/base.py"
UTILS = "transformer_engine/pytorch/utils.py"
START = "    set_capture_start()\n"

CHANGES = {
    "discarded code": ("g.copy_(grad)", "g.copy_(grad, non_blocking=True)", r"\+ .*non_blocking"),
    "watched code": ("tuple(static_grad_inputs)", "tuple(static_grad_inputs[::1])", r"\+.*::1\]"),
    "an import": (
        "from .ops import Sequential",
        "from .ops.v2 import Sequential",
        r"\+from .ops.v2",
    ),
    "an anchor's block": (
        "    need_bwd_dw_graph = {}",
        "    if pool:\n        need_bwd_dw_graph = {}",
        r"\+under if pool",
    ),
    "logic that we repeat": (
        "if num_model_chunks * num_microbatches * 2 !=",
        "if is_training and num_model_chunks * num_microbatches * 2 !=",
        r"(?s)taken over by: [^\n]*_core/schedule.py.*\+ *if is_training and",
    ),
    "an option that is corrected after we have taken it": (
        START,
        f"{START}    cache_quantized_params &= any(enabled)\n",
        r"\+ *cache_quantized_params &=",
    ),
    "an option that is changed as it is passed on": (
        "retain_graph_in_backward=retain_graph_in_backward,",
        "retain_graph_in_backward=True,",
        r"(?s)after `_options.Options`.*\+_make_graphed_callables\(retain_graph_in_backward=True",
    ),
    "an option that the inner function corrects": (
        "    need_bwd_dw_graph = {}",
        "    retain_graph_in_backward = True\n    need_bwd_dw_graph = {}",
        r"\+ *retain_graph_in_backward = True",
    ),
    "an argument that is changed in place after we have checked it": (
        START,
        f"{START}    _order.append(-1)\n",
        r"(?s)`_arguments.normalise`.*\+ *_order.append",
    ),
    "a result that is changed after we have recorded it": (
        "            graph_callables[graph_id] = func",
        "            outputs = outputs.clone()\n            graph_callables[graph_id] = func",
        r"(?s)after `capture.forward`.*\+ *outputs = outputs.clone",
    ),
    "a local variable that is corrected after we have taken it": (
        "    mempool = ",
        "    is_training &= torch.is_grad_enabled()\n    mempool = ",
        r"(?s)`is_training` after `capture.begin`.*\+ *is_training &=",
    ),
    "a value that a closure changes": (
        "    mempool = ",
        "    def detach():\n        sample_kwargs[0].clear()\n    detach()\n    mempool = ",
        r"\+ *sample_kwargs\[0\].clear",
    ),
    "code that we run once instead of on every call": (
        "fp8_recipe = FP8GlobalStateManager.get_fp8_recipe()",
        "fp8_recipe = FP8GlobalStateManager.get_fp8_recipe(); gc.collect(2)",
        r"\+ *gc.collect\(2\)",
    ),
    "a new class in a hook that we give only to known ones": (
        "elif isinstance(module, BasicOperation):",
        "elif isinstance(module, (BasicOperation, torch.nn.GELU)):",
        r"(?s)_compat/te.py.*\+.*GELU",
    ),
    "a callable that is wrapped before we take it": (
        " args = sample_args[per_callable_fwd_idx]",
        f" func = torch.no_grad()(func)\n{' ' * 20}args = sample_args[per_callable_fwd_idx]",
        r"\+ *func = torch.no_grad",
    ),
    "an argument for a function of torch's that we replace": (
        "    gc_is_enabled = gc.isenabled()",
        "    kwargs.setdefault('stream', None)\n    gc_is_enabled = gc.isenabled()",
        r"\+ *kwargs.setdefault",
    ),
    "what only discarded code reads": (
        "import tree_unflatten as",
        "import tree_map as",
        r"(?s)unread `_tree_unflatten`.*\+.*tree_map",
    ),
    "a statement before a removed one": (
        "    set_capture_end()\n",
        "    gc.collect()\n    set_capture_end()\n",
        r"\+after gc",
    ),
    "a statement after a moved one": (
        "                post_warmup_hook()\n",
        "                post_warmup_hook()\n            gc.collect()\n",
        r"(?s)order around .*\+ *gc.collect",
    ),
}


@pytest.mark.parametrize(("old", "new", "shown"), CHANGES.values(), ids=CHANGES)
def test_a_change_under_a_patch_stops_the_rebase(checkout, te, old, new, shown):
    assert re.search(shown, move(checkout, te, replacing(old, new), status=1))


def test_a_change_that_reaches_the_runtime_needs_no_decision(checkout, te):
    move(checkout, te, replacing(START, f"{START}    gc.collect(1)\n"))
    assert "gc.collect(1)" in (checkout / GRAPH).read_text()


def test_an_acceptance_is_recorded_and_not_asked_for_again(checkout, te):
    def rows():
        tables = json.loads((checkout / FINGERPRINTS).read_text())["accepted"]
        return {(name, key): row for name, table in tables.items() for key, row in table.items()}

    before, (old, new, shown) = rows(), CHANGES["discarded code"]
    assert re.search(
        shown, move(checkout, te, replacing(old, new), "--accept", "--note", "Ported.")
    )
    (added,) = (row for key, row in rows().items() if before.get(key) != row)
    assert added == {
        "upstream": str(Project(checkout.root).lock().pin),
        "place": "def make_graphed_autograd_function(): ...",
        "note": "Ported.",
    }
    checkout.sync("--te", "2.16")
    assert "Accepted" not in move(checkout, te, replacing(old, new))


def test_a_change_to_a_helper_that_we_replace_stops_the_rebase(checkout, te):
    others = {UTILS: replacing("if old_ptr != new_ptr:", "if old_ptr and old_ptr != new_ptr:")}
    output = move(checkout, te, str, others=others, status=1)
    assert re.search(r"(?s)`make_weak_ref`.*_core/memory.py.*\+ *if old_ptr and", output)
    move(checkout, te, str, others={UTILS: lambda text: f"{text}\nUNRELATED = 1\n"})


def appending(code):
    return lambda text: f"{text}\n{code}\n"


HELPERS = {
    "a table that is filled later": (
        {UTILS: appending("if torch:\n    _torch_dtype_to_np_typestr_dict.update(late=1)")},
        r"(?s)`make_weak_ref`.*\+if torch:.*late=1",
    ),
    "a class that is changed later": (
        {UTILS: appending("_WeakRefTensor.numel = len")},
        r"(?s)`make_weak_ref`.*\+_WeakRefTensor.numel = len",
    ),
    "a method that only discarded code calls": (
        {BASE: replacing("reduce_hook()", "reduce_hook(self)")},
        r"(?s)BaseModule._trigger_wgrad.*\+.*reduce_hook\(self\)",
    ),
    "a name that TE's modules take from their own graph.py": (
        {BASE: appending("from ..graph import (\n    graph_pool_handle,  # New.\n)")},
        r"`graph_pool_handle`, which the rest of TE imports",
    ),
}


@pytest.mark.parametrize(("others", "shown"), HELPERS.values(), ids=HELPERS)
def test_a_change_elsewhere_in_te_stops_the_rebase(checkout, te, others, shown):
    assert re.search(shown, move(checkout, te, str, others=others, status=1))


def test_a_checkout_that_stands_in_for_the_pin_vouches_only_for_graph_py(checkout, te, monkeypatch):
    monkeypatch.setenv(OVERRIDE_VARIABLE, str(te))
    others, shown = HELPERS["a class that is changed later"]
    assert re.search(shown, move(checkout, te, str, others=others, status=1))
    move(checkout, te, str)


def test_a_helper_is_followed_into_other_files_and_methods(tmp_path):
    files = {
        "a.py": "from .b import f\nclass A:\n def x(self): self.y()\n def y(self): f()\n z = 0",
        "b.py": "from .c import f",
        "c.py": "N = 1\nM = N\ndef f(): return N\ndef g():\n global N\n N = 2",
    }
    (tmp_path / "transformer_engine").mkdir()
    for name, text in files.items():
        (tmp_path / "transformer_engine" / name).write_text(text)
    upstream = Upstream(Pin("1", ""), "", "", tmp_path)
    traces = te_source.traces(upstream, te_source.Home("transformer_engine/a.py", "A"), "x")
    starts = [text.splitlines()[0] for _, text in traces]
    assert starts == ["def x(self):", "def y(self):", "def f():", "N = 1", "def g():"]


def test_a_new_attribute_of_a_te_name_must_work_without_te_and_on_each_release(checkout, te):
    change = replacing(START, f"{START}    FP8GlobalStateManager.begin_anew()\n")
    header = "class FP8GlobalStateManager:\n"
    others = {QUANTIZATION: replacing(header, f"{header}    begin_anew = print\n")}
    output = move(checkout, te, change, "--accept", others=others, status=1)
    assert "which stands in when TE is absent, has no `begin_anew`" in output

    listed = "    get_fp8_group: Any\n"
    checkout.edit("src/te_graph_runtime/_compat/te.py", listed, f"{listed}    begin_anew = bool\n")
    output = move(checkout, te, change, "--accept", others=others, status=1)
    assert re.search(r"begin_anew`, which TE 2.14.1, .* 2.21.0 lacks", output)


def test_a_new_attribute_of_one_of_tes_objects_stops_the_rebase(checkout, te):
    change = replacing(START, f"{START}    modules[0].begin_anew()\n")
    output = move(checkout, te, change, others={BASE: lambda t: f"{t}\nbegin_anew = 1\n"}, status=1)
    assert "TE's new name `begin_anew`" in output and "has no such name" in output


def test_no_change_in_a_sample_is_lost(checkout):
    counts = re.findall(r"(?m)^ +(\d+) ", checkout.sync("--mutate", 8))
    arrive, flagged, conflicts, lost, reordered = map(int, counts)
    assert arrive and flagged and arrive + flagged + conflicts == 8 and not lost + reordered


def test_a_lost_change_is_noticed(checkout, monkeypatch):
    monkeypatch.setattr(reliance, "_unread_code", lambda generation: ())
    project = Project(checkout.root)
    pinned = reliance.survey(project, project.pinned_upstream())
    every = mutants.mutants_of(pinned.generation.upstream.source)
    (mutant,) = (m for m in every if re.match(r"a change .*`__all__ =", m.description))
    assert mutants.fate(project, pinned, mutant) is Fate.LOST
