"""The weights of a layer, which tied layers share, and their products with tensors."""

import ctypes
import itertools
import json
import weakref
from typing import Any, Literal, Self

import numpy as np
import torch

from qkernels.core._interop import Array, to_array
from qkernels.formats._record import from_record, to_record
from qkernels.ops._elementwise import binary
from qkernels.ops._matmul import multiply_in_team
from qkernels.weights._balance import balance_weights
from qkernels.weights._quantize_weights import quantize_weights
from qkernels.weights._weights import PackedWeights

type Compute = Literal["f32", "int16", "bf16", "int8"]

X_GROUP_SIZE = 32
BYTE_GROUP_SIZE = 128  # one scale for a whole column would nearly double a language model's error

# PyTorch's idle threads spin for milliseconds, on the cores that ours would need. So products run on those threads.
_START_TEAM = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_TEAM = ctypes.cast(_START_TEAM, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

# An operator takes only tensors and numbers, so it finds a matrix by its number.
matrices: weakref.WeakValueDictionary[int, Matrix] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Matrix:
    """Balanced and packed weights `(in, out)`."""

    def __init__(self, packed: PackedWeights, balance: Array) -> None:
        self.packed = packed
        self.balance = balance
        self.number = next(_numbers)
        matrices[self.number] = self

    @classmethod
    def quantize(cls, weights: torch.Tensor, bits: int, group_size: int | None, gram: Array | None = None) -> Self:
        balanced, balance = balance_weights(weights)
        gains = balance[0].astype(np.float64)
        importance = None if gram is None else gram * gains * gains[:, None]
        size = BYTE_GROUP_SIZE if group_size is None and bits == 8 else group_size
        packed = quantize_weights(balanced, bits=bits, group_size=size, symmetric=bits == 8, importance=importance)
        return cls(packed, balance)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles name this class, so it must stay here."""
        return type(self), (self.packed, self.balance)

    def multiply(self, x: torch.Tensor, bias: Array | None, compute: Compute) -> torch.Tensor:
        threads = torch.get_num_threads()
        if x.dtype is torch.float32:
            product = multiply_in_team(
                x.numpy(), self.packed, bias, self.balance, compute, X_GROUP_SIZE, None, threads, _TEAM
            )
            return torch.from_numpy(product)
        if x.dtype not in (torch.float16, torch.bfloat16):
            raise TypeError(f"x has dtype {x.dtype}; it must be float32, float16 or bfloat16")
        out = x.new_empty((*x.shape[:-1], self.packed.shape[1]))
        rows, results = to_array(x, "x"), to_array(out, "out")
        multiply_in_team(rows, self.packed, bias, self.balance, compute, X_GROUP_SIZE, results, threads, _TEAM)
        return out

    def columns(self, indices: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        chosen = to_array(indices, "input")
        if chosen.min(initial=0) < 0:
            raise IndexError(f"input holds {chosen.min()}; an embedding's indices must not be negative")
        values = self.packed.take(chosen)
        gains, means = self.balance
        return torch.from_numpy(binary("mul", values, gains, post_ops=[("add", means)], out=values)).to(dtype)

    def to_tensors(self) -> dict[str, torch.Tensor]:
        """The record that a pickle holds, in the only type that `torch.load` takes by default."""
        version, header, arrays = to_record(self.packed)
        description = np.frombuffer(json.dumps([version, header]).encode(), np.uint8)
        parts = arrays | {"header": description, "balance": self.balance}
        return {name: torch.tensor(array) for name, array in parts.items()}

    def load_tensors(self, tensors: dict[str, torch.Tensor]) -> None:
        arrays = {name: to_array(tensor, name) for name, tensor in tensors.items()}
        version, header = json.loads(arrays.pop("header").tobytes())
        balance = np.array(arrays.pop("balance"), np.float32)
        packed = from_record(version, header, arrays)
        if not isinstance(packed, PackedWeights) or (packed.shape, balance.shape) != (
            self.packed.shape,
            self.balance.shape,
        ):
            raise ValueError(f"the saved weights have shape {packed.shape}; this layer's have {self.packed.shape}")
        self.packed = packed
        self.balance = balance
