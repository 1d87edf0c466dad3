"""Follow a call's Python one instruction at a time, with the real operands of each."""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import graph
from torch.utils import checkpoint

from .._compat import cuda, frames, modes, private_code, switches, torch_private, trace_events
from .._compat.frames import NULL, at
from .._core import memory, trees
from .._core.log import logger
from .._core.patching import MISSING
from ..errors import PACKAGE, CaptureError, Cause, Mismatch
from . import generators, known_code, opcodes, reads
from .accesses import Accesses
from .calls import Calls, Observer
from .known_code import Role
from .ledger import Ledger, Place, Store
from .reads import Reads, Source
from .repeated_calls import RepeatedCalls, slots_of

_WATCHED = checkpoint.__name__, graph.__name__, private_code.TRANSFORMS
Handler = Callable[["PythonTrace", FrameType, int, Any], Any]


class Refusal(CaptureError):
    """A pass that is no real call has come to something that it must not do."""

    def __init__(self, obstacle: Mismatch) -> None:
        super().__init__(f"{str(obstacle)[0].upper()}{str(obstacle)[1:]}.")
        self.obstacle = obstacle


class Rigour(enum.IntEnum):
    """What a trace keeps its call from doing, by raising `Refusal`."""

    #: Nothing, as for a real call.
    OBSERVE = enum.auto()
    #: Anything that cannot be undone.
    UNDOABLE = enum.auto()
    #: Also what would keep the result of a kernel that a capture has not launched: filling a
    #: cache, or giving a gradient to a tensor that the `known` reads lack.
    CAPTURED = enum.auto()


class _Stop(BaseException):
    """Gets past the ``except Exception`` of the traced code."""


class _Code:
    """What is known of one code object. Equal ones in two files are not the same."""

    _all: dict[int, _Code] = {}  # noqa: RUF012

    def __init__(self, code: CodeType, variables: Mapping[str, Any]) -> None:
        self.role = known_code.role_of_code(code, variables)
        self.home = str(variables.get("__name__"))
        self.package = self.home.partition(".")[0]
        self.is_compiled, self.slots = private_code.is_compiled(code), slots_of(code)
        is_watched = self.home.startswith(_WATCHED) or (
            self.home == nn.Module.__module__ and code.co_name not in private_code.MODULE_LOOKUPS
        )
        #: Whether a call of it tells nothing.
        self.is_ignored = (self.role is Role.FORWARDING and not is_watched) or (
            self.role is Role.KNOWN and self.home.startswith(PACKAGE)
        )
        self._code = weakref.ref(code, functools.partial(self._all.pop, id(code)))
        self._all[id(code)] = self

    @classmethod
    def of(cls, frame: FrameType) -> _Code:
        return cls._all.get(id(frame.f_code)) or cls(frame.f_code, frame.f_globals)

    @classmethod
    def is_never_traced(cls, code: CodeType) -> bool:
        return (known := cls._all.get(id(code))) is not None and known.is_ignored

    @functools.cached_property
    def steps(self) -> dict[int, tuple[Handler, int, Any, bool]]:
        """By offset: the `opcodes.Step` with its method, and whether it may decide anything."""
        return {
            at: (getattr(PythonTrace, f"_{method}"), top, argument, method not in opcodes.PASSIVE)
            for at, (method, top, argument) in opcodes.steps_of(self._code()).items()  # type: ignore[arg-type]
        }

    @functools.cached_property
    def offsets(self) -> frozenset[int]:
        """Those of the steps, and of the instructions that see what a call or a new cell gives."""
        giving = (PythonTrace._call, PythonTrace._call_unpacked, PythonTrace._make_cell)
        pairs = itertools.pairwise(each.offset for each in dis.get_instructions(self._code()))  # type: ignore[arg-type]
        steps = self.steps
        return frozenset((*steps, *(b for a, b in pairs if a in steps and steps[a][0] in giving)))

    @functools.cached_property
    def cells(self) -> list[int]:
        code: Any = self._code()
        names = enumerate(frames.variable_names(code))
        return [slot for slot, name in names if name in code.co_cellvars]


class PythonTrace:
    """Collects the `reads` of a call, and its writes in a `ledger`. See Note [Reads]."""

    def __init__(
        self,
        roots: Mapping[str, Any],
        known: Reads | None = None,
        *,
        rigour: Rigour = Rigour.OBSERVE,
        is_managed: bool = False,
        observer: Observer | None = None,
    ) -> None:
        """It adds to a copy of the `known` reads. If it `is_managed`, a framework's own code is
        known code."""
        self.reads = known.copy() if known else Reads()
        self.accesses = Accesses(self.reads, self._stop)
        self.calls = Calls(self.accesses, observer := observer or Observer())
        self._rigour, self._is_managed, self._observer = rigour, is_managed, observer
        for name, value in roots.items():
            if not reads.is_value(value):
                is_argument = not callable(value)
                self.reads.root(value, name, Cause.CONSTANT if is_argument else Cause.ATTRIBUTE)
        #: By their words, the things that no replay could check or repeat.
        self.obstacles: dict[str, Mismatch] = {}
        #: By the id of a code object: that object, and the offsets of the instructions that ran.
        self.path: dict[int, tuple[CodeType, set[int]]] = {}
        #: The ids of the code objects of which it has left out calls that it knew.
        self.skipped: set[int] = set()
        self._repeated = RepeatedCalls(self.accesses)
        #: The lasting modules that it has called, and the code that torch.compile has run.
        self.called: dict[int, Source] = {}
        self.compiled: set[CodeType] = set()
        #: That whose guards need not be evaluated.
        self.known_compiled: Collection[CodeType] = ()
        #: Whether it has imported, compiled or initialised something, and filled a cache.
        self.has_set_up = self.has_missed = self.has_checkpoints = self.has_saved_tensor_hooks = (
            self._is_in_a_cache
        ) = False
        #: The number of autograd's next node at its last addition to a counter.
        self.node_at_addition: int | None = None
        self._inputs: Collection[int] = ()
        self._own = self.accesses.own
        self._tracers: dict[int, Callable[..., Any]] = {}
        self._augmented: dict[int, tuple[Place, Callable[[], Any]]] = {}
        self._added: dict[int, bool] = {}
        self._followed: set[Source] = set()
        #: The libraries that the program itself has called, and so may have handed to known code.
        self._packages: set[str] = set()
        self._aliases: dict[Source, Tensor] = {}
        #: It must not outlive its call, as its variables would. Autograd copies a gradient that
        #: anything else refers to, and to copy a DTensor may take a collective.
        self._frame: FrameType | None = None
        self._pauses = 0

    @property
    def ledger(self) -> Ledger:
        return self.accesses.ledger

    @property
    def obstacle(self) -> Mismatch | None:
        """The first of them."""
        return next(iter(self.obstacles.values()), None)

    @contextlib.contextmanager
    def watching(self, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
        """Trace the calls that the block makes on this thread."""
        self._inputs = set(map(id, inputs))
        self.reads.site, self.calls.place = self._site, self._place
        self.calls.is_in_a_stand_in, self.reads.on_tensor = self._is_in_a_stand_in, self._on_tensor
        host = torch.default_generator if cuda.TYPE != "cpu" else None
        settings, position = switches.values(), host and generators.position(host)
        on_call = self._on_call if frames.ARE_READABLE else None
        try:
            with trace_events.sent_to(on_call, _Code.is_never_traced) as is_undisturbed:
                yield
                is_complete = frames.ARE_READABLE and is_undisturbed()
        except _Stop as stop:
            assert self.obstacle is not None
            raise Refusal(self.obstacle).with_traceback(stop.__traceback__) from None
        finally:
            self._note_moves()
            self._frame = None
            self.reads.site, self.reads.on_tensor = lambda _: None, lambda *_: None
            self.calls.place, self.calls.is_in_a_stand_in = str, bool
            self._tracers.clear()
            self._augmented.clear()
        if not is_complete:
            self._note(Cause.UNCAPTURABLE, "a debugger or another tracer has cut its trace short")
        for name in (name for name, now in switches.values().items() if now != settings[name]):
            self._note(Cause.SIDE_EFFECT, f"it changes torch's setting `{name}`")
        if host and position != generators.position(host):
            self._note(Cause.HOST_RANDOM, "it draws random numbers on the CPU")
        for words in () if self.calls.has_taken_an_address else self.calls.extensions.values():
            if words is not None:
                self._note(Cause.SIDE_EFFECT, f"it {words}")
        if self.calls.has_locked and self.ledger.entries:
            self._note(Cause.SIDE_EFFECT, "it writes under a lock, as to a queue")

    def restart(self, known: Reads) -> None:
        """Go on to a call's backward: forget its writes, and all reads but these and new ones."""
        self.accesses.ledger, self.accesses.restless, self.obstacles = Ledger(), [], {}
        self.reads.all = dict(known.all)
        self.accesses.followed = self.reads.followed = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    @property
    def asks_identity(self) -> bool:
        return not self.calls.identified.isdisjoint(self._inputs)

    def _note(self, cause: Cause, words: str) -> None:
        self.obstacles.setdefault(words, Mismatch(cause, words))
        self.accesses.effects += 1

    def _stop(self, cause: Cause, words: str) -> None:
        names = {frame.f_code.co_name for frame, _ in self._stack() if frame.f_trace}
        words = (
            "logs a message"
            if "_log" in names
            else "sets a seed"
            if "manual_seed" in names
            else words
        )
        self._note(cause, f"it {words}{self._place()}")
        if self._rigour > Rigour.OBSERVE:
            raise _Stop

    def _on_tensor(self, source: Source, is_trainable: bool) -> None:
        if is_trainable and self._rigour is Rigour.CAPTURED:
            self._stop(Cause.PARAMETER, "uses other parameters under capture")
        with modes.untraced():
            if not (is_trainable or source.key is None) and memory.is_plain(source.value):
                self._aliases[source] = source.value.data

    def _note_moves(self) -> None:
        """An operator that gives a tensor other memory or sizes has in effect set its ``.data``."""
        while self._aliases:
            source, alias = self._aliases.popitem()
            with modes.untraced():
                is_in_place = memory.place_of(source.value) == memory.place_of(alias)
            if not is_in_place and source.parent is not None:
                self.ledger.note_late(Place(source.parent, source.key), Store.DATA, alias)

    def _stack(self) -> list[tuple[FrameType, int]]:
        return list(traceback.walk_stack(self._frame)) if self._frame else []

    def _place(self) -> str:
        stack = self._stack()
        return known_code.line_among([each for each in stack if each[0].f_trace is not None])

    def _site(self, is_users: bool) -> tuple[str, int] | None:
        is_users = is_users or bool(self._frame and _Code.of(self._frame).role is Role.STANDARD)
        frames = (frame for frame, _ in self._stack()) if is_users else ()
        own = (each for each in frames if each.f_trace and _Code.of(each).role is Role.USER)
        frame = next(own, self._frame)
        return frame and (frame.f_code.co_filename, frame.f_lineno)

    def _is_in_a_stand_in(self) -> bool:
        codes = (id(frame.f_code) for frame, _ in self._stack() if frame.f_trace is not None)
        functions = (each for code in codes for each in self.reads.functions.get(code, ()))
        tables = (each.parent for each in functions if each.parent and each.parent.is_namespace)
        return any(str(each.value.get("__name__")).startswith("torch.") for each in tables)

    @modes.never_compiled
    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if self._pauses:
            if self._is_in_a_cache and not frame.f_code.co_name.startswith("__"):
                self._is_in_a_cache, self.has_missed = False, True
                self.accesses.effects += 1
                if self._rigour is Rigour.CAPTURED:
                    self._stop(Cause.SIDE_EFFECT, "fills a cache")
            return None
        code = frame.f_code
        known = _Code._all.get(id(code)) or _Code(code, frame.f_globals)
        if known.is_ignored:
            return None
        role = known.role
        try:
            if role is Role.FORWARDING:
                if known.home == nn.Module.__module__:
                    self._on_module(frame)
                elif known.home.startswith(private_code.TRANSFORMS) and frame.f_back.f_trace:  # type: ignore[union-attr]
                    self._on_known(frame, known)
                self.has_checkpoints |= known.home == checkpoint.__name__
                self.has_saved_tensor_hooks |= (
                    code.co_name == "__enter__" and known.home == graph.__name__
                )
                return None
            if role is Role.KNOWN or (
                self._is_managed and known.home.startswith(known_code.FRAMEWORKS)
            ):
                if self._is_called_in_sight(frame):
                    self._on_known(frame, known)
                return None
            if role in (Role.SETUP, Role.GUARDED):
                self.has_set_up |= role is Role.SETUP
                self.accesses.effects += role is Role.SETUP
                return self._pause_inside(frame)
            if role is Role.STANDARD:
                if frame.f_back is None or frame.f_back.f_trace is None:
                    return None
            elif role is Role.INSTALLED and known.package not in self._packages:
                if not (id(code) in self.reads.functions or self._is_called_in_sight(frame)):
                    return None
                self._packages |= {known.package} - {"torch"}
            return self._enter_frame(frame, known)
        except Exception as error:
            return self._fail(error)
        finally:
            self._frame = None

    def _is_called_in_sight(self, frame: FrameType) -> bool:
        caller = frame.f_back
        while caller is not None and caller.f_trace is None:
            if (role := _Code.of(caller).role) is not Role.STANDARD:
                return role is Role.FORWARDING
            caller = caller.f_back
        return True

    def _is_the_programs(self, frame: FrameType) -> bool:
        """Say whether a generator runs for traced code, or for known code that was given it."""
        caller = frame.f_back
        assert caller is not None
        return caller.f_trace is not None or _Code.of(caller).home.startswith("torch.nn.utils")

    def _pause_inside(self, frame: FrameType) -> Any:
        self._pauses += 1
        return trace_events.follow(frame, self._resume_at_return, None)

    @modes.never_compiled
    def _resume_at_return(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._pauses -= event == "return"
        return self._resume_at_return

    def _on_module(self, frame: FrameType) -> None:
        code = frame.f_code
        if code is private_code.MODULE_CALL:
            module, self._frame = at(frames.first_slot(frame)), frame.f_back
            if (source := self.accesses.source_of(module)) is not None:
                self._follow_module(source)
        elif code is private_code.MODULE_STORE:
            module, name, value = map(frame.f_locals.__getitem__, code.co_varnames[:3])
            caller = frame.f_back
            assert caller is not None
            is_through_super = caller.f_trace is not None and caller.f_code.co_name == code.co_name
            is_a_frameworks = _Code.of(caller).home.startswith(known_code.FRAMEWORKS)
            if is_through_super or (
                self._is_managed and is_a_frameworks and isinstance(value, Tensor)
            ):
                self.accesses.set_attribute(module, name, value, nn.Module.__setattr__)
        elif code.co_name in private_code.MODULE_WALKS:
            if self._is_the_programs(frame) and (
                source := self.accesses.source_of(frame.f_locals["self"])
            ):
                self._frame = frame.f_back
                self.accesses.walk(source, code.co_name)
        elif code.co_name in private_code.MODULE_MAKERS:
            self._own.add(id(frame.f_locals["self"]))
            self.accesses.effects += 1

    def _follow_module(self, source: Source) -> None:
        if id(module := source.value) in self.called:
            return
        self.called[id(module)] = source
        self._observer.before_module(module)
        if known_code.is_known(type(module).__module__):
            self.accesses.library_objects[id(module)] = source
        if self._is_followed(module, ()):
            return
        self.accesses.attribute(module, "forward", True)
        self.accesses.attribute(module, private_code.COMPILED_CALL, True)
        for table in (*torch_private.hook_tables(module), *torch_private.global_hook_tables()):
            self.calls.hand_on(table.values())
            for hook in table.values():
                self.reads.root(hook, "a hook")

    def _on_known(self, frame: FrameType, known: _Code) -> None:
        self._frame, name = frame.f_back, frame.f_code.co_name
        variables = frame.f_locals
        self.accesses.torch_calls += 1
        for value in variables.values():
            if isinstance(value, nn.Module) and (source := self.accesses.source_of(value)):
                self.accesses.library_objects[id(value)] = source
        others = [each for each in variables.values() if not isinstance(each, nn.Module)]
        self.accesses.use(others, may_be_opaque=True)
        if known.home.startswith("torch."):
            self.calls.hand_on(others)
        self.has_checkpoints |= name == "checkpoint"
        self.calls.uses_streams |= name in ("stream", "set_stream", "StreamContext")
        if known.home.startswith("triton") and (tensors := trees.flatten(dict(variables))[0]):
            self.calls.has_taken_an_address = True
            self._observer.before_extension(tensors)
            self.accesses.effects += 1
        if name == "multi_head_attention_forward":
            self.calls.identify(*map(variables.get, ("query", "key", "value")))

    def _enter_frame(self, frame: FrameType, known: _Code) -> Any:
        code, self._frame = frame.f_code, frame
        self.accesses.effects += known.is_compiled
        if not known.is_compiled and self._repeated.is_known(frame, known.slots):
            self.skipped.add(id(code))
            return self._pause_inside(frame)
        tracer = self._tracers.get(id(code)) or self._tracer(frame, known)
        trace_events.follow(frame, tracer, known.offsets)
        if known.cells:
            first = frames.first_slot(frame)
            cells = (at(first + slot) for slot in known.cells)
            self._own.update(id(cell) for cell in cells if type(cell) is CellType)
        if code.co_argcount and code.co_name.startswith("__"):  # No instruction has looked it up.
            owner = at(frames.first_slot(frame))
            owner = owner.cell_contents if type(owner) is CellType else owner
            self.accesses.on_class(type(owner), code.co_name)
        if (functions := self.reads.functions.get(id(code))) and functions[
            -1
        ] not in self._followed:
            self._follow_functions(functions, known)
        if known.is_compiled and code not in self.compiled:
            self.compiled.add(code)
            if code not in self.known_compiled:
                sys.call_tracing(self._follow_guards, (frame,))
        return tracer

    def _follow_functions(self, functions: Sequence[Source], known: _Code) -> None:
        self._followed.update(functions)
        if known.role is Role.STANDARD or known.home.startswith("torch."):
            return
        for source in functions:
            self.reads.read(source, reads.attribute, "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(source.value, name):
                    self.reads.contents(self.reads.read(source, reads.attribute, name))

    @modes.never_compiled
    def _follow_guards(self, frame: FrameType) -> None:
        """Compiled code shows nothing of what it depends on. Evaluate what torch checks for it."""
        with self.paused():
            expressions, names = private_code.guarded_expressions(frame.f_code)
            names |= {
                "G": frame.f_globals,
                "L": dict(frame.f_locals),
            }
            self._own.add(id(names))
            self._globals(frame)
            first = frames.first_slot(frame)
            for slot, name in enumerate(frames.variable_names(frame.f_code)):
                if name in frame.f_code.co_freevars:
                    self._load_cell(frame, first, (slot, name))
        rigour, obstacles, self._rigour = self._rigour, dict(self.obstacles), Rigour.OBSERVE
        for expression in dict.fromkeys(expressions):
            with contextlib.suppress(Exception):  # Some are only descriptions.
                try:
                    eval(code := compile(expression.strip(), "<guard>", "eval"), names)
                finally:
                    del self.path[id(code)], self._tracers[id(code)]
        self._rigour, self.obstacles = rigour, obstacles

    def _tracer(self, frame: FrameType, known: _Code) -> Callable[..., Any]:
        code, steps, first_slot = frame.f_code, known.steps, frames.first_slot
        ran, accesses = self.path.setdefault(id(code), (code, set()))[1].add, self.accesses

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            if event != "opcode":
                accesses.decisions += event == "exception"
                if event == "return":
                    self._repeated.finish(frame)
                    self._frame = None
            elif (step := steps.get(offset := frame.f_lasti)) is not None:
                ran(offset)
                handler, top, argument, decides = step
                self._frame = frame
                accesses.decisions += decides
                try:
                    return handler(self, frame, first_slot(frame) + top, argument) or on_event
                except Exception as error:
                    self._fail(error)
            return on_event

        modes.never_compiled(on_event)
        self._tracers[id(code)] = on_event
        return on_event

    def _then(self, frame: FrameType, slot: int, run: Callable[[Any], Any]) -> Any:
        """Return a tracer that shows `run` what this instruction leaves in a slot. Python that runs
        before then fills a cache, once."""
        tracer = self._tracers[id(frame.f_code)]
        self._pauses, self._is_in_a_cache = self._pauses + 1, True

        @modes.never_compiled
        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            self._pauses, self._is_in_a_cache = self._pauses - 1, False
            if event == "opcode":
                self._frame = frame
                try:
                    run(at(slot))
                except Exception as error:
                    self._fail(error)
            return tracer(frame, event, argument)

        return on_event

    def _fail(self, error: Exception) -> None:
        """An object's own code has raised, or this instruction is about to."""
        logger.debug("An instruction cannot be followed.", exc_info=error)
        self._note(Cause.UNCAPTURABLE, f"its Python cannot be followed{self._place()} ({error!r})")

    def _write(self, place: Place | None, how: Store = Store.ASSIGN, *numbers: Any) -> None:
        if place is not None:
            self.accesses.write(place, how, numbers)

    def _is_followed(self, owner: Any, lookup: Hashable) -> bool:
        """Say whether this lookup in a lasting object is known. The caller now follows it."""
        followed, key = self.accesses.followed, (id(owner), lookup)
        if followed.get(key, MISSING) is owner:
            return True
        if key[0] in self.reads.sources:
            followed[key] = owner
        return False

    def _globals(self, frame: FrameType) -> Source | None:
        table = frame.f_globals
        if (source := self.reads.sources.get(id(table))) is None:
            if id(table) in self._own:
                return None
            source = self.reads.root(table, "")
            source.is_quiet = _Code.of(frame).role is not Role.USER
        source.is_namespace = True
        return source

    def _cell(self, frame: FrameType, slot: tuple[int, str]) -> Source | None:
        cell = at(frames.first_slot(frame) + slot[0])
        self.accesses.effects += (is_own := id(cell) in self._own)
        return None if is_own else self.reads.root(cell, slot[1])

    # Each of the following gets the frame, the slot above the operands, and `Step.argument`.

    def _load_global(self, frame: FrameType, top: int, name: str) -> None:
        if self._is_followed(frame.f_globals, (name,)):
            return
        if (table := self._globals(frame)) is not None:
            self.accesses.read_place(table, name)
        if name not in frame.f_globals:
            source = self.reads.root(frame.f_builtins, "")
            source.is_namespace = source.is_quiet = True
            self.accesses.read_place(source, name)

    def _store_global(self, frame: FrameType, top: int, name: str) -> None:
        if not self._ends_an_addition(frame) and (table := self._globals(frame)) is not None:
            self._write(Place(table, name))

    def _load_name(self, frame: FrameType, top: int, name: str) -> None:
        self.accesses.item(frame.f_locals, name)
        if name not in frame.f_locals:
            self._load_global(frame, top, name)

    def _store_name(self, frame: FrameType, top: int, name: str) -> None:
        self._write(self.accesses.place_of_item(frame.f_locals, name))

    def _load_cell(self, frame: FrameType, top: int, slot: tuple[int, str]) -> None:
        if (cell := self._cell(frame, slot)) is not None:
            self.accesses.read_slot(cell, "cell_contents")

    def _store_cell(self, frame: FrameType, top: int, slot: tuple[int, str]) -> None:
        if not self._ends_an_addition(frame) and (cell := self._cell(frame, slot)) is not None:
            self._write(Place(cell, "cell_contents"))

    def _make_cell(self, frame: FrameType, top: int, slot: tuple[int, str]) -> Any:
        place = frames.first_slot(frame) + slot[0]
        return self._then(frame, place, lambda cell: self._own.add(id(cell)))

    def _load_attribute(self, frame: FrameType, top: int, name: str) -> None:
        if isinstance(owner := at(top - 1), Tensor) or not self._is_followed(owner, name):
            self.accesses.attribute(owner, name)

    def _load_super(self, frame: FrameType, top: int, name: str) -> None:
        self.accesses.attribute(super(at(top - 2), at(top - 1)), name)

    def _store_attribute(self, frame: FrameType, top: int, name: str) -> None:
        if self._ends_an_addition(frame):
            return
        if id(owner := at(top - 1)) in self._inputs and not hasattr(Tensor, name):
            self._stop(Cause.SIDE_EFFECT, f"sets `{name}` on an argument")
        self.accesses.set_attribute(owner, name, at(top - 2))

    def _delete_attribute(self, frame: FrameType, top: int, name: str) -> None:
        method = self.accesses.on_class(type(owner := at(top - 1)), "__delattr__")
        if getattr(method, "__name__", None) != "__delattr__":
            self.calls.follow(method, (owner, name), {})
        else:
            self.accesses.attribute(owner, name, True)
            self.accesses.set_attribute(owner, name, None)

    def _load_item(self, frame: FrameType, top: int, _: None) -> None:
        self.accesses.item(at(top - 2), at(top - 1))

    def _store_item(self, frame: FrameType, top: int, _: None) -> None:
        if self._ends_an_addition(frame):
            return
        container, key = at(top - 2), at(top - 1)
        self._write(self.accesses.place_of_item(container, key))
        if isinstance(container, Tensor) or hasattr(type(container), "__array_interface__"):
            self.accesses.use(at(top - 3))

    def _delete_item(self, frame: FrameType, top: int, _: None) -> None:
        if isinstance(container := at(top - 2), dict):
            self.accesses.item(container, at(top - 1))
            self._write(self.accesses.place_of_item(container, at(top - 1)))
        else:
            self.accesses.use(container, is_deep=False)

    def _load_slice(self, frame: FrameType, top: int, _: None) -> None:
        self.accesses.item(at(top - 3), slice(at(top - 2), at(top - 1)))

    def _store_slice(self, frame: FrameType, top: int, _: None) -> None:
        self.accesses.use(at(top - 3), is_deep=False)
        self.accesses.use(at(top - 4))

    def _contains(self, frame: FrameType, top: int, _: Any) -> None:
        key, container = at(top - 2), at(top - 1)
        if type(getattr(type(container), "__contains__", None)) is not FunctionType:
            self.accesses.use(key)
            self.calls.identify(key)
            self.accesses.measure(container, reads.has, key)

    def _is(self, frame: FrameType, top: int, _: Any) -> None:
        pair = at(top - 2), at(top - 1)
        if not any(map(reads.is_value, pair)):
            self.calls.identify(*pair)
            for one, other in (pair, pair[::-1]):
                if id(one) in self._inputs and isinstance(other, Tensor):
                    if id(other) in self.reads.sources:
                        self._stop(Cause.ATTRIBUTE, "asks whether an argument is a lasting tensor")

    def _truth(self, frame: FrameType, top: int, _: Any) -> None:
        if id(value := at(top - 1)) in self.reads.sources:
            if (
                isinstance(value, reads.CONTAINERS)
                or hasattr(type(value), "__bool__")
                or hasattr(type(value), "__len__")
            ):
                self.accesses.measure(value, reads.is_empty)

    def _iterate(self, frame: FrameType, top: int, _: Any) -> None:
        self.accesses.use(at(top - 1), is_deep=False)

    def _enter(self, frame: FrameType, top: int, _: Any) -> None:
        manager = at(top - 1)
        method = self.accesses.on_class(type(manager), "__enter__")
        if method is not MISSING:
            self.calls.follow(method, (manager,), {})

    def _unary(self, frame: FrameType, top: int, _: Any) -> None:
        self.accesses.use(at(top - 1))

    def _yield(self, frame: FrameType, top: int, _: Any) -> None:
        """Compiled code may consume it. A dict is left to those who look into it."""
        if (
            isinstance(value := at(top - 1), (list, tuple, Tensor))
            and id(value) in self.reads.sources
        ):
            self.accesses.use(value, is_deep=False)

    def _format(self, frame: FrameType, top: int, flags: int) -> None:
        self.accesses.use(at(top - 1 - bool(flags & 4)))

    def _binary(self, frame: FrameType, top: int, is_added_in_place: bool) -> None:
        left, right = at(top - 2), at(top - 1)
        if is_added_in_place and isinstance(left, list):
            self.calls.follow(list.extend, (left, right), {})
        else:
            self.accesses.use(left)
            self.accesses.use(right)

    def _match_class(self, frame: FrameType, top: int, count: int) -> None:
        subject, kind, names = at(top - 3), at(top - 2), at(top - 1)
        self.calls.follow(isinstance, (subject, kind), {})
        if isinstance(subject, kind):
            for name in (*getattr(kind, "__match_args__", ())[:count], *names):
                self.accesses.attribute(subject, name)

    def _augment(self, frame: FrameType, top: int, load: opcodes.Step) -> None:
        """Put off the load in ``place += ...``. If only a number is added, nothing has read it."""
        accesses, method, name = self.accesses, load.method, load.argument
        place, follow = None, functools.partial(getattr(self, f"_{method}"), frame, top, name)
        if method == "load_attribute" and not isinstance(owner := at(top - 1), Tensor):
            place = accesses.place_of_attribute(owner, name)
            follow = functools.partial(accesses.attribute, owner, name)
        elif method == "load_item" and isinstance(container := at(top - 2), (dict, list)):
            if type(accesses.on_class(type(container), "__getitem__")) is not FunctionType:
                place = accesses.place_of_item(container, at(top - 1))
            follow = functools.partial(accesses.item, container, at(top - 1))
        elif method == "load_global" and (table := self._globals(frame)) is not None:
            place = Place(table, name)
        elif method == "load_cell" and (cell := self._cell(frame, name)) is not None:
            place = Place(cell, "cell_contents")
        if place is not None and type(place.get()) in reads.NUMBERS:
            self._augmented[id(frame)] = place, follow
        else:
            self._augmented.pop(id(frame), None)
            follow()

    def _add(self, frame: FrameType, top: int, _: Any) -> None:
        if (pending := self._augmented.pop(id(frame), None)) and type(at(top - 1)) in reads.NUMBERS:
            self.reads.read(pending[0].table, reads.holds_a_number, pending[0].key)
            self._write(pending[0], Store.ADD, at(top - 1))
            self._added[id(frame)] = True
            self.node_at_addition = torch_private.next_node_number()
            return
        if pending is not None:
            pending[1]()
        self._binary(frame, top, True)

    def _ends_an_addition(self, frame: FrameType) -> bool:
        return bool(self._added and self._added.pop(id(frame), False))

    def _call(self, frame: FrameType, top: int, call: opcodes.Call) -> Any:
        first = top - call.operands
        if (function := at(start := first)) is NULL:
            function = at(start := first + 1)
        if (kind := type(function)) is FunctionType or function is super:
            return None
        if issubclass(kind, nn.Module) and self._is_followed(function, None):
            return None
        args = [*map(at, range(start + 1, top))]
        if args and args[0] is NULL:
            del args[0]
        names, kwargs = args.pop() if call.keywords is None else call.keywords, {}
        for name in reversed(names):
            kwargs[name] = args.pop()
        after = self.calls.follow(function, args, kwargs)
        return after and self._then(frame, first, after)

    def _call_unpacked(self, frame: FrameType, top: int, has_keywords: bool) -> Any:
        first = top - 2 - has_keywords - (frames.VERSION >= (3, 11))
        function, args, *rest = (each for each in map(at, range(first, top)) if each is not NULL)
        kwargs = rest[0] if rest else {}
        self.accesses.use(args, is_deep=False)
        self.accesses.use(kwargs, is_deep=False)
        if not isinstance(args, (tuple, list)):  # It cannot be unpacked twice.
            self.accesses.use(args, not known_code.is_python(function), may_be_opaque=True)
            args = ()
        after = self.calls.follow(function, args, kwargs if type(kwargs) is dict else {})
        return after and self._then(frame, first, after)

    def _refuse(self, frame: FrameType, top: int, name: str) -> None:
        self._stop(Cause.UNCAPTURABLE, f"runs the instruction {name}, which cannot be followed")
