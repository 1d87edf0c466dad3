"""One rank of an interleaved pipeline: `_order`, and buffers reused between microbatches."""

import copy

import torch
from torch import nn

from te_graph_runtime import make_graphed_callables, pipeline_order

SHAPE = 16, 64


def run_step(order, layer_at, activations, gradients):
    """Run this rank's passes. A real pipeline would receive the tensors from its neighbours."""
    in_flight = {}
    for kind, chunk, microbatch in order.passes():
        if kind == "forward":
            x = activations[chunk, microbatch]
            for layer in range(order.layers_per_chunk[chunk]):
                x = layer_at(chunk, microbatch, layer)(x)
            in_flight[chunk, microbatch] = x
        else:
            in_flight.pop((chunk, microbatch)).backward(gradients[chunk, microbatch])


def main():
    order = pipeline_order(microbatches=4, chunks=2, stages=2, rank=0, layers_per_chunk=2)
    print(f"_order = {order}")
    if not torch.cuda.is_available():
        print("There is no CUDA device, and `_order` needs one.")
        return
    torch.set_default_device("cuda")
    chunks = nn.ModuleList(
        nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(size))
        for size in order.layers_per_chunk
    )
    eager = copy.deepcopy(chunks)

    graphs = make_graphed_callables(
        [layer for chunk in chunks for layer in chunk],
        [(torch.zeros(SHAPE, requires_grad=True),) for _ in order.entries],
        _order=order,
        _num_layers_per_chunk=order.layers_per_chunk,
        _reuse_graph_input_output_buffers=True,
    )

    tensors = torch.randn(2, 2, 4, *SHAPE)
    run_step(order, lambda *entry: graphs[order.graph_index(*entry)], *tensors)
    run_step(order, lambda chunk, _, layer: eager[chunk][layer], *tensors)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (chunks, eager)))
    print(f"Equal to eager after {sum(graph.stats.replays for graph in graphs)} replays.")


if __name__ == "__main__":
    main()
