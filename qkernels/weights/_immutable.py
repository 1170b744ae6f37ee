"""What packed weights and packed filters have in common."""

from typing import NoReturn, Self


class Immutable:
    __slots__ = ()

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} are immutable")

    __delattr__ = __setattr__

    def __copy__(self, memo: object = None) -> Self:
        return self

    __deepcopy__ = __copy__

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        # Without this, NumPy would wrap the object in a 0-d array, and fail later in some obscure way.
        raise TypeError(
            f"{type(self).__name__} are not an array; dequantize() gives their values, and unpack() their codes"
        )
