"""What each of Python's instructions can do to an object that outlives the call.

An instruction that is in neither table stops a forward from being graphed.
"""

from __future__ import annotations

import dis
from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

from .._compat import frames

#: These only move references, jump, or make new objects.
_HARMLESS = """
    BUILD_INTERPOLATION BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_TEMPLATE BUILD_TUPLE CACHE
    CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COPY COPY_FREE_VARS DELETE_FAST DUP_TOP DUP_TOP_TWO
    END_FOR END_SEND EXIT_INIT_CHECK EXTENDED_ARG GEN_START INTERPRETER_EXIT JUMP_ABSOLUTE
    JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD JUMP_IF_NOT_EXC_MATCH KW_NAMES LIST_APPEND
    LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_BUILD_CLASS LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST
    LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK
    LOAD_FAST_LOAD_FAST LOAD_LOCALS LOAD_SMALL_INT MAKE_FUNCTION MATCH_MAPPING MATCH_SEQUENCE NOP
    NOT_TAKEN POP_BLOCK POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_TOP PRECALL PREP_RERAISE_STAR PUSH_EXC_INFO PUSH_NULL RAISE_VARARGS RERAISE RESERVED RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE ROT_FOUR ROT_N ROT_THREE ROT_TWO SETUP_ANNOTATIONS
    SETUP_FINALLY SET_FUNCTION_ATTRIBUTE STORE_FAST STORE_FAST_LOAD_FAST STORE_FAST_STORE_FAST SWAP
    WITH_EXCEPT_START IMPORT_NAME FOR_ITER SEND YIELD_FROM CALL_INTRINSIC_2
    BUILD_CONST_KEY_MAP BUILD_MAP MAP_ADD BUILD_SET SET_ADD
"""
_OPERATORS = "ADD AND FLOOR_DIVIDE LSHIFT MATRIX_MULTIPLY MODULO MULTIPLY OR POWER RSHIFT SUBTRACT"
_OPERATORS += " TRUE_DIVIDE XOR"
#: By the method of `PythonTrace` that follows them.
_FOLLOWED = {
    "load_global": "LOAD_GLOBAL",
    "store_global": "STORE_GLOBAL DELETE_GLOBAL",
    "load_name": "LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS",
    "store_name": "STORE_NAME DELETE_NAME",
    "load_cell": "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF",
    "store_cell": "STORE_DEREF DELETE_DEREF",
    "make_cell": "MAKE_CELL",
    "load_attribute": "LOAD_ATTR LOAD_METHOD IMPORT_FROM",
    "load_super": "LOAD_SUPER_ATTR",
    "store_attribute": "STORE_ATTR",
    "delete_attribute": "DELETE_ATTR",
    "load_item": "BINARY_SUBSCR",
    "store_item": "STORE_SUBSCR",
    "delete_item": "DELETE_SUBSCR",
    "load_slice": "BINARY_SLICE",
    "store_slice": "STORE_SLICE",
    "contains": "CONTAINS_OP",
    "is": "IS_OP",
    "truth": """
        JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP POP_JUMP_IF_FALSE POP_JUMP_IF_TRUE TO_BOOL
        POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE
        POP_JUMP_FORWARD_IF_TRUE UNARY_NOT
    """,
    "iterate": """
        GET_ITER GET_YIELD_FROM_ITER GET_LEN UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE
        DICT_MERGE DICT_UPDATE
    """,
    "enter": "BEFORE_WITH SETUP_WITH LOAD_SPECIAL",
    "unary": "UNARY_INVERT UNARY_NEGATIVE UNARY_POSITIVE CONVERT_VALUE FORMAT_SIMPLE",
    "yield": "YIELD_VALUE",
    "binary": "BINARY_OP COMPARE_OP FORMAT_WITH_SPEC MATCH_KEYS COPY_DICT_WITHOUT_KEYS "
    + " ".join(f"BINARY_{each} INPLACE_{each}" for each in _OPERATORS.split()),
    "format": "FORMAT_VALUE",
    "match_class": "MATCH_CLASS",
    "call": "CALL CALL_KW CALL_FUNCTION CALL_FUNCTION_KW CALL_METHOD",
    "call_unpacked": "CALL_FUNCTION_EX",
    "intrinsic": "CALL_INTRINSIC_1",
    "refuse": """
        ASYNC_GEN_WRAP BEFORE_ASYNC_WITH END_ASYNC_FOR GET_AITER GET_ANEXT GET_AWAITABLE
        SETUP_ASYNC_WITH IMPORT_STAR PRINT_EXPR ENTER_EXECUTOR
    """,
}
HARMLESS = frozenset(_HARMLESS.split())
FOLLOWED = {name: method for method, names in _FOLLOWED.items() for name in names.split()}
#: No size that these get can choose what is read next. For a call, its function says.
PASSIVE = frozenset(
    "binary call call_unpacked load_attribute load_cell load_global load_super unary".split()
)
_SHUFFLES = ("SWAP", "ROT_TWO", "ROT_THREE", "EXTENDED_ARG")
_HARMLESS_INTRINSICS = ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR")


class Step(NamedTuple):
    """How to follow one instruction. `top` is the slot above its operands."""

    method: str
    top: int
    argument: Any


class Call(NamedTuple):
    """The number of a call's operands, the callable included, and the names of the last ones.
    Those are None if they are on the stack."""

    operands: int
    keywords: tuple[str, ...] | None


def steps_of(code: CodeType) -> dict[int, Step]:
    """Return, by offset, the instructions that must be followed."""
    instructions = list(dis.get_instructions(code))
    depths, base = frames.depths(code, instructions), len(frames.variable_names(code))
    steps: dict[int, Step] = {}
    offsets: list[int] = []
    keywords: tuple[str, ...] = ()
    for position, each in enumerate(instructions):
        # Before Python 3.12, an instruction with a prefix is announced at that prefix.
        has_prefix = (
            frames.VERSION < (3, 12) and instructions[position - 1].opname == "EXTENDED_ARG"
        )
        offsets.append(offsets[-1] if position and has_prefix else each.offset)
        if each.opname == "KW_NAMES":
            keywords = code.co_consts[each.arg or 0]
        if each.opname in HARMLESS or each.offset not in depths:
            continue
        method, argument = _followed(code, each, keywords)
        keywords = () if method == "call" else keywords
        if method == "binary" and _is_added_in_place(instructions, position):
            # The left operand is what the last instruction that left the stack so high has loaded.
            height = depths[each.offset] - 1
            loads = (
                at
                for at in range(position)[::-1]
                if depths.get(instructions[at + 1].offset) == height
            )
            load = steps.get(offset := offsets[next(loads, 0)])
            if load and load.method in ("load_attribute", "load_item", "load_global", "load_cell"):
                steps[offset], method = Step("augment", load.top, load), "add"
        if method:
            steps[offsets[-1]] = Step(method, base + depths[each.offset], argument)
    return steps


def _followed(code: CodeType, each: dis.Instruction, keywords: tuple[str, ...]) -> tuple[str, Any]:
    name, method = each.opname, FOLLOWED.get(each.opname, "refuse")
    if method == "call":
        extra = 1 + (not name.startswith("CALL_FUNCTION")) + name.endswith("_KW")
        return method, Call(each.argval + extra, None if name.endswith("_KW") else keywords)
    if method == "call_unpacked":
        return method, frames.VERSION >= (3, 14) or bool(each.argval & 1)
    if method.endswith("_cell"):
        return method, (frames.cell_slot(code, each.arg or 0), each.argval)
    if method == "intrinsic":
        if each.argrepr == "INTRINSIC_UNARY_POSITIVE":
            return "unary", None
        return "" if each.argrepr in _HARMLESS_INTRINSICS else "refuse", each.argrepr
    if name == "BINARY_OP" and each.argrepr == "[]":
        return "load_item", None
    if method == "binary":
        return method, name == "INPLACE_ADD" or each.argrepr == "+="
    return method, {"refuse": name, "format": each.arg}.get(method, each.argval)


def _is_added_in_place(instructions: Sequence[dis.Instruction], position: int) -> bool:
    """Say whether this is the addition in ``place += number``, and the place is no local."""
    each = instructions[position]
    if each.opname != "INPLACE_ADD" and each.argrepr != "+=":
        return False
    store = next(later for later in instructions[position + 1 :] if later.opname not in _SHUFFLES)
    return store.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_GLOBAL", "STORE_DEREF")


def callable_at(step: Step, first_slot: int) -> tuple[Any, Any]:
    """Return what a call is about to call, and its first argument or None."""
    top = first_slot + step.top
    if step.method == "call":
        first = top - step.argument.operands
    else:
        first = top - 2 - step.argument - (frames.VERSION >= (3, 11))
    function, *given = (
        each for each in map(frames.at, range(first, top)) if each is not frames.NULL
    )
    if step.method != "call":
        given = given[0] if type(given[0]) in (tuple, list) else []
    return function, given[0] if given else None
