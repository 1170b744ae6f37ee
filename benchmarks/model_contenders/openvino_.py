"""OpenVINO on the same ONNX files, compiled for fixed shapes at its default precision."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from contenders import Runner
from contenders.openvino_ import core

from .onnxruntime_ import bert_inputs


def runner(path: Path, feeds: dict[str, np.ndarray], threads: int) -> Runner:
    model = core.read_model(path)
    model.reshape({name: x.shape for name, x in feeds.items()})
    request = core.compile_model(
        model, "CPU", {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    ).create_infer_request()
    return Runner(
        partial(request.infer, feeds, share_inputs=True, share_outputs=True), lambda: request.get_output_tensor(0).data
    )


def encoder(job: Any, threads: int) -> Iterator[Runner]:
    for path in job.onnx:
        yield runner(path, bert_inputs(job.ids), threads)


def classifier(job: Any, threads: int) -> Iterator[Runner]:
    yield runner(job.path.with_name(f"qdq-{job.path.name}"), {"x": job.x}, threads)
