"""Put a graphed callable in the place of a module's forward, and take it out again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from . import _torch
from ._arguments import Function

if TYPE_CHECKING:
    from ._callable import GraphedCallable

#: Holds, for each instance attribute of ours, what it replaced.
_RECEIPT = "_graphed_attributes"
_NOTHING: Any = object()


def install(graphed: GraphedCallable, extra: Mapping[str, Any] = {}) -> Any:
    """Return what the user gets: the module itself, or for a plain function the callable.

    `graphed.reset()` takes out the forward and `extra`. ``reset`` and ``stats`` stay.
    """
    module = graphed.module
    if isinstance(module, Function):
        return graphed
    if "forward" in vars(module).get(_RECEIPT, ()) and graphed.replays:
        # Graphs of the other mode stay.
        earlier, mode = getattr(module.forward, "replays", []), module.training
        graphed.replays += [replay for replay in earlier if replay.training != mode]
        earlier[:] = [replay for replay in earlier if replay.training == mode]
    remove(module)
    ours = {"forward": graphed, "backward_dw": graphed.backward_dw, **extra}
    # A module's own `reset` or `stats` stays; ours are then only on `module.forward`.
    ours |= {
        name: getattr(graphed, name) for name in ("reset", "stats") if not hasattr(module, name)
    }
    # Copying and pickling look this up on the instance, and so make a plain eager module.
    ours["__getstate__"] = functools.partial(_eager_state, module)
    attributes = vars(module)
    attributes[_RECEIPT] = {name: attributes.get(name, _NOTHING) for name in ours}
    attributes.update(ours)
    graphed.uninstall = functools.partial(
        _revert, attributes, attributes[_RECEIPT], ["forward", *extra]
    )
    return module


def detach(module: nn.Module) -> GraphedCallable:
    """Take our attributes off a graphed module, and return its callable, which keeps its graphs."""
    graphed: GraphedCallable = vars(module)["forward"]
    graphed.uninstall = None
    _revert_all(vars(module))
    return graphed


def remove(module: nn.Module) -> None:
    """Free a module's graphs, if it has any, and leave no attribute of ours."""
    if "forward" in vars(module).get(_RECEIPT, ()):
        getattr(module.forward, "reset", list)()  # Someone may have wrapped it since.
    _revert_all(vars(module))


@contextlib.contextmanager
def temporarily(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    attributes = vars(module)
    receipt = {name: attributes.get(name, _NOTHING) for name in values}
    attributes.update(values)
    try:
        yield
    finally:
        _revert(attributes, receipt, values)


@contextlib.contextmanager
def hooks_lifted(module: nn.Module) -> Iterator[None]:
    """Set a module's own hooks aside. They run outside its forward, so around every replay."""
    with contextlib.ExitStack() as stack:
        for table in _torch.hook_tables(module):
            stack.callback(table.update, dict(table))
            table.clear()
        yield


def _revert(attributes: dict[str, Any], receipt: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if (value := receipt.pop(name)) is _NOTHING:
            attributes.pop(name, None)
        else:
            attributes[name] = value


def _revert_all(attributes: dict[str, Any]) -> None:
    receipt = attributes.pop(_RECEIPT, {})
    _revert(attributes, dict(receipt), receipt)


def _eager_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = dict(state)
        _revert_all(state)
    return state
