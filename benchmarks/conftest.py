import pytest
from modes import Mode, add_options
from suites import SUITES


def pytest_addoption(parser):
    add_options(parser.addoption)
    parser.addoption("--suite", choices=list(SUITES), default="kernels", help="the cases of test_peers.py")


@pytest.fixture
def mode(request):
    return Mode(request.config.getoption("copies"), request.config.getoption("consume"))
