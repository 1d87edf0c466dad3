"""Keep what a delayed wgrad reads from being reused before it runs.

With buffer reuse, such a graph gets output-gradient buffers of its own. Without `_order`, the
wgrads are captured after all backwards and in a pool of their own, so they may run in any order.

Upstream: not sent
Taken over by: _graphs/delayed_wgrad.py
Test: tests/replay/test_wgrad.py::test_buffer_reuse_spares_what_a_late_wgrad_reads
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    reuse = "_reuse_graph_input_output_buffers"
    module.find(f"if {reuse}: ...", containing="static_grad_outputs_dict").find(reuse).replace(
        "$_ and not need_bwd_dw_graph[per_callable_bwd_idx]"
    )
    wgrad = module.find("if need_bwd_dw_graph[bwd_idx]: ...")
    wgrad.find("mempool").replace("wgrad_pool")
    wgrad.extract(
        """
        wgrad_pool = graph_pool_handle()
        for bwd_idx, bwd_dw_graph in enumerate(bwd_dw_graphs):
            $_
        """,
        before=module.find("per_callable_static_grad_outputs = list(...)"),
    )
