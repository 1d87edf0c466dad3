"""What torch calls have in common if they have the same `Signature`, at one root of the tape."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .entries import Call, Context, Ref
from .pending import Pending, Unusual, constant_token
from .signatures import Form


def of_a_pending_call(call: Call, pending: Pending) -> Hashable:
    refs = enumerate(dict.fromkeys(call.refs))
    forms = {id(ref): (pending.entry.form_of(ref, pending.externals), at) for at, ref in refs}
    return _key(call.function, call.context, call.args, call.kwargs, forms)


def of_a_real_call(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[Tensor],
    pending: Pending,
) -> Hashable:
    """It raises `Unusual` for a call that could not be pending."""
    forms: dict[int, Hashable] = {}
    for tensor in tensors:
        if type(tensor) is not Tensor and type(tensor) is not nn.Parameter:
            raise Unusual
        pending.form_token(tensor)
        forms.setdefault(id(tensor), (Form.of(tensor), len(forms)))
    return _key(function, Context.now(), args, kwargs, forms)


def _key(
    function: Any,
    context: Context,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    forms: Mapping[int, Hashable],
) -> Hashable:
    """`forms` has what stands for each tensor or ref, by its id."""
    return function, context, _token((*args, *kwargs.values()), forms), *kwargs


def _token(value: Any, forms: Mapping[int, Hashable]) -> Hashable:
    kind: Any = type(value)
    if kind is tuple or kind is list:
        return kind, *[_token(each, forms) for each in value]
    if kind is slice:
        return kind, *map(constant_token, (value.start, value.stop, value.step))
    if kind is Ref or kind is Tensor or kind is nn.Parameter:
        return forms[id(value)]
    return kind if kind is torch.Generator else constant_token(value)
