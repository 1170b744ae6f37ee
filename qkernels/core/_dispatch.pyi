from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

def intercepting(handler: Callable[..., Any] | None) -> AbstractContextManager[None]: ...
