"""The examples in the docstrings and in the manual run, and print what they say."""

import doctest
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from support import output_of

import qkernels as qk

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
OPTIONAL_MODULES = ["gguf", "huggingface_hub", "torch", "transformers"]


def sections_with_examples():
    """An example may build on those before it, up to the last heading of the third level."""
    for name, path in sorted(PAGES.items()):
        for section in path.read_text("utf-8").split("\n### "):
            if examples := "\n".join(re.findall(r"```pycon\n(.*?)```", section, re.S)):
                marks = [pytest.mark.models] if re.search("huggingface_hub|from_pretrained", examples) else []
                yield pytest.param(examples, marks=marks, id=f"{name} {section.splitlines()[0].strip('# ')}")


def write_gguf(gguf, path):
    kind = gguf.GGMLQuantizationType.Q4_0
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("blk.0.attn_q.weight", gguf.quantize(np.ones((16, 64), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.filterwarnings("ignore:.*quantize_per_tensor.*deprecated")
@pytest.mark.parametrize("examples", list(sections_with_examples()))
def test_examples(examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    named = [name for name in OPTIONAL_MODULES if re.search(rf"\b{name}\.|(import|from) {name}\b", examples)]
    modules = {name: pytest.importorskip(name) for name in named}
    if "torch" in modules:
        __import__("qkernels.torch")
    if "gguf" in modules:
        write_gguf(modules["gguf"], "model.gguf")
    parsed = doctest.DocTestParser().get_doctest(examples, {"np": np, "qk": qk, "qkernels": qk, **modules}, "", None, 0)
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(parsed).failed


def test_the_reference_is_up_to_date_and_has_an_example_for_each_name():
    pytest.importorskip("torch")
    page = runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]()
    assert PAGES["reference.md"].read_text("utf-8") == page, "run docs/write_reference.py"
    assert all("```pycon" in entry for entry in page.split("\n### ")[1:])


@pytest.mark.parametrize("name", sorted(PAGES))
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./]*)#?([\w-]*)\)", PAGES[name].read_text("utf-8")):
        path = PAGES[name].parent / (target or name)
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_self_check():
    shown = output_of("-P", "-m", "qkernels")
    assert f"back end {qk.get_backend()}" in shown
    assert shown.count("equal") == 4
