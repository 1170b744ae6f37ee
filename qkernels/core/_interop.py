"""Turns what people pass into ndarrays and dtypes. Plain ndarrays never come here."""

import sys
from collections.abc import Buffer
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

type Array = NDArray[Any]

PART_BYTES = ("int4", "uint4", "int2", "uint2")
SMALL_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "float8_e8m0fnu")
ML_DTYPES = ("bfloat16", *PART_BYTES, *SMALL_FLOATS)

# This lets us read a bfloat16 tensor where ml_dtypes is not installed.
BFLOAT16_BITS = np.dtype([("bfloat16", np.uint16)])


def named_dtype(name: str) -> np.dtype[Any]:
    if name not in ML_DTYPES:
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(
            f"an array of {name} needs the ml_dtypes package; install it, or ask for another dtype"
        ) from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def to_dtype(spelling: Any, name: str) -> np.dtype[Any]:
    if type(spelling).__module__ == "torch":
        spelling = str(spelling).removeprefix("torch.")
    if isinstance(spelling, str) and spelling in ML_DTYPES:
        return named_dtype(spelling)
    try:
        dtype: np.dtype[Any] = np.dtype(spelling)
    except TypeError, ValueError, SyntaxError:
        raise TypeError(f"{name} is {spelling!r}; it must be a dtype, such as 'int8' or np.float32") from None
    return dtype


def _is_tensor(x: object) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array_like(x: object) -> bool:
    """Whether it is an array or a tensor of any library, as opposed to a number or a list."""
    return hasattr(type(x), "__array__") or hasattr(type(x), "__dlpack__")


@cache
def _dtype_that_numpy_lacks(torch_dtype: Any) -> np.dtype[Any] | None:
    name = str(torch_dtype).removeprefix("torch.")
    if name == "bfloat16":
        return BFLOAT16_BITS
    return named_dtype(name) if name in ML_DTYPES else None


def _tensor_view(tensor: Any, name: str) -> Array:
    if tensor.is_quantized:
        raise TypeError(f"{name} is a quantized tensor; qkernels.from_torch gives its codes and parameters")
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    dtype = _dtype_that_numpy_lacks(tensor.dtype)
    try:
        if dtype is None:
            return cast("Array", tensor.numpy())
        return cast("Array", tensor.view(torch.int16 if dtype.itemsize == 2 else torch.uint8).numpy()).view(dtype)
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be a dense CPU tensor of a supported dtype: {error}") from None


def _from_dlpack(x: Any, name: str) -> Array:
    with suppress(ImportError):
        import ml_dtypes  # noqa: F401  # it teaches NumPy DLPack's bfloat16
    try:
        return np.from_dlpack(x)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(
            f"{name} is a DLPack object that NumPy cannot read: {error} It must be on the CPU, and bfloat16 needs the "
            "ml_dtypes package"
        ) from None


def distinct_values(array: Array) -> Array:
    """A view without the repeats of broadcasting, which can take hours to scan although they use no memory."""
    if array.flags.forc:
        return array
    once = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    start, end = byte_bounds(once)
    # Sliding windows repeat elements too. If there are too many, a copy fails at once, where a scan would go on.
    overlaps_itself = once.nbytes > end - start
    return once.copy() if overlaps_itself else once


def to_array(x: Any, name: str) -> Array:
    """Shares memory with `x` wherever it has any."""
    if isinstance(x, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled(value)")
    if _is_tensor(x):
        return _tensor_view(x, name)
    if hasattr(x, "__dlpack__") and not hasattr(x, "__array__"):
        return _from_dlpack(x, name)
    try:
        array = np.asarray(memoryview(x) if isinstance(x, bytes) else x)
    except ValueError as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.dtype == object and array.size and all(isinstance(value, int) for value in array.ravel()):
        raise OverflowError(f"{name} holds {max(array.ravel(), key=abs)}; integers must fit int32")
    return array


def _own_memory(out: Any) -> Array:
    """Through DLPack or the buffer protocol. `__array__` does not promise to share memory."""
    if hasattr(out, "__dlpack__"):
        return _from_dlpack(out, "out")
    if isinstance(out, Buffer):
        return np.asarray(memoryview(out))
    raise TypeError(f"out is a {type(out).__name__}; it must be a writable array, tensor or buffer")


def to_writable_array(out: Any) -> Array:
    if _is_tensor(out) and out.requires_grad:
        raise ValueError("out is a tensor that requires grad; pass out.detach()")
    if isinstance(out, np.ndarray) or _is_tensor(out):
        return to_array(out, "out")
    array = _own_memory(out)
    # Two copies that are alive at once cannot have the same address.
    if array.size and array.ctypes.data != _own_memory(out).ctypes.data:
        raise TypeError(
            f"out is a {type(out).__name__}, which hands out copies of its memory; the result would be lost"
        )
    return array


def announce_write(out: Any) -> None:
    """Lets autograd refuse a backward pass that needs what a tensor held before."""
    if _is_tensor(out):
        sys.modules["torch"].autograd.graph.increment_version(out)


def is_python_integers(x: Any) -> bool:
    """Whether `x` is an int or a nest of sequences of them: integers that have no dtype."""
    if isinstance(x, list | tuple):
        return all(map(is_python_integers, x))
    return isinstance(x, int | range)


def to_codes(x: Any, name: str, preferred: tuple[str, ...] = ("int8", "uint8"), including: int = 0) -> Array:
    """As `to_array`, but Python integers, which have no dtype, take the first preferred one that holds them."""
    array = to_array(x, name)
    if not isinstance(x, int | list | tuple | range) or array.dtype != np.int64:
        return array
    low, high = array.min(initial=including), array.max(initial=including)
    for dtype in preferred:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return array.astype(dtype)
    raise ValueError(f"{name} needs the range {low} to {high}; it must fit int8 or uint8")
