"""Every case of a suite, for qkernels and for each installed peer at its fastest correct way."""

import functools
import timeit

import pytest
from contenders import installed
from limits import least_seconds
from modes import correct_ways, make_copies
from suites import load_suite


def pytest_generate_tests(metafunc):
    suite = load_suite(metafunc.config.getoption("suite"))
    contenders = installed(suite.CONTENDERS)
    metafunc.parametrize(("case", "build"), list(suite.CASES.items()), ids=list(suite.CASES))
    metafunc.parametrize("contender", list(contenders.values()), ids=list(contenders))


prepared = functools.lru_cache(maxsize=1)(make_copies)


def test_case(benchmark, mode, case, build, contender):
    copies = prepared(build, mode)
    ways = correct_ways(contender, copies, mode, threads=1)
    assert ways or not contender.__name__.endswith("qkernels_")
    if not ways:
        pytest.skip("it cannot do this case")
    benchmark.group = ", ".join([case, *mode.describe()])
    fastest = min(ways, key=lambda way: timeit.timeit(way.run, number=2 * mode.copies))
    benchmark(fastest.run)
    if benchmark.stats and (least := least_seconds(copies[0].job, mode.copies)):
        benchmark.extra_info["share_of_limit"] = least / benchmark.stats["median"]
