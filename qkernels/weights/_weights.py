"""PackedWeights."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from qkernels.core._interop import Array
from qkernels.core._runtime import composite
from qkernels.ops._convert import reorder
from qkernels.weights._contents import Contents, as_float32, column_blocks
from qkernels.weights._fields import Factored
from qkernels.weights._immutable import Immutable
from qkernels.weights._sheets import Sheets


class PackedWeights(Immutable):
    """Quantized weights `(..., K, N)` in the layout that `matmul` reads.

    `pack_weights` and `quantize_weights` make them. They are immutable, and they pickle. `w[i]` is a view of one
    index along the first batch axis, and `w[..., start:stop]` is a copy of some columns.

    >>> w = qk.pack_weights(np.int8([[1, -2], [3, 4]]), [0.5, 2.0])
    >>> np.float32([1, 1]) @ w
    array([2., 4.], dtype=float32)
    >>> np.float32([1, 1]) @ w[..., 1:]
    array([4.], dtype=float32)
    """

    __slots__ = ("_contents", "_sheets")
    __array_ufunc__ = None  # makes `ndarray @ w` come to __rmatmul__

    _contents: Contents
    _sheets: Sheets  # those of the contents, which matmul reaches in one step
    __rmatmul__: Callable[[Any], Any]  # which the module of matmul supplies

    def __init__(self) -> None:
        raise TypeError("PackedWeights come from pack_weights, quantize_weights, load or an importer")

    @classmethod
    def _holding(cls, contents: Contents) -> Self:
        weights = object.__new__(cls)
        object.__setattr__(weights, "_contents", contents)
        object.__setattr__(weights, "_sheets", contents.sheets)
        return weights

    @property
    def shape(self) -> tuple[int, ...]:
        return self._contents.shape

    @property
    def bits(self) -> int:
        return self._contents.code_type.bits

    @property
    def group_size(self) -> int | None:
        return self._contents.group_size

    @property
    def nbytes(self) -> int:
        order = self._sheets.order
        return self._sheets.memory.nbytes + (0 if order is None else order.nbytes)

    def __getitem__(self, index: Any) -> PackedWeights:
        from qkernels.weights._columns import index_weights  # it makes weights, so it imports this module

        return index_weights(self, index)

    def __iter__(self) -> Iterator[PackedWeights]:
        if len(self.shape) == 2:
            raise TypeError(f"weights of shape {self.shape} have no batch axis to iterate over")
        return (self[i] for i in range(self.shape[0]))

    @composite
    def dequantize(self) -> Array:
        """The weights as float32 `(..., K, N)`.

        >>> qk.pack_weights(np.uint8([[8, 9]]), 0.5, 8, bits=4).dequantize()
        array([[0. , 0.5]], dtype=float32)
        """
        out = np.empty(self.shape, np.float32)
        for start, stop in column_blocks(self.shape[-2:]) if out.size else ():
            reorder(self._sheets.take(np.arange(start, stop)), out=out[..., start:stop].swapaxes(-1, -2))
        return out

    def take(self, columns: Any) -> Array:
        """The weights of some columns as float32 `(len(columns), K)`: an embedding lookup.

        >>> qk.pack_weights(np.int8([[1, 2], [3, 4]]), 0.5).take([1])
        array([[1., 2.]], dtype=float32)
        """
        return self._sheets.take(columns)

    @composite
    def unpack(self) -> dict[str, Any]:
        """The arguments with which `pack_weights` makes equal weights.

        >>> w = qk.quantize_weights(np.ones((64, 3)), bits=4)
        >>> qk.pack_weights(**w.unpack()) == w
        True
        """
        contents = self._contents
        stored = contents.parameters()
        parts = {
            "codes": contents.code_bits().view(contents.code_type.dtype),
            "scale": as_float32(stored["scale"]),
            "zero_point": stored["zero_point"][()],
            "bits": self.bits,
            "group_size": self.group_size,
            "offset": as_float32(stored["offset"]),
        }
        parts |= {name: stored[name].copy() for name in ("group_index", "codebook") if stored[name] is not None}
        if factored := {name: value for name, value in stored.items() if isinstance(value, Factored)}:
            parts["factored"] = factored
        return parts

    @composite
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PackedWeights):
            return NotImplemented
        return self._contents.key() == other._contents.key() and self._contents.has_same_values(other._contents)

    def __hash__(self) -> int:
        return hash(self._contents.key())

    def __repr__(self) -> str:
        contents = self._contents
        shapes = contents.field_shapes | ({} if contents.codebook is None else {"codebook": contents.codebook.shape})
        parameters = "".join(f", {name}{list(shape)}" for name, shape in shapes.items())
        codes = f"{contents.code_type.name}{list(self.shape)}"
        return f"<PackedWeights {codes}, group_size={self.group_size}{parameters}, {self.nbytes} bytes>"
