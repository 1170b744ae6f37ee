"""Semantic search over compressed embeddings, with its recall against float32.

python examples/search.py [--bits 8|4] [--passages FILE] [QUERY ...]
"""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from hub import find_model, find_tokenizer
from numpy.typing import NDArray
from sentence_encoder import Encoder

import qkernels as qk

type Array = NDArray[Any]

BATCH = 32
MOST_TOKENS = 128


class Index:
    """Each vector is a column of packed weights, so a search is one product."""

    def __init__(self, vectors: Array, bits: int = 8) -> None:
        # What all vectors share adds the same to every score, so it is left out and costs no precision.
        self.columns = qk.quantize_weights((vectors - vectors.mean(0)).T, bits=bits, symmetric=True)

    def search(self, queries: Array, count: int) -> Array:
        return qk.matmul_top_k(queries, self.columns, count, compute="int8", x_group_size=None)[1]


def recall(found: Array, true: Array) -> float:
    """The share of the true neighbours that were found."""
    return float((found[:, :, None] == true[:, None, :]).any(1).mean())


def embed(encoder: Encoder, tokenizer: Any, texts: list[str]) -> Array:
    """Texts of like lengths go together, which saves padding."""
    tokens = tokenizer(texts, truncation=True, max_length=MOST_TOKENS)["input_ids"]
    order = np.argsort([len(ids) for ids in tokens])
    batches = (order[start : start + BATCH] for start in range(0, len(order), BATCH))
    vectors: Array = np.concatenate([encoder.embed([tokens[i] for i in batch]) for batch in batches])
    return vectors.take(np.argsort(order), axis=0)


def pythons_manual() -> list[str]:
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return sorted({paragraph for paragraph in paragraphs if len(paragraph) > 100})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--passages", type=Path, help="a text file with one on each line; by default, Python's manual")
    parser.add_argument("--bits", type=int, default=8)
    parser.add_argument("queries", nargs="*", default=["How do I leave a loop early?"])
    options = parser.parse_args()
    try:
        passages = options.passages.read_text().splitlines() if options.passages else pythons_manual()
        folder = find_model(options.model)
        vectors = embed(Encoder(folder), find_tokenizer(str(folder)), passages + options.queries)
        vectors, queries = np.split(vectors, [len(passages)])
        index = Index(vectors, options.bits)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    count = min(10, len(passages))
    for query, found in zip(options.queries, index.search(queries, count), strict=True):
        print(query, *(f"  {passages[i][:110]}" for i in found[:3]), sep="\n")
    probes = vectors[:200]
    start = time.perf_counter()
    found = index.search(probes, count)
    print(f"\n{len(probes)} searches among {len(passages)} passages took {1000 * (time.perf_counter() - start):.1f} ms")
    print(f"the index has {index.columns.nbytes / vectors.nbytes:.0%} of the size of float32")
    print(f"recall of float32's top {count}: {recall(found, np.argsort(-probes @ vectors.T)[:, :count]):.3f}")


if __name__ == "__main__":
    main()
