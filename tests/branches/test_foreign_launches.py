"""Kernels from Triton, Inductor and TE get footprints, or else stay barriers."""

import io

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import describe
from te_graph_runtime._branches import brancher
from te_graph_runtime._compat import driver, foreign_launches, storages, triton_ir
from tests.branches.test_options import branches_of, program
from tests.steps import compared, losses, plain_step, state_of
from tests.support import DEVICE, WIDTH
from tests.training import Layer

pytestmark = [pytest.mark.gpu, pytest.mark.real_clock]
TYPES = {"rows": "i32", "size": "constexpr", "table": "*i64", "lock": "*i32"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("_accumulate", "rw r"),
        ("misnamed", "w r"),
        ("softmax_rows", "r r w"),
        ("summed", "r rw atomics"),
        ("to_either", "rw w w"),
        ("advancing", "rw w"),
        *((name, None) for name in ("through_a_table", "spinning", "in_assembly")),
    ],
)
def test_what_a_kernel_writes_is_read_from_its_code(name, expected):
    import triton
    from triton.backends.compiler import GPUTarget

    from tests import kernels

    signature = {each: TYPES.get(each, "*fp32") for each in getattr(kernels, name).arg_names}
    source = triton.compiler.ASTSource(getattr(kernels, name), signature, {"size": 64})
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
    if found := triton_ir.pointers_of(compiled.asm["ttir"]):
        uses = ["r" * read + "w" * written for read, written in zip(*found[:2], strict=True)]
        found = " ".join(uses + ["atomics"] * found.has_atomics)
    assert found == expected


@pytest.fixture
def topologies(monkeypatch):
    """Those of the graphs that have had a trial."""
    found, real = [], brancher.Topology
    monkeypatch.setattr(brancher, "Topology", lambda *a: found.append(real(*a)) or found[-1])
    return found


def is_one_stretch(topology):
    return [len(topology.nodes)] == [sum(map(len, each.groups)) for each in topology.stretches]


@pytest.mark.parametrize(
    "kind", ["by its argument", "through a table", "at a distance", "at a constant one"]
)
def test_a_triton_kernel_adds_once_a_call(kind, topologies):
    import triton

    from tests import kernels

    total, addend = (torch.zeros(4 * WIDTH, device=DEVICE) for _ in range(2))
    table, distance = torch.tensor([total.data_ptr()], device=DEVICE), total.data_ptr()
    distance, size = (distance - addend.data_ptr()) // 4, total.numel()
    assert abs(distance) > size

    def middle(x):
        addend.copy_(x.detach().tanh().flatten())
        if kind == "by its argument":
            kernels.accumulate(total, addend)
        elif kind == "through a table":
            kernels.through_a_table[(1,)](table, addend, size)
        else:
            given = distance if kind == "at a distance" else triton.language.constexpr(distance)
            kernels.at_a_distance[(1,)](addend, given, size)
        return x + total.view_as(x) / 100

    def with_middle(wrap):
        total.zero_()
        return program(wrap, middle), total.clone()

    assert branches_of(compared(with_middle, tolerance=0, branches=3)) == {3}
    assert is_one_stretch(*topologies) == (kind == "by its argument")


def compiled_blocks(wrap):
    layers = [Layer(), Layer(), Layer()]
    for layer in layers:
        layer.compile()
    optimizer = optim.Adam((model := nn.Sequential(*layers)).parameters(), fused=True)
    return losses(wrap(plain_step(model, optimizer)), 12), state_of(model, optimizer)


def test_compiled_layers_are_one_stretch_with_a_trial(topologies):
    (row,) = describe(
        step := compared(compiled_blocks, tolerance=0, branches=4), file=io.StringIO()
    )
    assert row.branches == 4 and row.critical_path_seconds and is_one_stretch(*topologies)
    kernels = [node for node in topologies[0].nodes if not driver.node_type(node)]
    assert any(driver.kernel_name(node).startswith("triton") for node in kernels), step


def test_only_buffers_that_inductor_fills_anew_get_other_memory(monkeypatch):
    moves, real = [], storages.swap_memory
    monkeypatch.setattr(storages, "swap_memory", lambda *pair: moves.append(0) or real(*pair))

    @torch.compile
    def partly_written(x, weight, total, rows):
        first = (x @ weight).sin() @ weight
        second = (first.cos() @ weight).index_put((rows,), x[:2])
        second[:, 1] = first[:, 0]
        total.copy_(second @ weight)
        return torch.cat([(second @ weight).relu() @ weight, total.flip(0) @ weight])

    def run(wrap):
        weight, total = (
            torch.randn(WIDTH, WIDTH, device=DEVICE),
            torch.zeros(4, WIDTH, device=DEVICE),
        )
        rows, address = torch.tensor([3, 0], device=DEVICE), total.data_ptr()

        @wrap
        def step(x):
            torch.mm(x, weight, out=total)
            torch.mm(total.clone(), weight, out=total)
            return partly_written(x, weight, total, rows)

        return losses(step, 8), total, total.data_ptr() == address

    compared(run, tolerance=0, branches=3, audit=False)
    assert moves


def test_a_wrong_footprint_is_found_by_the_trial(monkeypatch):
    def without_reads(*args, real=foreign_launches._of_kernel, **kwargs):
        return real(*args, **kwargs)._replace(reads=())

    monkeypatch.setattr(foreign_launches, "_of_kernel", without_reads)
    step = compared(compiled_blocks, tolerance=0, warns="differ with branches", branches=4)
    assert branches_of(step) == {1}


@pytest.mark.te
@pytest.mark.parametrize("recipe", [None, "DelayedScaling", "Float8CurrentScaling"])
def test_tes_layers_are_one_stretch_with_a_trial(recipe, topologies):
    import transformer_engine.pytorch as te
    from transformer_engine.common import recipe as recipes

    def run(wrap):
        te.quantization.FP8GlobalStateManager.reset()
        options = {"enabled": bool(recipe), "recipe": recipe and getattr(recipes, recipe)()}
        layers = (te.TransformerLayer(128, 256, 2, params_dtype=torch.bfloat16) for _ in range(2))
        optimizer = optim.Adam((model := nn.Sequential(*layers)).parameters(), fused=True)

        @wrap
        def step(x):
            optimizer.zero_grad()
            with te.autocast(**options):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        batches = torch.randn(12, 32, 2, 128, device=DEVICE, dtype=torch.bfloat16)
        return list(map(step, batches)), [each.detach() for each in model.parameters()]

    (row,) = describe(compared(run, tolerance=2e-2, branches=4), file=io.StringIO())
    assert row.branches == 4 and row.critical_path_seconds and is_one_stretch(*topologies)
