"""llama.cpp built for this CPU, through its C API: a float16 cache, with and without flash attention."""

import ctypes as c
from collections.abc import Iterator
from functools import partial
from typing import Any

import llama_cpp as llama
import numpy as np
from contenders import Runner

silence = llama.llama_log_callback(lambda *_: None)
llama.llama_log_set(silence, None)
llama.llama_backend_init()


def feed(context: Any, tokens: Any, start: int) -> None:
    llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, start, -1)
    if llama.llama_decode(context, llama.llama_batch_get_one(tokens, len(tokens))):
        raise RuntimeError("llama_decode failed")


def language(job: Any, threads: int) -> Iterator[Runner]:
    model = llama.llama_model_load_from_file(bytes(job.path), llama.llama_model_default_params())
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    earlier, tokens = ((c.c_int32 * len(part))(*part) for part in (job.tokens[: job.start], job.tokens[job.start :]))
    for flash in (0, 1):
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = len(job.tokens) + 64
        options.n_threads, options.n_threads_batch, options.flash_attn_type = threads, threads, flash
        context = llama.llama_init_from_model(model, options)
        if job.start:
            feed(context, earlier, 0)
        logits = partial(llama.llama_get_logits_ith, context, -1)
        yield Runner(
            partial(feed, context, tokens, job.start), lambda logits=logits: np.ctypeslib.as_array(logits(), (size,))
        )
