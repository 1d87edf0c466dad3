"""The compiled functions that the watch takes for operators all go through the mode."""

import contextlib
import warnings

import torch
from torch.overrides import TorchFunctionMode

from te_graph_runtime._compat import torch_functions


class Stopping(TorchFunctionMode):
    class Seen(BaseException):
        pass

    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise self.Seen


def passes_the_mode_by(function, tensor):
    """Say whether any of some arguments make it run, with a tensor, out of a mode's sight."""
    with contextlib.suppress(Exception, Stopping.Seen), Stopping():
        function()
        return False  # It ignores its arguments.
    others = (), (tensor,), (0,), (tensor, tensor), (tensor, 0), (float,), (tensor, max)
    for more in (*others, (torch.Tensor,), (tensor.untyped_storage(),), ((2,),)):
        with contextlib.suppress(Exception, Stopping.Seen), Stopping():
            if function(tensor, *more) is not NotImplemented:
                return True
    return False


def test_none_passes_the_mode_by():
    homes = torch._C.TensorBase, torch._C._VariableFunctions, torch._C._nn, torch._C._linalg
    homes += torch._C._special, torch._C._fft
    functions = {(home, name): getattr(home, name) for home in homes for name in dir(home)}
    operators = {
        k: f for k, f in functions.items() if callable(f) and torch_functions.is_an_operator(f)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = [name for (_, name), f in operators.items() if passes_the_mode_by(f, torch.ones(2))]
    assert len(operators) > 1500 and not found
