"""PyTorch's deprecated quantized tensors."""

from typing import Any

import numpy as np


def _as_codes(zero_point: Any, dtype: np.dtype[Any]) -> Any:
    """PyTorch allows zero points that are no code: fractions, and per channel also values outside the type."""
    values = np.asarray(zero_point, np.float64)
    limits = np.iinfo(dtype)
    is_code = (values == np.rint(values)) & (values >= limits.min) & (values <= limits.max)
    if not is_code.all():
        raise ValueError(
            f"tensor has the zero point {values[~is_code][0]:g}; zero points must be whole numbers that fit {dtype}. "
            "Use tensor.dequantize(), or give pack_weights the codes with offset=-zero_point * scale"
        )
    return values.astype(dtype)[()]


def from_torch(tensor: Any) -> dict[str, Any]:
    """The codes and parameters of a qint8, quint8 or qint32 tensor, as arguments for `dequantize`.

    >>> parts = qk.from_torch(torch.quantize_per_tensor(torch.ones(2), 0.5, 3, torch.quint8))
    >>> parts["q"], qk.dequantize(**parts)
    (array([5, 5], dtype=uint8), array([1., 1.], dtype=float32))
    """
    if not getattr(tensor, "is_quantized", False):
        raise TypeError(
            f"tensor is a {type(tensor).__name__} that is not quantized; it must be a quantized torch tensor"
        )
    if str(tensor.dtype) not in ("torch.qint8", "torch.quint8", "torch.qint32"):
        raise TypeError(f"tensor has dtype {tensor.dtype}; it must be qint8, quint8 or qint32")
    codes, scheme = tensor.int_repr().numpy(), str(tensor.qscheme())
    if scheme == "torch.per_tensor_affine":
        scale, zero_point, axis = tensor.q_scale(), tensor.q_zero_point(), None
    elif scheme in ("torch.per_channel_affine", "torch.per_channel_affine_float_qparams"):
        scale, zero_point = tensor.q_per_channel_scales().numpy(), tensor.q_per_channel_zero_points().numpy()
        axis = tensor.q_per_channel_axis()
    else:
        raise ValueError(f"tensor has the scheme {scheme}; it must be per_tensor_affine or per_channel_affine")
    return {"q": codes, "scale": np.float32(scale), "zero_point": _as_codes(zero_point, codes.dtype), "axis": axis}
