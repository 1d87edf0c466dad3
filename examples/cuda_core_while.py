"""Iterate a layer to its fixed point, with the stopping test on the device."""

import copy

import torch
from cuda_core_stack import microseconds
from torch import nn

from te_graph_runtime import cuda_core, make_graphed_callables


class Iteration(nn.Module):
    """One step of a contraction, and whether it still moved."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 128)

    def forward(self, state, x):
        new = 0.8 * state + 0.2 * torch.tanh(self.linear(state) + x)
        return new, (new - state).abs().max() > 1e-5


def python_loop(layer, x):
    state, is_moving = torch.zeros_like(x), True
    while is_moving:  # Reading the flag waits for the GPU.
        state, is_moving = layer(state, x)
    return state


@torch.no_grad()
def main():
    if not torch.cuda.is_available():
        print("There is no CUDA device, and cuda.core needs one.")
        return
    from cuda.core.graph import GraphDefinition

    layer, x = Iteration().cuda().eval(), torch.randn(16, 128, device="cuda")
    eager = copy.deepcopy(layer)
    step = cuda_core.export(make_graphed_callables(layer, (x, x), keep_graph=True))
    (state, static_x), (new_state, is_moving) = step.inputs, step.outputs

    def fill(body):
        cuda_core.add_copy(body, state, new_state, after=[step.add_to(body)])

    whole = GraphDefinition()
    cuda_core.add_while(whole, is_moving, fill)
    graph = whole.instantiate()

    def device_loop():
        state.zero_()
        static_x.copy_(x)
        is_moving.fill_(True)
        cuda_core.launch(graph)
        return state

    torch.testing.assert_close(device_loop(), python_loop(eager, x))
    print(f"eager loop   {microseconds(lambda: python_loop(eager, x)):6.0f} us")
    print(f"graphed loop {microseconds(lambda: python_loop(layer, x)):6.0f} us")
    print(f"device loop  {microseconds(device_loop):6.0f} us")
    print("Equal to eager.")


if __name__ == "__main__":
    main()
