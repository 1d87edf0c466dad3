"""Compose a stack of graphed layers into one launch with cuda.core."""

import copy

import torch
from torch import nn
from torch.utils.benchmark import Timer

from te_graph_runtime import cuda_core, make_graphed_callables


def microseconds(function):
    return Timer("function()", globals={"function": function}).blocked_autorange().median * 1e6


@torch.no_grad()
def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, and cuda.core needs one.")
        return
    from cuda.core.graph import GraphDefinition

    layers = (nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(24))
    model, x = nn.Sequential(*layers).cuda().eval(), torch.randn(16, 128, device="cuda")
    eager = copy.deepcopy(model)
    make_graphed_callables(list(model), [(x,)] * len(model), keep_graph=True)

    whole, last, result = GraphDefinition(), [], x
    for part in map(cuda_core.export, model):
        copied = cuda_core.add_copy(whole, part.inputs[0], result, after=last)
        last, result = [part.add_to(whole, after=[copied])], part.outputs[0]
    graph = whole.instantiate()

    x.normal_()  # The graph reads x where it is.
    cuda_core.launch(graph)
    torch.testing.assert_close(result, eager(x))
    print(f"eager loop   {microseconds(lambda: eager(x)):6.0f} us")
    print(f"graphed loop {microseconds(lambda: model(x)):6.0f} us")
    print(f"one launch   {microseconds(lambda: cuda_core.launch(graph)):6.0f} us")
    print("Equal to eager.")


if __name__ == "__main__":
    main()
