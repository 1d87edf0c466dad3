"""A small training step with room for a test's own code, run against eager."""

import types

from torch import optim

from tests.steps import WHOLE, compared, mlp, state_of
from tests.support import randn

STEPS = 24


def checked(body, tier=WHOLE, steps=STEPS, least=None, setup=None, model=mlp, **options):
    """Run ``body(s, x)`` as a live step, and return its handle.

    `s` has the `model`, the `optimizer`, the step's number `i`, a `log` that must be eager's, and
    ``loss(x)`` and ``descend(loss)``. The last four steps must replay, and `least` in all.
    """
    replayed = []

    def program(wrap):
        s = types.SimpleNamespace(model=model(), i=-1, log=[])
        s.optimizer = optim.SGD(s.model.parameters(), 0.05, momentum=0.5)
        s.loss = lambda x: (s.model(x) - x).square().mean()

        def descend(loss):
            s.optimizer.zero_grad()
            loss.backward()
            s.optimizer.step()
            return loss.detach()

        @wrap
        def step(x):
            s.i = s.i + 1
            return body(s, x)

        s.descend = descend
        if setup:
            setup(s)
        history = []
        for _ in range(steps):
            history.append(step(randn()))
            replayed.extend([step.stats.replays] if hasattr(step, "stats") else [])
        return history, s.log, state_of(s.model, s.optimizer), randn()

    step = compared(program, tier, **options)
    if least is None:
        assert replayed[-1] - replayed[-5] == 4, step
    else:
        assert replayed[-1] >= least, step
    return step


def having(**makers):
    """Return a `setup` that gives the state these attributes."""
    return lambda s: vars(s).update({name: make() for name, make in makers.items()})


def caught(s, function):
    """Log the error that a function raises, with the step's number."""
    try:
        return function()
    except RuntimeError:
        return s.log.append(s.i)
