"""The quantized layers."""

from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from qkernels.core._interop import Array, to_array
from qkernels.torch import _operators
from qkernels.torch._matrix import Compute, Matrix
from qkernels.torch._weight_view import WeightView


def check_compute(compute: Any) -> None:
    if compute not in get_args(Compute.__value__):
        raise ValueError(f"compute is {compute!r}; it must be one of {', '.join(get_args(Compute.__value__))}")


def key_of(prefix: str, part: str) -> str:
    """The header takes the float weight's key, so that a float layer refuses the state and is not left random."""
    return f"{prefix}weight" if part == "header" else f"{prefix}weight_{part}"


def part_of(prefix: str, key: str) -> str:
    """The inverse of `key_of`."""
    return "header" if key == key_of(prefix, "header") else key.removeprefix(f"{prefix}weight_")


class _Layer(nn.Module):
    """`is_transposed` says that the float weight was `(in, out)`, as that of Hugging Face's Conv1D is."""

    _marker: Tensor

    def __init__(self, matrix: Matrix, dtype: torch.dtype, is_transposed: bool = False) -> None:
        super().__init__()
        self._matrix = matrix
        self._is_transposed = is_transposed
        self._inputs, self._outputs = matrix.packed.shape
        self.register_buffer("_marker", torch.empty(0, dtype=dtype), persistent=False)  # it follows `model.to(dtype)`

    @property
    def dtype(self) -> torch.dtype:
        return self._marker.dtype

    @property
    def weight_shape(self) -> tuple[int, int]:
        return (self._inputs, self._outputs) if self._is_transposed else (self._outputs, self._inputs)

    def dequantize(self) -> Tensor:
        """The float weight that the codes stand for."""
        rows: Tensor = _operators.columns(torch.arange(self._outputs), self._matrix.number, self._inputs, self.dtype)
        return rows.T if self._is_transposed else rows

    @property
    def weight(self) -> Tensor:
        return self.dequantize() if torch.compiler.is_compiling() else WeightView(self)

    @weight.setter
    def weight(self, tied: Any) -> None:
        if not isinstance(tied, WeightView) or tied.layer._matrix.packed.shape != self._matrix.packed.shape:
            raise AttributeError("the weight of a quantized layer can only be tied to that of another of its shape")
        self._matrix = tied.layer._matrix

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination |= {key_of(prefix, name): tensor for name, tensor in self._matrix.to_tensors().items()}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _, _, missing, _, errors = arguments
        start = f"{prefix}weight"
        own = {part_of(prefix, key): value for key, value in state.items() if key.startswith(start)}
        if absent := [key_of(prefix, name) for name in ("header", "balance") if name not in own]:
            missing += absent
        else:
            try:
                self._matrix.load_tensors(own)
            except ValueError as error:
                errors.append(f"In {prefix}weight, {error}.")
        others = {key: value for key, value in state.items() if not key.startswith(start)}
        super()._load_from_state_dict(others, prefix, *arguments)

    def _describe_codes(self) -> str:
        return f"bits={self._matrix.packed.bits}, group_size={self._matrix.packed.group_size}"


class Linear(_Layer):
    """As `nn.Linear`, with packed weights and no gradient. `quantize` and `from_float` make it.

    >>> layer = qkernels.torch.Linear.from_float(torch.nn.Linear(64, 8), bits=4)
    >>> layer(torch.ones(3, 64)).shape
    torch.Size([3, 8])
    """

    bias: nn.Parameter | None

    def __init__(
        self, matrix: Matrix, bias: Tensor | None, dtype: torch.dtype, compute: Compute, is_transposed: bool = False
    ) -> None:
        check_compute(compute)
        super().__init__(matrix, dtype, is_transposed)
        self.in_features, self.out_features = matrix.packed.shape
        self.compute = compute
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach(), requires_grad=False))
        self._bias_view: tuple[int, Array | None] = (0, None)

    @classmethod
    def from_float(
        cls, layer: nn.Linear, *, bits: int = 8, group_size: int | None = None, compute: Compute = "int8"
    ) -> Self:
        return cls(Matrix.quantize(layer.weight.T, bits, group_size), layer.bias, layer.weight.dtype, compute)

    def forward(self, input: Tensor) -> Tensor:
        # The dispatcher takes longer than a small product, so only those who must see the call go through it.
        bias = self._parameters["bias"]
        is_watched = torch.compiler.is_compiling() or type(input) is not Tensor or torch._C._get_tracing_state()
        if is_watched or input.requires_grad or (bias is not None and bias.requires_grad and torch.is_grad_enabled()):
            return _operators.linear(input, bias, self._matrix.number, self.out_features, self.compute)  # type: ignore[no-any-return]
        if bias is None:
            return self._matrix.multiply(input, None, self.compute)
        if bias.data_ptr() != self._bias_view[0]:
            self._bias_view = (bias.data_ptr(), to_array(bias, "bias"))
        return self._matrix.multiply(input, self._bias_view[1], self.compute)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_bias_view": (0, None)}  # type: ignore[no-any-return,no-untyped-call]

    def _get_name(self) -> str:
        return "QuantizedLinear"

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{features}, {self._describe_codes()}, compute={self.compute!r}"


class Embedding(_Layer):
    """As `nn.Embedding`, with packed weights and no gradient. `quantize` and `from_float` make it.

    >>> table = qkernels.torch.Embedding.from_float(torch.nn.Embedding(100, 64))
    >>> table(torch.tensor([[5, 7]])).shape
    torch.Size([1, 2, 64])
    """

    def __init__(self, matrix: Matrix, dtype: torch.dtype, padding_idx: int | None = None) -> None:
        super().__init__(matrix, dtype)
        self.embedding_dim, self.num_embeddings = matrix.packed.shape
        self.padding_idx = padding_idx
        self._zero_index: int | None = None  # of the padding vector, if it is all zeros

    @classmethod
    def from_float(cls, layer: nn.Embedding, *, bits: int = 8, group_size: int | None = None) -> Self:
        return cls._replacing(layer, Matrix.quantize(layer.weight.T, bits, group_size))

    @classmethod
    def _replacing(cls, layer: nn.Embedding, matrix: Matrix) -> Self:
        table = cls(matrix, layer.weight.dtype, layer.padding_idx)
        if layer.padding_idx is not None and not layer.weight[layer.padding_idx].any():
            table._zero_index = layer.padding_idx
        return table

    def forward(self, input: Tensor) -> Tensor:
        vectors: Tensor = _operators.columns(input, self._matrix.number, self.embedding_dim, self.dtype)
        if self._zero_index is not None:  # models rely on that, and rounding would not keep it
            return vectors.masked_fill(input.eq(self._zero_index).unsqueeze(-1), 0)
        return vectors

    def get_extra_state(self) -> Tensor:
        """Whether the padding vector is zero belongs to the weights, so it is saved with them."""
        return torch.tensor(self._zero_index is not None)

    def set_extra_state(self, is_padding_zero: Tensor) -> None:
        self._zero_index = self.padding_idx if is_padding_zero else None

    def _get_name(self) -> str:
        return "QuantizedEmbedding"

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._describe_codes()}"
