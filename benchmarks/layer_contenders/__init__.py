"""One module per library. `conv(job, threads)` and its like yield the ways in which it can do that kind of job."""

MODULES = [
    "qkernels_",
    "numpy_",
    "onednn",
    "onnxruntime_",
    "torch_",
    "openvino_",
    "xnnpack",
    "ggml",
    "numexpr_",
    "numba_",
]
