"""Random Python around the tensor work, with random changes to what it reads, against eager.

``--fuzz N`` sets the number of seeds. A failure shows the source, and its seed repeats it.
"""

import random

import pytest

from tests.entries import ENTRIES, FIRST_CHANGE, Program, compared, net, replays

pytestmark = pytest.mark.long

STEPS = 13
PRELUDE = """\
import collections, dataclasses, types
ON, NOTHING, LOG, FOUND = True, None, [], {}
CONTEXT = types.SimpleNamespace(stage=None)
class Plain:
    def __init__(self, value): self.value = value
    def get(self): return self.value
    @property
    def computed(self): return self.value
    def __getitem__(self, key): return self.value
class Derived(Plain):
    def get(self): return super().get()
class Forwarding:
    def __init__(self, value): self.table = {"value": value}
    def __getattr__(self, name): return self.table[name]
@dataclasses.dataclass(slots=True)
class Slotted:
    value: object
Pair = collections.namedtuple("Pair", "first second")
def enclosed(value):
    def get(): return value
    def put(new):
        nonlocal value
        value = new
    return Pair(get, put)
def defaulted(value): return lambda *, value=value: value
def same(value): return value
def last(*values, **named): return [*values, *named.values()][-1]
def attempt(function):
    try: return FOUND_NOWHERE
    except NameError: return function()
"""
#: How to make a holder of {0}, the ways to read from the holder {0}, and how to put {1} in it.
HOLDERS = (
    ("[0, {0}]", ("{0}[1]", "{0}[-1]", "{0}[1:][0]", "[*{0}][1]"), "{0}[1] = {1}"),
    ("(0, {0})", ("{0}[1]", "last(*{0})"), None),
    ("Pair(0, {0})", ("{0}.second", "{0}[1]"), None),
    (
        "dict(k={0})",
        ("{0}['k']", "{0}.get('k')", "last(**{0})", "[v for v in {0}.values()][0]"),
        "{0}['k'] = {1}",
    ),
    ("collections.deque([{0}])", ("{0}[0]",), "{0}[0] = {1}"),
    ("types.SimpleNamespace(a={0})", ("{0}.a", "vars({0})['a']"), "{0}.a = {1}"),
    (
        "Plain({0})",
        ("{0}.value", "{0}.get()", "{0}.computed", "{0}[0]", "getattr({0}, 'value', None)"),
        "{0}.value = {1}",
    ),
    ("Derived({0})", ("{0}.get()", "{0}.computed"), "{0}.value = {1}"),
    ("Forwarding({0})", ("{0}.value",), "{0}.table['value'] = {1}"),
    ("Slotted({0})", ("{0}.value",), "{0}.value = {1}"),
    ("type('Class', (), dict(a=[{0}]))()", ("{0}.a[0]",), "type({0}).a = [{1}]"),
    ("enclosed({0})", ("{0}.first()",), "{0}.second({1})"),
    ("defaulted({0})", ("{0}()",), "{0}.__kwdefaults__['value'] = {1}"),
)
#: Expressions whose value is that of {0}.
DETOURS = (
    "(NOTHING or {0})",
    "({0} or NOTHING)",
    "(ON and {0})",
    "({0} if ON else NOTHING)",
    "(NOTHING if NOTHING else {0})",
    "same({0})",
    "last(0, named={0})",
    "(lambda: {0})()",
    "attempt(lambda: {0})",
    "[each for each in [{0}]][0]",
    "[{0} for _ in range(2)][1]",
    "next({0} for _ in 'a')",
    "{{key: {0} for key in 'a'}}['a']",
)
#: Statements that bring the number {0} into the tensor work.
USES = (
    "y = y * {0}",
    "gain = {0}; y = y + gain",
    "y = y.sin() if {0} > 1 else y * {0}",
    "if {0} < 1:\n    y = y.cos()\ny = y - {0}",
    "for gain in (0.5, {0}):\n    y = y * gain",
    "for _ in range(int({0} * 2)):\n    y = y.sin() + 0.25",
    "try:\n    y = y * CONTEXT.absent\nexcept AttributeError:\n    y = y * {0}",
    "try:\n    gain = {0}\nfinally:\n    y = y.tanh()\ny = y * gain",
    "def helper(t):\n    return t * {0}\ny = helper(y)",
    "y = sum([y * gain for gain in [{0}, 0.25]])",
)
STORES = (
    "LOG.append(y.detach().mean(0))",
    "LOG.append('called')",
    "FOUND['y'] = y.detach().sum()",
    "CONTEXT.stage = 'inside'",
    "self.calls += 1",
)


class Variable:
    """A number inside a random nest of holders, which is a global or an attribute of the model."""

    def __init__(self, rng, name):
        self.rng, self.holders = rng, rng.choices(HOLDERS, k=rng.randint(0, 3))
        self.root = rng.choice((name, f"self.{name}"))

    def made(self, depth=0):
        source = str(self.rng.randint(8, 31) / 16)
        for make, _, _ in reversed(self.holders[depth:]):
            source = make.format(source)
        return source

    def read(self):
        source = self._detour(self.root)
        for _, reads, _ in self.holders:
            source = self._detour(self.rng.choice(reads).format(source))
        return source

    def _detour(self, source):
        return self.rng.choice(DETOURS).format(source) if self.rng.random() < 0.4 else source

    def change(self):
        """Return a statement that replaces the number, or one of the holders around it."""
        path, choices = self.root, [f"{self.root} = {self.made()}"]
        for depth, (_, reads, write) in enumerate(self.holders, 1):
            if write:
                choices += [write.format(path, self.made(depth))] * depth
            path = reads[0].format(path)
        return self.rng.choice(choices)


def written(rng):
    """Return the source of a forward, of its variables, and of what runs before each step."""
    variables = [Variable(rng, f"v{n}") for n in range(rng.randint(1, 3))]
    body = [rng.choice(USES).format(variable.read()) for variable in variables]
    body += rng.sample(STORES, rng.choice((0, 0, 1, 2)))
    rng.shuffle(body)
    lines = "\n".join(["y = self.linear(x)", *body, "return self.last(y.tanh())"]).split("\n")
    forward = "\n    ".join(["def forward(self, x):", *lines])
    setup = "\n".join(f"{variable.root} = {variable.made()}" for variable in variables)
    steps = sorted(rng.sample(range(FIRST_CHANGE, STEPS - 1), rng.randint(2, 3)))
    return forward, setup, {step: rng.choice(variables).change() for step in steps}


def program(forward, setup, changes):
    space = {"__name__": __name__}  # A dataclass needs a module that exists.
    exec(compile(PRELUDE + forward, "generated.py", "exec"), space)
    model = space["self"] = net(space["forward"], calls=0)
    exec(setup, space)
    log, found, context = space["LOG"], space["FOUND"], space["CONTEXT"]

    def between(step):
        context.stage = None
        exec(changes.get(step, ""), space)

    def rewind():
        log.clear(), found.clear()
        model.calls = 0

    def state():
        return log, found, context.stage, model.calls

    return Program(model, between, state, rewind, steps=STEPS)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("fuzz")))


@pytest.mark.filterwarnings("ignore::te_graph_runtime.FallbackWarning")
def test_random_python_equals_eager(seed):
    rng = random.Random(seed)
    entry, (forward, setup, changes) = rng.choice(ENTRIES), written(rng)
    print(entry, forward, setup, *(f"step {i}: {line}" for i, line in changes.items()), sep="\n")
    run = compared(lambda: program(forward, setup, changes), entry)
    assert replays(run.launched[:FIRST_CHANGE]), "nothing replayed before the first change"
