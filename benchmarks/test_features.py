import pytest
from features import FEATURES
from threadpoolctl import threadpool_limits

CALLS = {(group, name): call for feature in FEATURES for group, calls in feature() for name, call in calls.items()}


@pytest.mark.parametrize(("group", "name"), CALLS)
def test_feature(benchmark, mode, group, name):
    if mode.describe():
        pytest.skip("--copies and --consume apply to the peers' cases only")
    benchmark.group = group
    with threadpool_limits(1):
        benchmark(CALLS[group, name])
