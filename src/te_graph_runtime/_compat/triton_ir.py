"""Find what a Triton kernel does to memory, from the TTIR that it was compiled through."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

#: They give a pointer into the same allocation as their first operand's.
_DERIVING = {f"tt.{name}" for name in "addptr bitcast broadcast expand_dims reshape splat".split()}
_ATOMIC = {"tt.atomic_rmw", "tt.atomic_cas"}
#: They neither use memory nor make a pointer out of a number. Any other operation may do either.
_HARMLESS = re.compile(
    r"(arith|cf|math|scf|ub)\..*|(gpu|ttg)\.(local_)?barrier|tt\.(assert|cat|clampf|dot|fp_to_fp"
    r"|gather|get_num_programs|get_program_id|histogram|join|make_range|mulhiui|precise_divf"
    r"|precise_sqrt|(reduce|scan)(\.return)?|return|split|trans|unsplat)|llvm\.intr\.assume"
)
_NAME = r"%[\w$.-]+"
_OPERATION = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"?(.*)')
_LOCATION = re.compile(r' ?loc\((#\w+|unknown|"[^"]*"\(#\w+\)|"[^"]*":\d+:\d+)\)')


class Pointers(NamedTuple):
    """What a kernel may do through each of its arguments that are pointers."""

    are_read: tuple[bool, ...]
    are_written: tuple[bool, ...]
    has_atomics: bool
    #: Whether it uses memory as integers that are wide enough to be positions.
    has_indices: bool


@functools.lru_cache(1024)
def pointers_of(text: str) -> Pointers | None:
    """Return None for a kernel that may reach other memory, or wait for another kernel."""
    if "!tt.ptr<!tt.ptr" in text or "tensordesc" in text or text.count("tt.func ") != 1:
        return None
    #: By the name of a pointer, the position of the argument that it comes from.
    origins: dict[str, int] = {}
    count, read, written, seen = 0, set[int](), set[int](), set[str]()
    for line in (_LOCATION.sub("", each).strip() for each in text.splitlines()):
        has_no_operation = not line or line.startswith(("#", "module", "}", "^"))
        if not (found := None if has_no_operation else _OPERATION.fullmatch(line)):
            if not has_no_operation:
                return None
            _forget_definitions(origins, "", line)
            continue
        results, operation, rest = found[1] or "", found[2], found[3]
        origin = origins.get(next(iter(re.findall(_NAME + "(?:#\\d+)?", rest)), ""))
        _forget_definitions(origins, results, rest)
        seen.add(operation)
        if operation == "tt.func":
            names = re.findall(f"({_NAME}): !tt.ptr", rest)
            origins, count = {name: at for at, name in enumerate(names)}, len(names)
        elif operation in _DERIVING:
            origins |= {} if origin is None else {results: origin}
        elif operation in ("tt.load", "tt.store", *_ATOMIC):
            reached = range(count) if origin is None else [origin]
            read.update(reached if operation != "tt.store" else ())
            written.update(reached if operation != "tt.load" else ())
        elif not (_HARMLESS.fullmatch(operation) or _only_computes(operation, rest)):
            return None
    has_atomics = not seen.isdisjoint(_ATOMIC)
    may_poll = has_atomics or "isVolatile = true" in text or "cacheModifier" in text
    if "scf.while" in seen or ("cf.cond_br" in seen and may_poll):
        return None
    are_read, are_written = (tuple(at in each for at in range(count)) for each in (read, written))
    return Pointers(are_read, are_written, has_atomics, bool(re.search(r"!tt.ptr<i(32|64)>", text)))


def _only_computes(operation: str, rest: str) -> bool:
    return operation == "tt.extern_elementwise" and "pure = true" in rest and "!tt.ptr" not in rest


def _forget_definitions(origins: dict[str, int], results: str, rest: str) -> None:
    """A name may be given again in another region, as a result or as a block's argument."""
    for name in (*re.findall(_NAME, results), *re.findall(f"({_NAME})(?: =|: )", rest)):
        origins.pop(name, None)
