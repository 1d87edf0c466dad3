"""The arithmetic by which some Python gets its numbers, to be done again without that Python.

An optimizer's code takes longer to run than a small step's whole graph. It runs once on floats
that note each operation and comparison, and those become one short function.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

#: Returns the results for some inputs, or None if the Python would take another path.
Formula = Callable[..., Sequence[float] | None]

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "pow": "**"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_STEPWISE = "int trunc floor ceil round mod rmod floordiv rfloordiv divmod".split()


class Arithmetic:
    """The operations on some `inputs`, as lines of Python."""

    def __init__(self, values: Sequence[float]) -> None:
        self._lines: list[str] = []
        self._names: dict[float, list[str]] = defaultdict(list)
        self._constants: dict[str, float] = {}
        self.is_complete = True
        self.inputs = [self._number(value, f"x{index}") for index, value in enumerate(values)]

    def formula(self, results: Sequence[float]) -> Formula | None:
        """A result that no operation gave counts as a constant, so check this on other inputs."""
        if not self.is_complete:
            return None
        names = list(map(self._source_of, results))
        header = f"def formula({', '.join(each.name for each in self.inputs)}):"
        source = "\n    ".join([header, *self._lines, f"return [{', '.join(names)}]"])
        exec(source, namespace := dict[str, Any](self._constants))
        return namespace.pop("formula")  # type: ignore[no-any-return]

    def apply(self, name: str, first: Any, second: Any) -> Any:
        if not (isinstance(first, (int, float)) and isinstance(second, (int, float))):
            return NotImplemented
        plain = (float(each) if isinstance(each, float) else each for each in (first, second))
        result, symbol = getattr(operator, name)(*plain), (_ARITHMETIC | _COMPARISONS)[name]
        expression = f"{self._name_of(first)} {symbol} {self._name_of(second)}"
        if name in _COMPARISONS:
            self._lines.append(f"if ({expression}) is not {result}: return None")
        elif type(result) is float:
            result = self._number(result, f"v{len(self._lines)}")
            self._lines.append(f"{result.name} = {expression}")
        else:
            self.is_complete = False
        return result

    def _source_of(self, value: float) -> str:
        """Where several have this value, as when a power has vanished, they must go on agreeing."""
        names = list(self._names[value])
        if not names or value.is_integer():
            names.append(self._name_of(value))
        if len(names) > 1:
            self._lines.append(f"if not {' == '.join(names)}: return None")
        return names[0]

    def _number(self, value: float, name: str) -> _Number:
        number = _Number(value)
        number.arithmetic, number.name = self, name
        self._names[value].append(name)
        return number

    def _name_of(self, value: float) -> str:
        if isinstance(value, _Number):
            return value.name
        self._constants[name := f"c{len(self._constants)}"] = value
        return name


class _Number(float):
    arithmetic: Arithmetic
    name: str

    def __neg__(self) -> float:
        return self * -1

    def __abs__(self) -> float:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return operator.ne(self, 0)  # type: ignore[no-any-return]


def _operation(name: str, is_reflected: bool = False) -> Callable[[_Number, Any], Any]:
    if is_reflected:
        return lambda own, other: own.arithmetic.apply(name, other, own)
    return lambda own, other: own.arithmetic.apply(name, own, other)


def _not_followed(name: str) -> Callable[..., Any]:
    def method(own: _Number, *args: Any) -> Any:
        own.arithmetic.is_complete = False
        return getattr(float, name)(own, *args)

    return method


for _name in (*_ARITHMETIC, *_COMPARISONS):
    setattr(_Number, f"__{_name}__", _operation(_name))
for _name in _ARITHMETIC:
    setattr(_Number, f"__r{_name}__", _operation(_name, is_reflected=True))
for _name in _STEPWISE:
    setattr(_Number, f"__{_name}__", _not_followed(f"__{_name}__"))
