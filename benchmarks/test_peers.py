"""Every case, for qkernels and for each installed peer at its fastest correct way."""

import functools
import timeit

import pytest
from cases import CASES
from contenders import correct_runners, installed
from limits import least_seconds

CONTENDERS = installed()


@functools.lru_cache(maxsize=1)
def prepared(case):
    job = CASES[case]()
    return job, job.expected()


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES)
def test_case(benchmark, case, contender):
    job, want = prepared(case)
    runners = correct_runners(CONTENDERS[contender], job, want, threads=1)
    assert runners or contender != "qkernels"
    if not runners:
        pytest.skip("it cannot do this case")
    benchmark.group = case
    benchmark(min((runner.run for runner in runners), key=lambda run: timeit.timeit(run, number=2)))
    if benchmark.stats:
        benchmark.extra_info["share_of_limit"] = least_seconds(job) / benchmark.stats["median"]
