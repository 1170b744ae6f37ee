"""PyTorch's deprecated quantized tensors."""

from typing import Any

import numpy as np


def from_torch(tensor: Any) -> dict[str, Any]:
    """The codes and parameters of a qint8, quint8 or qint32 tensor, as arguments for `dequantize`.

    >>> parts = qk.from_torch(torch.quantize_per_tensor(torch.ones(2), 0.5, 3, torch.quint8))  # doctest: +SKIP
    >>> parts["q"], qk.dequantize(**parts)  # doctest: +SKIP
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
    elif scheme == "torch.per_channel_affine":
        scale, zero_point = tensor.q_per_channel_scales().numpy(), tensor.q_per_channel_zero_points().numpy()
        axis = tensor.q_per_channel_axis()
    else:
        raise ValueError(f"tensor has the scheme {scheme}; it must be per_tensor_affine or per_channel_affine")
    return {"q": codes, "scale": np.float32(scale), "zero_point": codes.dtype.type(zero_point), "axis": axis}
