"""Union-find, for kernels that compute connected components."""

import numpy as np

from ptreedb.runtime.jit import inline_kernel


@inline_kernel
def find_root(parents: np.ndarray, node: int) -> int:
    """Return the representative of the component of `node`, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node
