"""Read from a function's bytecode which variables, attributes and items each line uses."""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR")
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_TRANSPARENT = ("EXTENDED_ARG", "COPY", "DUP_TOP", "DUP_TOP_TWO", "NOP")
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_RETURNS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP")


#: In a path: each attribute that the object has.
EVERY = "*"


class Local(NamedTuple):
    """The value of a local variable."""

    name: str


#: The pieces of an attribute's name, or None if it may be any.
Name = tuple[str | Local, ...] | None


class Import(NamedTuple):
    """``from module import names``. The module's name may begin with dots."""

    module: str
    names: tuple[str, ...]


class Item(NamedTuple):
    """A subscript with a constant."""

    key: Any


#: The way from a variable to what is used: names of attributes, and items.
Path = tuple[str | Item, ...]


@dataclass
class Line:
    """``x = cfg.loss["beta"] * self.scale`` has the global `cfg` and the local `self`."""

    globals: list[tuple[str, Path]] = field(default_factory=list)
    #: They include the variables of a closure.
    locals: list[tuple[str, Path]] = field(default_factory=list)
    #: All that it names, also of objects that no variable holds.
    attributes: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    #: The strings that it may use as keys of something that no path leads to.
    keys: set[str] = field(default_factory=set)
    imports: list[Import] = field(default_factory=list)
    #: The attributes that it reaches with ``getattr`` or the like.
    reflects: list[Name] = field(default_factory=list)


@functools.lru_cache(4096)
def lines_of(code: CodeType) -> dict[int | None, Line]:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _TRANSPARENT]
    numbers = {at: n for start, end, n in code.co_lines() for at in range(start, end, 2)}
    lines: dict[int | None, Line] = defaultdict(Line)
    for index, each in enumerate(instructions):
        line, name, value = lines[numbers.get(each.offset)], each.opname, each.argval
        if name in (*_GLOBALS, *_ATTRIBUTES) and value in ("vars", "attrgetter"):
            line.reflects.append(None)
        if name == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in instructions[index - 2 : index])
            line.imports.append(Import("." * level + value, names or ()))
        elif name == "MATCH_CLASS":  # The subject is on the line before the first case.
            before_it = (lines[numbers.get(i.offset)] for i in reversed(instructions[:index]))
            next((other for other in before_it if other is not line), line).reflects.append(None)
        elif name in _GLOBALS:
            if value in _BY_NAME:
                rest = [later for later in instructions[index + 1 :] if later.opname != "PUSH_NULL"]
                lines[numbers.get(rest[0].offset)].reflects.append(_second_argument(rest))
            line.globals.append((value, _path(instructions, index) if "LOAD" in name else ()))
        elif "LOAD_FAST" in name or name.endswith("_DEREF"):
            *others, last = value if isinstance(value, tuple) else (value,)
            line.locals += [(other, ()) for other in others if not name.startswith("STORE")]
            line.locals.append((last, _path(instructions, index) if "LOAD" in name else ()))
        elif name in _ATTRIBUTES:
            line.attributes.add(value)
        elif name in _CONSTANTS and isinstance(value, str):
            line.strings.add(value)
            before = instructions[index - 1]
            is_key = _is_subscript(
                instructions[(index + 1) % len(instructions)]
            ) and not _is_a_variable(before)
            line.keys |= {value} if is_key or before.argval == "get" else set()
    return dict(lines)


def _path(instructions: Sequence[dis.Instruction], index: int) -> Path:
    path: list[str | Item] = []
    while index + 2 < len(instructions):
        first, second = instructions[index + 1 : index + 3]
        if first.opname in _ATTRIBUTES:
            path.append(first.argval)
            index += 1
            if not first.opname.startswith("LOAD"):
                break
        elif first.opname in _CONSTANTS and _is_subscript(second):
            if not isinstance(first.argval, (str, int)):
                break
            path.append(Item(first.argval))
            index += 2
            if not second.opname.startswith("BINARY"):
                break
        else:
            break
    return tuple(path)


def _second_argument(instructions: Sequence[dis.Instruction]) -> Name:
    """Work out the second argument of the call that these begin, if it only joins strings."""
    stack: list[Name] = []
    for each in instructions:
        name, value = each.opname, each.argval
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            break
        if (depth := len(stack) + dis.stack_effect(each.opcode, each.arg)) <= 0:
            return stack[1] if len(stack) > 1 else None
        if name == "LOAD_CONST" and isinstance(value, str):
            stack.append((value,))
        elif name.startswith(("LOAD_FAST", "LOAD_DEREF")):
            stack += [(Local(v),) for v in (value if isinstance(value, tuple) else (value,))]
        elif name in ("BUILD_STRING", "BINARY_ADD") or (name, each.argrepr) == ("BINARY_OP", "+"):
            parts = stack[depth - 1 :]
            stack[depth - 1 :] = [None if None in parts else sum(filter(None, parts), ())]
        elif not (name in ("FORMAT_SIMPLE", "FORMAT_VALUE") and not each.arg):
            kept = stack[: depth - 1]
            stack = [*kept, *[None] * (depth - len(kept))]
    return None


def _is_a_variable(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname.endswith("_SUBSCR") or instruction.argrepr == "[]"


def keywords_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the keyword arguments that a function passes, among other strings."""
    for constant in code.co_consts:
        if isinstance(constant, tuple):
            yield from (item for item in constant if isinstance(item, str))


def only_returns(code: CodeType, offset: int) -> bool:
    """Say whether the result of the call at `offset` is returned and nothing else, by itself or
    in a tuple, list or dict that is written out."""
    above, rest = 0, (each for each in dis.get_instructions(code) if each.offset >= offset)
    _, *following = (each for each in rest if each.opname not in ("EXTENDED_ARG", "PRECALL"))
    for each in following:
        if each.opname == "RETURN_VALUE":
            return not above
        above += dis.stack_effect(each.opcode, each.arg) - _precall_effect(each)
        if each.opname in _RETURNS:
            above = max(above, 0)
        elif above < 1 or each.opcode in dis.hasjrel or each.opname in _TRANSPARENT:
            return False
    return False


def _precall_effect(instruction: dis.Instruction) -> int:
    """Python 3.11 books a call's arguments to the instruction before it."""
    return int(instruction.argval) if instruction.opname == "CALL" and "PRECALL" in dis.opmap else 0
