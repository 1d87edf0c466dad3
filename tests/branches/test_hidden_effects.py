"""What an operator or an extension does beyond its schema is neither reordered nor done twice."""

import pytest
import torch
from torch import nn, optim

from te_graph_runtime import graph_model, graph_step, make_graphed_callables
from tests.branches.test_options import Towers, branches_of, program
from tests.steps import compared, losses, mlp, same, state_of
from tests.support import DEVICE, WIDTH, randn

pytestmark = pytest.mark.gpu


def test_a_symbolic_zero_in_a_gradient_penalty():
    def penalised(wrap):
        optimizer = optim.SGD((model := Towers(torch.abs)).parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad(model(x).abs().sum(), x, create_graph=True)
            (loss := slope.abs().sum()).backward()
            optimizer.step()
            return loss.detach()

        return losses(step, 26), state_of(model)

    compared(penalised, branches=3)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_instance_norm_updates_its_statistics_once_a_call(mode):
    def calibrate(wrap):
        norm, towers = nn.InstanceNorm1d(4, track_running_stats=True, device=DEVICE), Towers()
        return losses(wrap(mode()(lambda x: towers(norm(x[None])))), 26), state_of(norm)

    compared(calibrate, branches=3)


def test_products_on_a_stream_that_gets_its_workspace_under_the_capture():
    def products(wrap):
        tall = torch.randn(4, 1 << 14, 128, device=DEVICE, dtype=torch.bfloat16)

        @wrap
        def step(x):
            (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                grams = torch.stack([(each * x[0, 0]).T @ each for each in tall])
            torch.cuda.current_stream().wait_stream(side)
            return grams

        return losses(step, 26)

    torch._C._cuda_clearCublasWorkspaces()
    compared(products, tolerance=0, branches=4)


@pytest.mark.parametrize("branches", ["auto", 3])
def test_a_step_launches_an_unknown_kernel_once_a_call(branches):
    from tests import kernels

    total = torch.zeros(4 * WIDTH, device=DEVICE)
    table = torch.tensor([total.data_ptr()], device=DEVICE)

    def middle(x):
        kernels.through_a_table[(1,)](table, torch.ones_like(x), total.numel())
        return x

    def counted(wrap):
        total.zero_()
        return program(wrap, middle), total.clone()

    step = compared(counted, tolerance=0, branches=branches)
    assert branches == "auto" or branches_of(step) == {3}


@pytest.mark.te
@pytest.mark.parametrize("entry", ["step", "model", "callables"])
def test_an_extensions_fused_update_is_applied_once_a_call(entry):
    from transformer_engine.pytorch.optimizers import multi_tensor_scale

    class Decaying(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.skip = mlp(), torch.zeros(1, dtype=torch.int32, device=DEVICE)
            self.level = nn.Parameter(torch.ones(WIDTH, device=DEVICE), requires_grad=False)

        def forward(self, x):
            multi_tensor_scale(65536, self.skip, [[self.level], [self.level]], 0.9)
            return self.inner(x) * self.level.clone()

    def run(entry):
        torch.manual_seed(0)
        model, sample = Decaying(), randn()

        def step(x):
            model.zero_grad()
            (loss := model(x).square().sum()).backward()
            return loss.detach()

        if entry == "step":
            step = handle = graph_step(step)
        elif entry == "model":
            handle = graph_model(model, branches=3)
        elif entry == "callables":
            handle = make_graphed_callables(model, (sample,), branches=3, audit=True)
        results = losses(step, 26), state_of(model)
        assert entry is None or handle.stats.replays > 12
        return results

    same(run(entry), run(None))
