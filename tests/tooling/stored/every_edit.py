"""Make each kind of edit that has a fingerprint, straight on upstream's file.

Upstream: not for upstream
Test: none
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    public, inner = module.scope("make_graphed_callables"), module.scope("_make_graphed_callables")
    inner.watch("bwd_dw_graphs")
    inner.find("need_bwd_dw_graph = $empty").replace("need_bwd_dw_graph = dict($empty)")
    inner.find("torch.cuda.Stream()").add_argument("priority=0")
    inner.find("mempool = ...").extract(before=inner.find("fwd_graphs = ..."))
    public.find("set_capture_start()").insert_after("pass")
    public.find("set_capture_end()").remove()
    module.redirect_imports("_te")
