"""Pickles written by 0.1.0 name functions and records by the private modules that held them then."""

import sys

MODULES_OF_0_1_0 = (
    "_convert", "_elementwise", "_matmul", "_pack_weights", "_qmul", "_qparams", "_quantize_weights", "_records",
    "_runtime", "_weights",
)  # fmt: skip


def give_public_homes(public: dict[str, object]) -> None:
    """Makes new pickles name only the package, and lets old ones find their objects there."""
    for value in public.values():
        value.__module__ = "qkernels"
    sys.modules |= {f"qkernels.{name}": sys.modules["qkernels"] for name in MODULES_OF_0_1_0}
