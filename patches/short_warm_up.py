"""Warm up a layer and signature ten times at most, not once for every microbatch and iteration.

Upstream: not sent
Test: tests/frontends/test_pipeline.py::test_warm_up_does_not_grow_with_microbatches
"""

from te_sync.editing import Module


def apply(module: Module) -> None:
    warm_up = module.find("_warmup.run(...)")
    warm_up.add_argument("stand_ins=capture.stand_ins()")
    warm_up.insert_after(
        """
        for entry, stand_in in enumerate(capture.stand_ins()):
            visited_te_modules[entry] = visited_te_modules.get(stand_in, set())
            need_bwd_dw_graph[entry] = need_bwd_dw_graph[stand_in]
        """
    )
