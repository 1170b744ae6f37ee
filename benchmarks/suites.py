"""The three sets of cases. Each module has CASES, and names the package of its CONTENDERS."""

import importlib
from types import ModuleType

SUITES = {"models": "models", "layers": "layers", "kernels": "cases"}


def load_suite(name: str) -> ModuleType:
    return importlib.import_module(SUITES[name])
