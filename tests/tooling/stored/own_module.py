"""Tell a module of the user's own how many layers are captured, and whether they have hooks.

Upstream: not for upstream
Test: tests/test_audit.py::test_captures_are_counted
"""

from te_sync.editing import Function, Module
from te_sync.selection import Selection


def apply(module: Module) -> None:
    module.add_import("_audit", "_hooks")
    inner: Function = module.scope("_make_graphed_callables")
    anchor: Selection = inner.find("fwd_graphs = ...")
    anchor.insert_before("_audit.note(len(callables), hooked=_hooks.any_given(capture_time_hooks))")
