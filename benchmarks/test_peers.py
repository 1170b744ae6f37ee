"""Every case, for qkernels and for each installed peer at its fastest correct way."""

import functools
import timeit

import pytest
from cases import CASES
from contenders import installed
from limits import least_seconds
from modes import correct_ways, make_copies

CONTENDERS = installed()


@functools.lru_cache(maxsize=1)
def prepared(case, mode):
    return make_copies(CASES[case], mode)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, mode, case, contender):
    copies = prepared(case, mode)
    ways = correct_ways(CONTENDERS[contender], copies, mode, threads=1)
    assert ways or contender != "qkernels"
    if not ways:
        pytest.skip("it cannot do this case")
    benchmark.group = ", ".join([case, *mode.describe()])
    fastest = min(ways, key=lambda way: timeit.timeit(way.run, number=2 * mode.copies))
    benchmark(fastest.run)
    if benchmark.stats:
        benchmark.extra_info["share_of_limit"] = least_seconds(copies[0].job, mode.copies) / benchmark.stats["median"]
