"""Writes reference.md from the docstrings: python docs/write_reference.py"""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import qkernels as qk
import qkernels.torch

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 100  # of a signature
SECTIONS = {
    "Elementwise": "binary unary select ele_qmul ele_qadd ele_qsub fuse",
    "Conversion": "choose_qparams quantize dequantize fake_quantize reorder requantize quantize_multiplier",
    "Rows and attention": "reduce softmax rms_norm layer_norm rope attention",
    "Weights and products": "quantize_weights pack_weights balance_weights concatenate PackedWeights "
    "PackedWeights.dequantize PackedWeights.take PackedWeights.unpack matmul matmul_top_k",
    "Images": "quantize_filters pack_filters PackedFilters PackedFilters.dequantize PackedFilters.unpack conv pool",
    "Files and other formats": "save load load_checkpoint from_gguf from_gptq from_awq from_matmul_nbits from_torch",
    "PyTorch": "torch.quantize torch.Linear torch.Embedding",
    "Runtime": "cpuinfo CpuInfo backends get_backend set_backend get_num_threads set_num_threads trace TraceRecord",
}
INTRODUCTION = """# Reference

`docs/write_reference.py` writes this page from the docstrings. The [guide](api.md) has the rules that the functions
share. The examples assume `import numpy as np, qkernels as qk`, and an import of any other module that they name."""


def spell_default(value: object) -> str:
    if isinstance(value, type):
        return f"np.{value.__name__}"
    return getattr(value, "__name__", repr(value))


def signature_of(name: str, function: Any) -> str:
    """Without annotations, which the compiled functions lack."""
    parts = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        if parameter.default is not parameter.empty:
            parts.append(f"{parameter.name}={spell_default(parameter.default)}")
        elif parameter.name != "self":
            parts.append(parameter.name)
    return textwrap.fill(f"{name}({', '.join(parts)})", WIDTH, subsequent_indent=" " * (len(name) + 1))


def entry(name: str) -> str:
    public: Any = qk
    for part in name.split("."):
        public = getattr(public, part)
    paragraphs = [f"### {name}"]
    is_made_by_functions = isinstance(public, type) and not issubclass(public, tuple)
    if not is_made_by_functions:
        paragraphs.append(f"```python\n{signature_of(name, public)}\n```")
    paragraphs.append(re.sub(r"^>>> .*", "```pycon\n\\g<0>\n```", inspect.cleandoc(public.__doc__), flags=re.M | re.S))
    return "\n\n".join(paragraphs)


def page() -> str:
    names = {title: listed.split() for title, listed in SECTIONS.items()}
    missing = {*qk.__all__, *(f"torch.{name}" for name in qkernels.torch.__all__)}.difference(*names.values())
    if missing:
        raise ValueError(f"add {sorted(missing)} to SECTIONS")
    contents = ["| topic | names |", "|---|---|"]
    entries = []
    for title, members in names.items():
        links = (f"[{name}](#{name.lower().replace('.', '')})" for name in members)
        contents.append(f"| {title} | {', '.join(links)} |")
        entries += [f"## {title}", *map(entry, members)]
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *entries]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
