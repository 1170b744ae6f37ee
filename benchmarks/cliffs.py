"""Times seeded random calls of every function, and lists those furthest from the machine's limit."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import limits
import numpy as np
from draws import Draw
from layer_draws import LayerDrawer

import qkernels as qk

FAMILIES = ["chain", "quantized", "conversion", "number_format", "weights", "float_weights", "search", "rows"]
FAMILIES += ["attention", "conv", "pool", "expression", *(["pytorch"] if find_spec("torch") else [])]
CALL_SECONDS = 0.3e-6  # about what np.add takes for a few elements


def distance(draw: Draw, with_out: bool) -> tuple[float, float]:
    """The time over the least possible, and the time. Without `out`, NumPy's allocation counts as unavoidable."""
    result = draw.call()
    read = sum(x.nbytes for x in draw.inputs)
    written = sum(getattr(part, "nbytes", 0) for part in (result if isinstance(result, tuple) else [result]))
    call = partial(draw.call, out=result) if with_out and draw.takes_out else draw.call

    def seconds(function: Callable[[], Any]) -> float:
        number = max(1, int(0.002 / timeit.timeit(function, number=1)))
        return min(timeit.repeat(function, number=number, repeat=3)) / number

    least = max(limits.seconds_to_move(read, written), draw.arithmetic_seconds)
    if call is draw.call:
        least = max(least, seconds(lambda: np.ones(written, np.uint8)))
    spent = seconds(call)
    return spent / (least + CALL_SECONDS * len(draw.inputs)), spent


def find(seed: int, draws: int, most: float, with_out: bool, show: int, family: str | None = None) -> str:
    qk.set_num_threads(1)

    def measure(index: int) -> tuple[float, float, int, str]:
        drawer = LayerDrawer(seed, index, most)
        draw = getattr(drawer, family or drawer.pick(FAMILIES))()
        return (*distance(draw, with_out), index, draw.text)

    found = sorted(map(measure, range(draws)), reverse=True)
    # The worst are timed again, since a busy moment of the machine also puts a draw among them.
    found[: 3 * show] = [min(row, measure(row[2])) for row in found[: 3 * show]]
    median, high, worst = np.percentile([row[0] for row in found], [50, 95, 100])
    lines = [
        f"{ratio:6.1f}x {spent * 1e6:10.1f} us  #{index} {text}"
        for ratio, spent, index, text in sorted(found)[::-1][:show]
    ]
    return "\n".join(
        [
            f"{draws} draws of seed {seed}, time / limit: median {median:.1f}, 95% {high:.1f}, worst {worst:.1f}",
            *lines,
        ]
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=300)
    parser.add_argument("--most", type=float, default=1e8, help="elements")
    parser.add_argument("--allocate", action="store_true", help="call without out=")
    parser.add_argument("--show", type=int, default=20)
    parser.add_argument("--family", choices=FAMILIES)
    args = parser.parse_args()
    print(find(args.seed, args.draws, args.most, not args.allocate, args.show, args.family))
