"""Train each of torch's modules on its samples, eagerly and through one entry point."""

import copy
import sys

import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map

from te_graph_runtime import graph_model, graph_step, make_graphed_callables
from tests import launches
from tests.databases import setup
from tests.steps import same
from tests.support import DEVICE, grads

CALLS = 7


class Holder(nn.Module):
    """Takes the tensors of a sample in a row, and puts them in their places."""

    def __init__(self, module, call):
        super().__init__()
        self.module = module
        self.call = tree_map(lambda each: ... if torch.is_tensor(each) else each, call)

    def forward(self, *tensors):
        given = iter(tensors)
        args, kwargs = tree_map(lambda each: next(given) if each is ... else each, self.call)
        return [each for each in tree_leaves(self.module(*args, **kwargs)) if torch.is_tensor(each)]


def train(entry, model, samples, flows):
    def leaves(tensors):
        pairs = zip(tensors, flows, strict=True)
        return tuple(each.detach().clone().requires_grad_(flag) for each, flag in pairs)

    def step(*tensors):
        model.zero_grad()
        outputs = model(*(inputs := leaves(tensors)))
        if losses := [each.square().sum() for each in outputs if each.requires_grad]:
            sum(losses).backward()
        return [each.detach() for each in outputs], [each.grad for each in inputs]

    if entry == "make_graphed_callables":
        make_graphed_callables(model, leaves(samples), allow_unused_input=True)
    elif entry == "graph_model":
        graph_model(model)
    elif entry == "graph_step":
        step = graph_step(step)
    history = []
    for call in range(CALLS):
        torch.manual_seed(call)
        pairs = zip(samples, flows, strict=True)
        result = step(*(each * (1 - call / 64) if flag else each for each, flag in pairs))
        history.append(copy.deepcopy([result, grads(model), dict(model.named_buffers())]))
    return history


def main(entry, part, parts):
    setup.begin()
    tried, eager = 0, []
    for info in module_db[part::parts]:
        found = info.module_inputs_func(info, DEVICE, torch.float32, True, True)
        found = [each for each in found if each.forward_input is not None]
        for sample in (found[0], found[-1])[: len(found)]:
            made, call = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(DEVICE)
            tensors = [t for t in tree_leaves((call.args, call.kwargs)) if torch.is_tensor(t)]
            details = [each.detach() for each in tensors], [each.requires_grad for each in tensors]
            model = Holder(module, (call.args, call.kwargs))
            try:
                if info.is_lazy:
                    model(*tensors)
                expected = train(None, copy.deepcopy(model), *details)
            except RuntimeError:
                continue
            with setup.checking(f"{info.name} {sample.desc}"), launches.counted() as launched:
                try:
                    same(train(entry, model, *details), expected)
                except RuntimeError as error:  # The other entries run such a forward eagerly.
                    if entry != "make_graphed_callables" or "cannot wait" not in str(error):
                        raise
            tried, eager = tried + 1, eager + [info.name] * (not launched["forward"])
    print(f"{tried} samples, of which these never replayed: {eager}")
    print(len(eager), tried)
    setup.end()


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
