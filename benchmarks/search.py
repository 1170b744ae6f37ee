"""The top 10 among a million vectors, for a batch of queries, beside faiss's 8-bit scalar quantizer."""

import time
from collections.abc import Callable
from typing import Any

import faiss
import numpy as np

import qkernels as qk

VECTORS, WIDTH, QUERIES, TOP, CLUSTERS = 1_000_000, 384, 100, 10, 1000


def draw(rng: np.random.Generator, centres: np.ndarray, count: int) -> np.ndarray:
    vectors = rng.standard_normal((count, WIDTH), np.float32)
    vectors += centres[rng.integers(CLUSTERS, size=count)]
    return qk.rms_norm(vectors, out=vectors)


def prepare() -> tuple[dict[str, Callable[[], Any]], np.ndarray]:
    """The searches by name, and the true neighbours."""
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((CLUSTERS, WIDTH), np.float32)
    vectors, queries = draw(rng, centres, VECTORS), draw(rng, centres, QUERIES)
    true = np.argpartition(-queries @ vectors.T, TOP)[:, :TOP]
    index = faiss.IndexScalarQuantizer(WIDTH, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
    index.train(vectors)
    index.add(vectors)
    columns = qk.quantize_weights(vectors.T, symmetric=True)
    faiss.omp_set_num_threads(1)
    qk.set_num_threads(1)
    searches = {
        "faiss SQ8": lambda: index.search(queries, TOP),
        "int8": lambda: qk.matmul_top_k(queries, columns, TOP, compute="int8", x_group_size=None),
        "int16": lambda: qk.matmul_top_k(queries, columns, TOP, compute="int16"),
    }
    return searches, true


def main() -> None:
    searches, true = prepare()
    for name, search in searches.items():
        start = time.perf_counter()
        _, found = search()
        seconds = time.perf_counter() - start
        print(f"{name}: {seconds:.3f} s, recall {(found[:, :, None] == true[:, None, :]).any(1).mean():.3f}")


if __name__ == "__main__":
    main()
