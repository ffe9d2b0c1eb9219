"""Sparse matrices on the host, from SciPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse

type Sparse = Any

#: A row with more entries than this many times √n is dense, as in the AMD ordering.
_DENSE_ROW = 10

diagonal = scipy.sparse.diags_array


def table(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> Sparse:
    """The sum of the values that fall in each cell."""
    if math.prod(shape) > 2 * len(values):
        return scipy.sparse.csr_array((values, (rows, columns)), shape=shape)
    cells = np.bincount(rows * shape[1] + columns, values, math.prod(shape))  # needs no sorting
    filled = np.flatnonzero(cells)
    starts = np.searchsorted(filled, shape[1] * np.arange(shape[0] + 1))
    return scipy.sparse.csr_array((cells[filled], filled % shape[1], starts), shape=shape)


def column_components(links: Sparse) -> tuple[int, np.ndarray]:
    """Columns that share a row are connected. The number of such groups, and each column's."""
    from scipy.sparse.csgraph import connected_components

    firsts = np.repeat(links.indices[links.indptr[:-1]], np.diff(links.indptr))
    edges = table(firsts.astype(np.int64), links.indices, np.ones(links.nnz), (links.shape[1],) * 2)
    count, groups = connected_components(edges, directed=False)
    return count, groups


def banded_solver(
    S: Sparse, most_entries: float, most_operations: float
) -> Callable[[np.ndarray], np.ndarray] | None:
    """b ↦ S⁻¹b for a positive definite S, or None if its factor would cost more than allowed.

    In the reverse Cuthill-McKee order, the factor fills at most each row's span up to the diagonal.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee
    from scipy.sparse.linalg import splu

    dense = np.diff(S.indptr) > _DENSE_ROW * math.sqrt(S.shape[0])
    order = np.flatnonzero(~dense)
    if order.size:
        order = order[reverse_cuthill_mckee(S[order][:, order], symmetric_mode=True)]
    order = np.concatenate([order, np.flatnonzero(dense)])
    S = S[order][:, order]
    firsts = np.minimum.reduceat(S.indices, S.indptr[:-1])
    heights = np.cumsum(np.bincount(firsts, minlength=len(order)) - 1.0)  # of each column
    if heights.sum() > most_entries or heights @ heights > most_operations:
        return None
    factor = splu(S.tocsc(), "NATURAL", diag_pivot_thresh=0, options={"SymmetricMode": True})
    back = np.argsort(order)
    return lambda b: factor.solve(b[order])[back]
