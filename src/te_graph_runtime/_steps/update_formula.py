"""The numbers of one cohort's update as a `Formula` of its float settings and its step count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor

from .._core.patching import patched
from .formula import Arithmetic
from .update_trace import Launch

#: Runs the optimizer's code with these settings, for the step after this count, if it has one.
Probe = Callable[[Mapping[str, Any], float | None], Sequence[Launch]]
#: Beyond this, a count in float32 stands still.
HIGHEST_COUNT = 2**24 - 4


class UpdateFormula:
    """It is traced at settings that are all a little off, and must then give the real numbers."""

    def __init__(self, probe: Probe, settings: Mapping[str, Any], count: float | None) -> None:
        self._variable = [name for name, value in settings.items() if _floats_in(value)]
        self._fixed = [(name, value) for name, value in settings.items() if not _floats_in(value)]
        values = [each for name in self._variable for each in _floats_in(settings[name])]
        values = [value * (1 - (2 + at) ** 0.5 / 4096) for at, value in enumerate(values)]
        arithmetic = Arithmetic([*values, 0.0 if count is None else count + 2])
        *inputs, next_count = arithmetic.inputs
        given = iter(inputs)
        traced = {
            name: next(given) if type(value) is float else tuple(next(given) for _ in value)
            for name, value in settings.items()
            if name in self._variable
        }

        own, thread = Tensor.item, get_ident()

        def item(tensor: Tensor) -> Any:
            if get_ident() != thread:
                return own(tensor)
            arithmetic.is_complete &= own(tensor) == float(next_count)
            return next_count

        with patched(Tensor, item=item):
            launches = probe({**settings, **traced}, None if count is None else count + 1)
        self.shape = shape_of(launches)
        self._formula = arithmetic.formula(numbers_of(launches))

    def numbers(self, settings: Mapping[str, Any], count: float | None) -> Sequence[float] | None:
        """Return those of the step after `count`, or None if only the optimizer's code can tell."""
        if self._formula is None or (count or 0) > HIGHEST_COUNT:
            return None
        for name, value in self._fixed:
            if (now := settings.get(name)) is not value and not _is_same_number(now, value):
                return None
        values = [each for name in self._variable for each in _floats_in(settings.get(name))]
        try:
            return self._formula(*values, 0.0 if count is None else count + 1)
        except (TypeError, ArithmeticError):
            return None


def numbers_of(launches: Sequence[Launch]) -> list[float]:
    return [v for launch in launches for v in launch.scalars.values() if type(v) is float]


def shape_of(launches: Sequence[Launch]) -> list[Any]:
    """Return all that `numbers_of` leaves out."""
    items = ((launch.site, *item) for launch in launches for item in launch.scalars.items())
    return [(site, key, float if type(value) is float else value) for site, key, value in items]


def _floats_in(setting: Any) -> Sequence[float]:
    """A zero is no variable, since the results that it makes zero could not be told apart."""
    if type(setting) is float:
        return (setting,) if setting else ()
    is_numbers = type(setting) is tuple and all(type(each) is float and each for each in setting)
    return setting if is_numbers else ()  # type: ignore[no-any-return]


def _is_same_number(now: Any, was: Any) -> bool:
    return type(now) is type(was) is float and now == was
