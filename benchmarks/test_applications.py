"""The timings of torch_models.py, choices.py and search.py. They need the `peers` extra."""

import functools

import pytest
from threadpoolctl import threadpool_limits

torch_models = pytest.importorskip("torch_models")
choices = pytest.importorskip("choices")
search = pytest.importorskip("search")

SETTINGS = [(*form, "int8") for form in choices.FORMATS] + [(8, 128, compute) for compute in choices.COMPUTES[:-1]]

prepared_search = functools.cache(search.prepare)


@pytest.fixture(autouse=True)
def _one_thread():
    torch_models.set_up(threads=1)
    with threadpool_limits(1):
        yield


@functools.lru_cache(maxsize=1)
def jobs_by_variant(name):
    model, tokenizer = torch_models.load(name)
    return {variant: torch_models.jobs(one, tokenizer) for variant, one in torch_models.variants(model).items()}


@pytest.mark.parametrize("variant", ["float32", "quantize_dynamic", "qkernels"])
@pytest.mark.parametrize("name", torch_models.MODELS, scope="module")
def test_torch_model(benchmark, name, variant):
    *_, (job, call) = jobs_by_variant(name)[variant].items()
    benchmark.group = f"{name}, {job}"
    benchmark(call)


@pytest.mark.parametrize("rows", choices.ROWS)
@pytest.mark.parametrize("setting", [None, *SETTINGS], ids=lambda setting: str(setting or "numpy"))
def test_choice(benchmark, setting, rows):
    benchmark.group = f"choices, {rows} rows"
    benchmark((choices.products(*setting) if setting else choices.numpy_products())[rows])


@pytest.mark.parametrize("name", ["faiss SQ8", "int8", "int16"])
def test_search(benchmark, name):
    benchmark.group = "search"
    benchmark(prepared_search()[0][name])
