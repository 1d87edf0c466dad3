"""Step each optimizer with each of its sample settings, eagerly and under `graph_step`."""

import collections
import copy
import itertools
import sys

import torch
from torch.testing._internal.common_optimizers import optim_db

from te_graph_runtime import graph_step
from tests.databases import setup
from tests.steps import WHOLE, mlp, same, state_of
from tests.support import DEVICE, randn

#: Their updates read values on the host, or need sparse gradients.
NEVER_WHOLE = {"Adafactor", "LBFGS", "SparseAdam"}


def train(wrap, kind, settings, dtype, steps=9):
    torch.manual_seed(0)
    model = mlp().to(dtype)
    optimizer = kind([p for p in model.parameters() if p.dim() == 2], **copy.deepcopy(settings))

    def closure(x):
        model.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        return loss.detach()

    def step(x):
        if kind is torch.optim.LBFGS:
            return optimizer.step(lambda: closure(x))
        loss = closure(x)
        optimizer.step()
        return loss

    step = wrap(step)
    return step, [[step(randn(dtype=dtype)) for _ in range(steps)], state_of(model, optimizer)]


def main(part, parts):
    setup.begin()
    tiers = collections.defaultdict(collections.Counter)
    for info in (each for each in optim_db[part::parts] if not each.only_supports_sparse_grads):
        kind, name = info.optim_cls, info.optim_cls.__name__
        ways = [{"foreach": False}] * ("foreach" in info.supported_impls)
        ways += [{each: True} for each in info.supported_impls if each != "differentiable"]
        inputs = info.optim_inputs_func(device=DEVICE)
        dtypes = itertools.cycle([torch.float32, torch.float64, torch.bfloat16, torch.float32])
        for sample, way in itertools.product(inputs, ways or [{}]):
            few = {"max_iter": 3} if name == "LBFGS" else {}  # Each waits for the GPU many times.
            details = kind, sample.kwargs | way | few, next(dtypes)
            try:
                expected = train(lambda step: step, *details)[1]
            except (RuntimeError, ValueError):  # torch refuses this combination.
                continue
            with setup.checking(details):
                step, actual = train(graph_step, *details)
                same(actual, expected, 0)
                if not step.stats.replays and name != "LBFGS":  # A live step takes longer.
                    step.reset()
                    step, actual = train(graph_step, *details, 20)
                    same(actual, train(lambda step: step, *details, 20)[1], 0)
                tiers[name][step.tier] += 1
                assert step.stats.replays or name == "LBFGS", step
                step.reset()
    print({name: dict(counts) for name, counts in tiers.items()})
    with setup.checking("the tiers"):
        assert all(counts[WHOLE] for name, counts in tiers.items() if name not in NEVER_WHOLE)
    setup.end()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
