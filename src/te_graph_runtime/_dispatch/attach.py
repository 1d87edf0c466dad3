"""Put a graphed callable in the place of a module's forward, and take it out again."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from .._compat import scripting, torch_private
from .._core.arguments import Function
from .._core.patching import ATTACHMENT, MISSING
from .graphed_callable import GraphedCallable, inherit_graphs


class _Attachment(NamedTuple):
    """A module's graphed callable, and what each of our instance attributes replaced."""

    graphed: GraphedCallable
    replaced: dict[str, Any]


def install(graphed: GraphedCallable, extra: Mapping[str, Any] = {}) -> Any:
    """Return what the user gets: the module itself, or for a plain function the callable.

    `graphed.reset()` takes out the forward and `extra`. ``reset`` and ``stats`` stay.
    """
    module, attributes = graphed.module, vars(graphed.module)
    if isinstance(module, Function):
        return graphed
    if (earlier := attributes.get(ATTACHMENT)) and graphed.replays:
        inherit_graphs(graphed, earlier.graphed, training=not module.training)
    remove(module)
    # A module's own `reset` or `stats` stays; ours are then only on `module.forward`.
    lasting = {n: getattr(graphed, n) for n in ("reset", "stats") if not hasattr(module, n)}
    replaced = install_forward(graphed, {"backward_dw": graphed.backward_dw, **lasting, **extra})
    graphed.uninstall = functools.partial(_revert_ours, attributes, replaced, ["forward", *extra])
    return module


def install_forward(graphed: GraphedCallable, extra: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Give a module the callable as its forward, and `extra`. Return what they have replaced."""
    module, attributes = graphed.module, vars(graphed.module)
    ours = {"forward": graphed, **extra}
    # Copying and pickling look this up on the instance, and so make a plain eager module.
    ours["__getstate__"] = functools.partial(_eager_state, module)
    ours[torch_private.REPLICATE] = functools.partial(_eager_replica, graphed)
    scripting.script_through(_eager_view)
    replaced = _replace(attributes, ours)
    attributes[ATTACHMENT] = _Attachment(graphed, replaced)
    graphed.uninstall = functools.partial(_revert_all, attributes)
    return replaced


def extend(module: nn.Module, extra: Mapping[str, Any]) -> None:
    """Give a module that has a graphed forward more attributes, which go when that does."""
    vars(module)[ATTACHMENT].replaced.update(_replace(vars(module), extra))


def remove(module: nn.Module) -> None:
    """Free a module's graphs, if it has any, and leave no attribute of ours."""
    if attachment := vars(module).get(ATTACHMENT):
        attachment.graphed.reset()
    _revert_all(vars(module))


def _replace(attributes: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    replaced = {name: attributes.get(name, MISSING) for name in values}
    attributes.update(values)
    return replaced


def _revert(attributes: dict[str, Any], replaced: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if (value := replaced.pop(name)) is MISSING:
            attributes.pop(name, None)
        else:
            attributes[name] = value


def _revert_ours(
    attributes: dict[str, Any], replaced: dict[str, Any], names: Iterable[str]
) -> None:
    """A forward that another library has wrapped around ours, as Accelerate does, must stay."""
    if "forward" in replaced and not isinstance(attributes.get("forward"), GraphedCallable):
        replaced["forward"] = attributes.get("forward", MISSING)
    _revert(attributes, replaced, names)


def _revert_all(attributes: dict[str, Any]) -> None:
    if attachment := attributes.pop(ATTACHMENT, None):
        _revert_ours(attributes, dict(attachment.replaced), attachment.replaced)


def _eager_state(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    if isinstance(state, dict):
        state = dict(state)
        _revert_all(state)
    return state


def _eager_view(module: nn.Module) -> nn.Module:
    """Return a tree of modules with the same tensors and no attribute of ours. Only the modules
    that lead to such an attribute are copies, so the tree itself is left as it is."""
    children = vars(module).get(torch_private.CHILDREN)
    if not isinstance(children, dict):  # It is scripted already.
        return module
    views = {name: None if each is None else _eager_view(each) for name, each in children.items()}
    if ATTACHMENT not in vars(module) and all(views[name] is children[name] for name in views):
        return module
    view = object.__new__(type(module))
    vars(view).update({**vars(module), torch_private.CHILDREN: views})
    _revert_all(vars(view))
    return view


def _eager_replica(graphed: GraphedCallable) -> nn.Module:
    replica = getattr(type(graphed.module), torch_private.REPLICATE)(graphed.module)
    _revert_all(vars(replica))
    if graphed.replays:
        graphed.eager_calls.note_replica()
    return replica  # type: ignore[no-any-return]
