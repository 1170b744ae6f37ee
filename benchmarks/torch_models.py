"""Real PyTorch models: their speed and accuracy with `qkernels.torch.quantize`, beside float32 and `quantize_dynamic`.

python benchmarks/torch_models.py [--threads N]
"""

import argparse
import copy
import runpy
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

import qkernels as qk
import qkernels.torch

PARAGRAPHS = runpy.run_path(str(Path(__file__).parents[1] / "tests/texts.py"))["PARAGRAPHS"]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": transformers.AutoModel,
    "openai-community/gpt2": transformers.AutoModelForCausalLM,
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}
NEW_TOKENS = 16


def load(name: str) -> tuple[Any, Any]:
    return MODELS[name].from_pretrained(name, dtype=torch.float32), transformers.AutoTokenizer.from_pretrained(name)


def dynamically_quantized(model: Any) -> Any:
    """It ignores Conv1D, so those become Linear first."""
    model = copy.deepcopy(model)
    for owner in model.modules():
        for name, layer in owner.named_children():
            if isinstance(layer, Conv1D):
                linear = torch.nn.Linear(*layer.weight.shape)
                linear.weight.data, linear.bias.data = layer.weight.T.contiguous(), layer.bias
                setattr(owner, name, linear)
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, inplace=True)


def variants(model: Any) -> dict[str, Any]:
    ours = qkernels.torch.quantize(copy.deepcopy(model))
    return {"float32": model, "quantize_dynamic": dynamically_quantized(model), "qkernels": ours}


def outputs(model: Any, tokenizer: Any) -> torch.Tensor:
    """An embedding for each paragraph, or the logits after each token."""
    results = []
    for text in PARAGRAPHS:
        ids = tokenizer(text, return_tensors="pt").input_ids
        result = model(ids, labels=ids) if model.config.is_encoder_decoder else model(ids)
        results.append(result.logits[0] if model.can_generate() else result.last_hidden_state.mean(1))
    return torch.cat(results).double()


def error(model: Any, want: torch.Tensor, tokenizer: Any) -> str:
    got = outputs(model, tokenizer)
    if not model.can_generate():
        return f"cosine {torch.cosine_similarity(got, want).min():.5f}"
    return f"KL {torch.nn.functional.kl_div(got.log_softmax(1), want.softmax(1), reduction='batchmean'):.4f}"


def jobs(model: Any, tokenizer: Any) -> dict[str, Callable[[], Any]]:
    ids = tokenizer(" ".join(PARAGRAPHS), return_tensors="pt").input_ids[:, :128]
    if not model.can_generate():
        return {"16 tokens": lambda: model(ids[:, :16]), "8 x 128 tokens": lambda: model(ids.expand(8, -1))}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return {f"generate {NEW_TOKENS} after 128": lambda: model.generate(ids, do_sample=False, **lengths)}


def best_times(calls: list[Callable[[], Any]], rounds: int = 5, number: int = 1) -> list[float]:
    """They take turns, so that noise falls on all alike."""
    times = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def compare(name: str) -> None:
    model, tokenizer = load(name)
    want = outputs(model, tokenizer)
    _, theirs, ours = variants(model).values()
    print(f"{name}: {error(ours, want, tokenizer)}; quantize_dynamic has {error(theirs, want, tokenizer)}")
    every = [jobs(one, tokenizer) for one in (model, theirs, ours)]
    for job in every[0]:
        floats, dynamic, own = best_times([calls[job] for calls in every], rounds=3 if model.can_generate() else 7)
        print(f"  {job}: {1000 * own:.1f} ms, {floats / own:.2f}x float32, {dynamic / own:.2f}x quantize_dynamic")


def call_overhead() -> None:
    layer, x = torch.nn.Linear(64, 64), torch.ones(1, 64)
    ours = qkernels.torch.Linear.from_float(layer)
    floats, own = best_times([lambda: layer(x), lambda: ours(x)], rounds=20, number=1000)
    print(f"a 64 x 64 layer on one row: {1e6 * own:.1f} us; nn.Linear takes {1e6 * floats:.1f}")


def set_up(threads: int) -> None:
    torch.set_num_threads(threads)
    qk.set_num_threads(threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    set_up(parser.parse_args().threads)
    call_overhead()
    for name in MODELS:
        compare(name)


if __name__ == "__main__":
    main()
