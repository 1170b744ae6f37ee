"""Measures the inputs of a model's layers, as Gram matrices."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from qkernels.core._interop import Array

MOST_GRAM_BYTES = 2 << 30  # at once. A model with more runs through the samples several times.

type Users = Sequence[nn.Module]  # the layers that multiply by one weight


def _run(model: nn.Module, sample: Any) -> None:
    if isinstance(sample, Mapping):
        model(**sample)
    elif isinstance(sample, tuple | list):
        model(*sample)
    else:
        model(sample)


def _measure(model: nn.Module, samples: list[Any], batch: Sequence[Users]) -> list[Array | None]:
    grams: list[Tensor | None] = [None] * len(batch)
    index_of = {layer: index for index, users in enumerate(batch) for layer in users}

    def add(layer: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        (x,) = (*arguments, *keywords.values())
        x = torch.cat(x.unbind()) if x.is_nested else x
        rows = x.reshape(-1, x.shape[-1]).float()
        gram = grams[index_of[layer]]
        grams[index_of[layer]] = rows.T @ rows if gram is None else gram.addmm_(rows.T, rows)

    with ExitStack() as restore, torch.no_grad():
        for module in model.modules():  # dropout must be off, and batch norms must not learn
            restore.callback(setattr, module, "training", module.training)
            module.training = False
        for layer in index_of:
            restore.enter_context(layer.register_forward_pre_hook(add, with_kwargs=True))
        for sample in samples:
            _run(model, sample)
    return [None if gram is None else gram.numpy() for gram in grams]


def gram_matrices(model: nn.Module, samples: list[Any], weights: Sequence[tuple[int, Users]]) -> Iterator[Array | None]:
    """One for each weight, which is given as its number of inputs and its users; None if no sample reaches it."""
    batch: list[Users] = []
    held = 0
    for inputs, users in weights:
        needed = 4 * inputs**2 if users else 0
        if batch and held + needed > MOST_GRAM_BYTES:
            yield from _measure(model, samples, batch)
            batch, held = [], 0
        batch.append(users)
        held += needed
    yield from _measure(model, samples, batch)
