from qkernels.core._types import Array

PANEL: int
OCTET: int

class Panels:
    def __init__(
        self,
        shape: tuple[int, ...],
        bits: int,
        group_size: int,
        codes: Array,
        scale: Array,
        zero_point: Array | None,
        offset: Array | None,
        zero_bias: int,
        near_zeros: bool,
        column_scales: Array | None,
        order: Array | None,
    ) -> None: ...
