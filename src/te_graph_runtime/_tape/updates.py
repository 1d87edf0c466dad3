"""Clearing and clipping the gradients and stepping an optimizer, each as one call of the tape.

Their Python goes through every parameter, which would take longer than their kernels.
"""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._compat import dtensors, modes, torch_functions, torch_private
from .._core.grads import are_present, grad_of, set_grads
from .._core.patching import MISSING, assigned
from .._steps import optimizer_calls, optimizers
from .account import Account, Kind
from .entries import Effect
from .gate import Gate
from .pending import Held
from .recorder import Recorder
from .signatures import Signature

_dtype_of = operator.attrgetter("dtype")


class Updates:
    """Diverts those functions for the length of a run."""

    def __init__(self, recorder: Recorder, gate: Gate, account: Account) -> None:
        self._recorder, self._gate, self._account = recorder, gate, account
        #: The optimizers that have been met, each with why it cannot be captured.
        self.optimizers: MutableMapping[Any, str | None] = weakref.WeakKeyDictionary()
        self._diverted: list[tuple[dict[str, Any], dict[str, Any]]] = []
        makers = {
            self._clipper: ("clip_grad_norm_", "clip_grad_value_"),
            self._scaler: ("clip_grads_with_norm_",),
            self._measurer: ("get_total_norm",),
        }
        self._clippers = [
            (cell, cell.cell_contents, modes.never_compiled(make(cell.cell_contents), False))
            for make, names in makers.items()
            for cell in torch_functions.clipping_cells(*names)
        ]

    def meet(self, optimizer: Any) -> None:
        if torch_private.is_own_optimizer(optimizer) and optimizer not in self.optimizers:
            self.optimizers[optimizer] = optimizers.obstacle_of(optimizer)

    def divert(self) -> None:
        """`restore` must follow."""
        for optimizer in self.optimizers:
            own = vars(optimizer)
            stand_ins: dict[str, Any] = {
                "step": optimizer_calls.DivertedStep(optimizer, self._step)
            }
            if type(optimizer).zero_grad is Optimizer.zero_grad and "zero_grad" not in own:
                stand_ins["zero_grad"] = functools.partial(self._clear, optimizer)
            own.update(stand_ins)
            self._diverted.append((own, stand_ins))
        for cell, _, clipper in self._clippers:
            cell.cell_contents = clipper

    def restore(self) -> None:
        """What the program has put in the place of a stand-in stays."""
        for cell, function, _ in self._clippers:
            cell.cell_contents = function
        while self._diverted:
            own, stand_ins = self._diverted.pop()
            for name, stand_in in stand_ins.items():
                if id(own.get(name)) == id(stand_in):
                    del own[name]
                    if name == "step" and stand_in.replaced is not MISSING:
                        own[name] = stand_in.replaced

    def _clear(self, optimizer: Any, set_to_none: bool = True) -> None:
        if not (set_to_none and self._gate.is_open()):
            return Optimizer.zero_grad(optimizer, set_to_none)  # type: ignore[no-any-return]
        with self._gate.inside:
            if self._recorder.pending.uses_gradients:
                self._recorder.cut()
            self._recorder.pending.note_cleared_gradients()
            for group in optimizer.param_groups:
                set_grads(group["params"])
        return None

    def _clipper(self, own: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(own)
        def whole(held: Held, *args: Any, **kwargs: Any) -> Any:
            return own(held.objects, *args, **kwargs)

        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._gate.is_open():
                return own(parameters, *args, **kwargs)
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            if {*map(type, listed)} != {nn.Parameter}:
                return self._over_shards(own, listed, args, kwargs)
            with self._gate.inside:
                grads = list(map(grad_of, listed))
                if not {*map(type, grads)} <= {Tensor, type(None)}:
                    return self._recorder.at_once(own, (listed, *args), kwargs, _OF_SUBCLASSES)
                token = (*map(id, listed),), self._dtypes_of_the_norms(listed, grads)
                del grads  # A launch would take this for a reference to them.
                given = Held(listed, token), *args
                return self._recorder.call(whole, given, kwargs, Effect.USES_GRADS)

        return clip

    def _scaler(self, own: Callable[..., Any]) -> Callable[..., Any]:
        def scale(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._gate.is_open() or isinstance(parameters, Tensor):
                return own(parameters, *args, **kwargs)
            return self._over_shards(own, list(parameters), args, kwargs)

        return scale

    def _measurer(self, own: Callable[..., Any]) -> Callable[..., Any]:
        def of_gradients(leaves: list[Tensor], *args: Any, **kwargs: Any) -> Any:
            return own(list(map(grad_of, leaves)), *args, **kwargs)

        def measure(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            if self._gate.is_open() and type(tensors) is list:
                with self._gate.inside:
                    leaves = self._recorder.pending.leaves_of(tensors)
                if any(map(dtensors.is_dtensor, leaves)):
                    return self._over_shards(of_gradients, leaves, args, kwargs)
            return own(tensors, *args, **kwargs)

        return measure

    def _over_shards(self, function: Any, leaves: list[Tensor], args: Any, kwargs: Any) -> Any:
        """Calls with DTensors cannot be put off, so such a function gets a graph of its own."""
        if not any(map(dtensors.is_dtensor, leaves)):
            return function(leaves, *args, **kwargs)
        with self._gate.inside:
            return self._recorder.run_as_a_step(function, leaves, args, kwargs)

    def _dtypes_of_the_norms(self, parameters: list[Tensor], grads: list[Any]) -> Hashable:
        """Return all that the form of their total norm depends on."""
        if self._recorder.pending.entry.effect is not Effect.BACKWARD:
            parameters = list(itertools.compress(parameters, are_present(grads)))
        return frozenset(map(_dtype_of, parameters))

    def _step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        if not self._gate.is_open():
            return step()
        recorder, tally = self._recorder, self._account.tally
        with self._gate.inside:
            is_stock = optimizer_calls.is_stock(optimizer)
            if why := self.optimizers[optimizer] if is_stock else optimizers.NOT_STOCK:
                self._account.note(Kind.EAGER, f"{type(optimizer).__name__}'s step, as {why}")
                tally.has_eager_update = True
                result = recorder.at_once(step, (), {}, Signature())
                recorder.note_an_update(optimizer)
                return result
            if not recorder.pending.refs.keys().isdisjoint(map(id, _tensors_of(optimizer))):
                recorder.cut()
            own = vars(optimizer)
            scaled = {name: own[name] for name in torch_private.FROM_THE_SCALER if name in own}
            recorder.call(update, (Held([optimizer], id(optimizer)),), scaled, Effect.UPDATE)
            recorder.cut()  # Its settings may change at once.
            recorder.note_an_update(optimizer)
        return None


_OF_SUBCLASSES = Signature("its gradients are tensor subclasses", 1)


def update(held: Held, **scaled: Tensor | None) -> None:
    (optimizer,) = held.objects
    with assigned(optimizer, **scaled):
        optimizer.step()


def _tensors_of(optimizer: Any) -> Iterator[Any]:
    """Yield all that an optimizer reads besides its parameters and their gradients."""
    tables = (*optimizer.param_groups, *optimizer.state.values())
    return itertools.chain.from_iterable(map(dict.values, tables))
