"""Each example runs from the command line, with its defaults."""

from pathlib import Path

import numpy as np
import pytest
from support import output_of
from texts import SENTENCES

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_cluster():
    pytest.importorskip("distributed")
    assert "equal to one call: True" in output_of(EXAMPLES / "cluster.py")


@pytest.mark.models
def test_the_language_model():
    pytest.importorskip("transformers")
    shown = output_of(EXAMPLES / "language_model.py", "--prompt", "What is the capital of France?", "--tokens", 12)
    assert "Paris" in shown
    assert "tokens/s" in shown


@pytest.mark.models
def test_the_sentence_encoder(tmp_path):
    pytest.importorskip("transformers")
    output_of(EXAMPLES / "sentence_encoder.py", "--save", tmp_path / "vectors.npy")
    dog, puppy, prices = np.load(tmp_path / "vectors.npy")
    assert dog @ puppy > 0.5 > dog @ prices


@pytest.mark.models
def test_the_search(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "passages").write_text("\n".join(SENTENCES))
    shown = output_of(EXAMPLES / "search.py", "--passages", tmp_path / "passages", "--bits", 4, "how to bake a loaf")
    assert "Bread" in shown.splitlines()[1]
    assert float(shown.split()[-1]) > 0.9


@pytest.mark.models
def test_the_design_study(tmp_path):
    pytest.importorskip("matplotlib")
    pytest.importorskip("huggingface_hub")
    lines = output_of(EXAMPLES / "design_study.py", "--plot", tmp_path / "plot.png").splitlines()
    at_widest = {line[:24].strip(): float(line.split()[-1]) for line in lines if line.startswith("  ")}
    assert at_widest["wraps"] == at_widest["int, half_even"] < 0.02 < at_widest["int, trunc"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
