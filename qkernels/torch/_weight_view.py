"""What a layer gives as its `weight`."""

from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

CPU = torch.device("cpu")


class WeightView(torch.Tensor):
    """It has the shape and dtype of the float weight, and dequantizes only when something needs its values.

    Some models, such as T5, look at the dtype of a weight on every call.
    """

    layer: Any

    def __new__(cls, layer: Any) -> Self:
        view: Self = torch.Tensor._make_wrapper_subclass(cls, layer.weight_shape, dtype=layer.dtype, device=CPU)
        view.layer = layer
        return view

    def __init__(self, layer: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.layer.dequantize())

    def numpy(self, *, force: bool = False) -> Any:
        return self.layer.dequantize().numpy()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this turns off PyTorch's fused transformer layers, which would dequantize on every call."""
        if function is torch.Tensor.__setitem__ and isinstance(args[0], cls):
            raise RuntimeError("the weight of a quantized layer cannot be changed in place")
        return torch._C._disabled_torch_function_impl(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = tree_leaves([args[0], (kwargs or {}).get("out")]) if operator._schema.is_mutable else []
        if any(isinstance(tensor, cls) for tensor in written):
            raise RuntimeError("the weight of a quantized layer cannot be changed in place")
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].layer)
        args, kwargs = tree_map_only(cls, lambda view: view.layer.dequantize(), (args, kwargs or {}))
        return operator(*args, **kwargs)
