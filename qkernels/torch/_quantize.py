"""quantize: finds the layers that can be swapped without changing what the model means, and swaps them."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, cast

import torch
from torch import Tensor, nn

from qkernels.torch._calibration import gram_matrices
from qkernels.torch._layers import Embedding, Linear, check_compute
from qkernels.torch._matrix import Compute, Matrix
from qkernels.weights._pack_weights import check_bits_and_groups

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_HARMLESS_METHODS = ("__init__", "reset_parameters", "extra_repr", "__repr__", "__annotate_func__")


def _is_transposed(layer: nn.Module) -> bool:
    """Whether it is Hugging Face's Conv1D. If there is one, its package has been imported."""
    return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def _has_plain_class(layer: nn.Module) -> bool:
    """A subclass may only differ in how it starts and how it prints."""
    for kind in type(layer).__mro__:
        if kind in (nn.Linear, nn.Embedding) or (
            _is_transposed(layer) and kind.__module__ == "transformers.pytorch_utils"
        ):
            return True
        members = [value for name, value in vars(kind).items() if name not in _HARMLESS_METHODS]
        if any(callable(member) or isinstance(member, property) for member in members):
            return False
    return False


def _is_plain(layer: nn.Module) -> bool:
    """Whether the layer does just what its replacement would."""
    if not _has_plain_class(layer) or getattr(layer, "max_norm", None) is not None:
        return False
    own = vars(layer)
    has_hooks = any(value for name, value in own.items() if name.endswith("_hooks")) or "forward" in own
    has_more_state = layer._modules or layer._buffers or set(layer._parameters) - {"weight", "bias"}
    weight = layer._parameters.get("weight")
    is_float_matrix = type(weight) is nn.Parameter and weight.dtype in _FLOATS and weight.ndim == 2 and weight.numel()
    return bool(is_float_matrix and not has_hooks and not has_more_state)


def _input_by_output(layer: nn.Module) -> Tensor:
    weight = cast("Tensor", layer.weight).detach()
    return weight if _is_transposed(layer) else weight.T


def _find_layers(model: nn.Module, skip: list[str]) -> dict[str, list[nn.Module]]:
    """Under one of their names, the layers that share each weight. If one must stay, all do, so that they stay tied."""
    named = list(model.named_modules(remove_duplicate=False))
    staying = {module for name, module in named if any(fnmatchcase(name, pattern) for pattern in skip)}
    # This owner never calls its layer, and would dequantize the weight on every call.
    staying |= {module.out_proj for _, module in named if isinstance(module, nn.MultiheadAttention)}
    holders: dict[int, dict[nn.Module, str]] = defaultdict(dict)
    for name, module in named:
        for parameter in module.parameters(recurse=False):
            if parameter.ndim == 2:
                holders[id(parameter)].setdefault(module, name)
    return {
        next(iter(names.values())): list(names)
        for names in holders.values()
        if all(layer not in staying and _is_plain(layer) for layer in names)
        and len(set(map(_is_transposed, names))) == 1
    }


def _replacement(layer: nn.Module, matrix: Matrix, compute: Compute) -> nn.Module:
    if isinstance(layer, nn.Embedding):
        new: nn.Module = Embedding._replacing(layer, matrix)
    else:
        bias = cast("Tensor | None", layer.bias)
        new = Linear(matrix, bias, _input_by_output(layer).dtype, compute, _is_transposed(layer))
    # Its owner may read any attribute of the old layer, and also its `training`.
    vars(new).update(
        {name: value for name, value in vars(layer).items() if name == "training" or not hasattr(new, name)}
    )
    return new


def _as_samples(calibration: Iterable[Any]) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping):
        raise TypeError(
            f"calibration is a {type(calibration).__name__}; it must be a list or iterable of the model's inputs"
        )
    if not (samples := list(calibration)):
        raise ValueError("calibration is empty; it must have at least one input for the model")
    return samples


def quantize[Model: nn.Module](
    model: Model,
    *,
    bits: int = 8,
    group_size: int | None = None,
    compute: Compute = "int8",
    skip: Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
) -> Model:
    """Swap the model's Linear, Conv1D and Embedding layers for quantized ones, in place, and return it.

    `group_size` weights share a scale: by default 128 for 8 bits, and 32 for fewer. Layers whose names match a glob in
    `skip` stay in float, as do any that are more than a plain layer. `calibration` holds inputs for the model: each is
    a tensor, a tuple of arguments or a dict of them. They make weights of few bits more accurate. If anything fails,
    the model is left as it was.

    >>> qkernels.torch.quantize(torch.nn.Sequential(torch.nn.Linear(256, 2)))[0]
    QuantizedLinear(in_features=256, out_features=2, bias=True, bits=8, group_size=128, compute='int8')
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    check_bits_and_groups(bits, group_size)
    check_compute(compute)
    found = _find_layers(model, [skip] if isinstance(skip, str) else list(skip))
    grams: Iterable[Any] = [None] * len(found)
    if calibration is not None:
        users = [[layer for layer in tied if not isinstance(layer, nn.Embedding)] for tied in found.values()]
        inputs = [len(_input_by_output(tied[0])) for tied in found.values()]
        grams = gram_matrices(model, _as_samples(calibration), list(zip(inputs, users, strict=True)))

    replacements: dict[nn.Module | None, nn.Module] = {}
    for (name, tied), gram in zip(found.items(), grams, strict=True):
        try:
            matrix = Matrix.quantize(_input_by_output(tied[0]), bits, group_size, gram)
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot quantize {name or 'the model'}: {error}") from None
        replacements |= {layer: _replacement(layer, matrix, compute) for layer in tied}
    for owner in list(model.modules()):
        owner._modules |= {name: replacements[child] for name, child in owner._modules.items() if child in replacements}
    if model in replacements:  # it has no owner, so it becomes its replacement
        model.__dict__, model.__class__ = vars(replacements[model]), type(replacements[model])  # type: ignore[assignment]
    return model
