"""The project's own examples."""

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Runner

import qkernels as qk

sys.path.append(str(Path(__file__).parents[2] / "examples"))
set_threads = qk.set_num_threads


def language(job: Any, threads: int) -> Iterator[Runner]:
    model = importlib.import_module("language_model").Model(job.path, context=len(job.tokens))
    if job.start:
        model.logits(job.tokens[: job.start], 0)
    yield Runner(partial(model.logits, job.tokens[job.start :], job.start))


def encoder(job: Any, threads: int) -> Iterator[Runner]:
    run = partial(importlib.import_module("sentence_encoder").Encoder(job.folder).hidden_states, job.ids)
    want = job.expected()
    if np.linalg.norm(run() - want) > 0.1 * np.linalg.norm(want):
        raise ValueError("further than 0.1 from float32")
    yield Runner(run)


def classifier(job: Any, threads: int) -> Iterator[Runner]:
    yield Runner(partial(importlib.import_module("image_classifier").Network(job.path), job.x))
