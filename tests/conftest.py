import pytest
from hypothesis import HealthCheck, settings

import qkernels as qk
from qkernels.core._runtime import set_tuning

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=30, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Outside matmul, the tiers between have no kernel that these lack.
ELEMENTWISE_BACKENDS = [name for name in qk.backends() if "_" not in name]
ELEMENTWISE_BACKENDS += [name for name in qk.backends() if name.startswith("avx512_")][:1]


@pytest.fixture(autouse=True)
def _restore_settings():
    backend, threads = qk.get_backend(), qk.get_num_threads()
    yield
    qk.set_backend(backend)
    qk.set_num_threads(threads)
    set_tuning()


@pytest.fixture(params=ELEMENTWISE_BACKENDS)
def backend(request):
    qk.set_backend(request.param)
    return request.param


@pytest.fixture(params=qk.backends())
def matmul_backend(request):
    qk.set_backend(request.param)
    return request.param
