"""The examples in docstrings, in the manual and in examples/ run, and print what they say."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest
from support import output_of

import qkernels as qk

ROOT = Path(__file__).parents[2]
FUNCTIONS = [getattr(qk, name) for name in qk.__all__ if name not in ("CpuInfo", "TraceRecord")]
FUNCTIONS += [qk.PackedWeights.dequantize, qk.PackedWeights.take, qk.PackedWeights.unpack]
FUNCTIONS += [qk.PackedFilters.dequantize, qk.PackedFilters.unpack]


def assert_examples_hold(text, name):
    examples = doctest.DocTestParser().get_doctest(text, {"np": np, "qk": qk}, name, None, 0)
    assert examples.examples
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples).failed


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_docstrings(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_examples_hold(function.__doc__, function.__name__)


@pytest.mark.parametrize(
    "page",
    [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if ">>>" in p.read_text("utf-8")],
    ids=lambda p: p.name,
)
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_examples_hold("\n".join(re.findall(r"```pycon\n(.*?)```", page.read_text("utf-8"), re.S)), page.name)


def test_the_self_check():
    shown = output_of("-P", "-m", "qkernels")
    assert f"back end {qk.get_backend()}" in shown
    assert shown.count("equal") == 4
