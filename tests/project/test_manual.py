"""The examples in docstrings, in the manual and in examples/ run, and print what they say."""

import doctest
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qkernels as qk

ROOT = Path(__file__).parents[2]
FUNCTIONS = [getattr(qk, name) for name in qk.__all__ if name not in ("CpuInfo", "TraceRecord")]
FUNCTIONS += [qk.PackedWeights.dequantize, qk.PackedWeights.take, qk.PackedWeights.unpack]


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


def output_of(*arguments):
    done = subprocess.run([sys.executable, "-P", *map(str, arguments)], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_self_check():
    shown = output_of("-m", "qkernels")
    assert f"back end {qk.get_backend()}" in shown
    assert shown.count("equal") == 4


def test_the_cluster_example():
    pytest.importorskip("distributed")
    assert "equal to one call: True" in output_of(ROOT / "examples/cluster.py")


def test_the_language_model_example(tmp_path):
    """On a tiny random model in a local folder."""
    for package in ("huggingface_hub", "tokenizers", "tqdm"):
        pytest.importorskip(package)
    rng = np.random.default_rng(0)
    shapes = {
        "self_attn.q_proj": (64, 64),
        "self_attn.k_proj": (32, 64),
        "self_attn.v_proj": (32, 64),
        "self_attn.o_proj": (64, 64),
    }
    shapes |= {"mlp.gate_proj": (96, 64), "mlp.up_proj": (96, 64), "mlp.down_proj": (64, 96)}
    shapes |= {"input_layernorm": 64, "post_attention_layernorm": 64}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()} | {"embed_tokens": (94, 64), "norm": 64}
    tensors = {f"model.{name}.weight": rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    pytest.importorskip("safetensors.numpy").save_file(tensors, tmp_path / "model.safetensors")
    config = {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "num_hidden_layers": 1,
        "hidden_size": 64,
        "eos_token_id": -1,
    }
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    bytes_as_tokens = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    characters = {"type": "BPE", "vocab": {chr(33 + i): i for i in range(92)} | {"Ġ": 92, "Ċ": 93}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(
        json.dumps(
            {"version": "1.0", "model": characters, "pre_tokenizer": bytes_as_tokens, "decoder": bytes_as_tokens}
        )
    )
    shown = output_of(ROOT / "examples/language_model.py", "--model", tmp_path, "--tokens", 8)
    assert "own 8 tokens" in shown
    assert float(shown.split()[-1]) < 0.01
