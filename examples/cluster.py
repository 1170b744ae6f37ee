"""One quantized layer over more rows than a machine holds, with dask. The weights travel as a pickle."""

from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import delayed
from distributed import Client, LocalCluster
from numpy.typing import NDArray

import qkernels as qk


def layer(rows: NDArray[Any], w: qk.PackedWeights) -> NDArray[Any]:
    return qk.matmul(rows, w, post_ops=["gelu"])


def main() -> None:
    w = qk.quantize_weights(np.random.default_rng(0).standard_normal((256, 128), np.float32), bits=4)
    x = da.random.default_rng(0).standard_normal((20_000, 256), dtype=np.float32, chunks=(2_000, 256))
    # As one delayed value, the weights reach each worker once, not with every block.
    y = da.map_blocks(layer, x, delayed(w), chunks=(2_000, 128), meta=np.empty((0, 0), np.float32))
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster, Client(cluster) as client:
        client.run(qk.set_num_threads, 1)  # the workers already fill the cores
        result = y.compute()
    # A row's result does not depend on its block, so the bits are those of one large call.
    print(result.shape, "equal to one call:", np.array_equal(result, layer(x.compute(), w)))


if __name__ == "__main__":
    main()
