"""The interface between the patches and the runtime: every name that generated code may use.

A patch reaches a seam with ``module.add_import("_hooks")``, and TE's names through
``module.redirect_imports``. Stored patches spell these names and anchor on them, so they stay as
they are when the modules behind them move.
"""

from types import SimpleNamespace as Seam

from .. import _arguments as arguments
from .. import _capture as capture
from .. import _fsdp as fsdp
from .. import _hooks as hooks
from .. import _isolation as isolation
from .. import _options as options
from .. import _ownership as ownership
from .. import _preflight as preflight
from .. import _samples as samples
from .. import _schedule as schedule
from .. import _te as te
from .. import _warmup as warmup
from .. import _wgrad as wgrad
from .._te import (  # noqa: F401
    BasicOperation,
    DelayedScaling,
    DotProductAttention,
    FP8GlobalStateManager,
    LinearAttentionBase,
    OperationFuser,
    Recipe,
    Sequential,
    TransformerEngineBaseModule,
    autocast,
    dist_group_type,
    get_all_rng_states,
    get_default_fp8_recipe,
    graph_safe_rng_available,
    make_weak_ref,
)
from .._trees import flatten  # noqa: F401

_arguments = Seam(normalise=arguments.normalise)
_capture = Seam(Capture=capture.Capture, PlannedGraph=capture.PlannedGraph)
_fsdp = Seam(prepared=fsdp.prepared)
_hooks = Seam(
    aligned=hooks.aligned, any_given=hooks.any_given, canonical=hooks.canonical, run=hooks.run
)
_isolation = Seam(Isolation=isolation.Isolation)
_options = Seam(Options=options.Options, needs_backward=options.needs_backward)
_ownership = Seam(handed_over=ownership.handed_over, parameter_slots=ownership.parameter_slots)
_preflight = Seam(eager_callables=preflight.eager_callables)
_samples = Seam(key=samples.key, private=samples.private)
_schedule = Seam(steps=schedule.steps)
_te = Seam(
    require_for=te.require_for,
    set_capture_end=te.set_capture_end,
    set_capture_start=te.set_capture_start,
    set_weight_flag=te.set_weight_flag,
)
_warmup = Seam(run=warmup.run, run_once=warmup.run_once)
_wgrad = Seam(
    DelayedGradients=wgrad.DelayedGradients,
    is_delayed=wgrad.is_delayed,
    is_of_interest=wgrad.is_of_interest,
    publish=wgrad.publish,
)
