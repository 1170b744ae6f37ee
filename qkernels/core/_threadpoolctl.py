"""Lets threadpoolctl see and limit the pool, as the user API "qkernels"."""

import sys

from threadpoolctl import LibController, register

from qkernels.core._runtime import MOST_THREADS, get_num_threads, set_num_threads


class Controller(LibController):  # type: ignore[misc]
    user_api = internal_api = "qkernels"
    filename_prefixes = ("_runtime",)
    check_symbols = ("qkernels_thread_pool",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MOST_THREADS))

    def get_version(self) -> str:
        return str(sys.modules["qkernels"].__version__)


register(Controller)
