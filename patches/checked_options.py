"""Refuse a bad value of any option before any work, by the rules of all our entry points.

Upstream: not sent
Test: tests/frontends/test_options.py::test_a_string_is_no_flag
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    first = module.scope("make_graphed_callables").find("if fp8_enabled is not None: ...")
    first.insert_before("_options.check(locals())")
