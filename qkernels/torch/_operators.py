"""The operators through which torch.compile and autograd see the layers."""

from typing import Any, cast

import torch
from torch import Tensor

from qkernels.core._interop import to_array
from qkernels.torch._matrix import Compute, matrices


@torch.library.custom_op("qkernels::linear", mutates_args=(), device_types="cpu")
def linear(x: Tensor, bias: Tensor | None, matrix: int, out_features: int, compute: str) -> Tensor:
    biases = None if bias is None else to_array(bias, "bias")
    return matrices[matrix].multiply(x.detach(), biases, cast("Compute", compute))


@linear.register_fake
def _(x: Tensor, bias: Tensor | None, matrix: int, out_features: int, compute: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


@torch.library.custom_op("qkernels::columns", mutates_args=(), device_types="cpu")
def columns(indices: Tensor, matrix: int, length: int, dtype: torch.dtype) -> Tensor:
    return matrices[matrix].columns(indices, dtype)


@columns.register_fake
def _(indices: Tensor, matrix: int, length: int, dtype: torch.dtype) -> Tensor:
    return indices.new_empty((*indices.shape, length), dtype=dtype)


# torch.compile traces the backward pass of any forward pass that could have one. So the refusal is an operator, which
# raises only when it runs.
@torch.library.custom_op("qkernels::no_gradient", mutates_args=())
def _no_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise RuntimeError("a qkernels.torch.Linear has no gradient; train the float model, or name the layer in `skip`")


@_no_gradient.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.forms = [(list(x.shape), x.dtype) if isinstance(x, Tensor) else None for x in inputs]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return tuple(form and _no_gradient(gradient, *form) for form in ctx.forms)


linear.register_autograd(_backward, setup_context=_remember_inputs)
