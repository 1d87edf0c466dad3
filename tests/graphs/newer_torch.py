"""Give an older torch what newer releases do when a graph ends or its capture is aborted."""

import torch

Graph = torch.cuda.CUDAGraph


def free_workspaces_with_each_graph():
    """torch 2.12 to 2.14 free those of the graph's capture stream. This frees every stream's."""
    end, reset, free = Graph.capture_end, Graph.reset, torch._C._cuda_clearCublasWorkspaces

    def capture_end(graph):
        end(graph)
        graph.has_workspaces = True

    def release(graph):
        if vars(graph).pop("has_workspaces", False):
            free()

    if torch.__version__ < "2.12":
        Graph.capture_end, Graph.__del__ = capture_end, release
        Graph.reset = lambda graph: release(graph) or reset(graph)


def stop_allocating_in_an_aborted_capture():
    """From torch 2.13, a failing ``capture_end`` has done that, and has not released the pool."""
    begin, end, pools = Graph.capture_begin, Graph.capture_end, []

    def capture_begin(graph, pool=None, **options):
        pools[:] = [pool]
        begin(graph, pool=pool, **options)

    def capture_end(graph):
        try:
            end(graph)
        except RuntimeError:
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pools[0])
            raise

    if torch.__version__ < "2.13":
        Graph.capture_begin, Graph.capture_end = capture_begin, capture_end
