import pytest
from modes import Mode, add_options


def pytest_addoption(parser):
    add_options(parser.addoption)


@pytest.fixture
def mode(request):
    return Mode(request.config.getoption("copies"), request.config.getoption("consume"))
