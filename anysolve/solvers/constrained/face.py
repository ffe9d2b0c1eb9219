"""A face of the feasible set: some variables are free, and the others are held where they are.

The equalities are solved for p of the free variables, the *basic* ones, which leaves plain least
squares in the others with the matrix M = R - R_B·C_B⁻¹C. One QR of M's free columns then gives
the step to the face's minimum, and the step that each held variable would take if it were freed.
That one has the sign of its Lagrange multiplier.

Where R is well-conditioned, a Cholesky factor of the free part of MᵀM costs far less. Bounds from
‖R⁻¹‖ then stand in for what the QR would have measured.
"""

from typing import NamedTuple

from ...backends import Array, Backend
from ..batching import spread, stack, take_rows
from ..norms import or_one, two_norm
from .program import Matrices, gathered, narrowed, one_hot, times

#: What elimination leaves is zero if it is under this many eps, for each row, of its largest term.
_CANCELLED_ULPS = 8
#: A column is freed only if it is this far over the cut-off, so that it is not dropped at once.
_ENTRY_MARGIN = 2
#: The bits of an index that every library has.
_KEY_BITS = 30


class Tableau(NamedTuple):
    #: (U, p, n): C_B⁻¹C; the largest term that went into each entry; a one at each row's pivot.
    rows: Array
    terms: Array
    pivots: Array
    #: (U, n, p): C_B⁻¹, in the rows of the basic variables.
    inverse: Array


def eliminate(backend: Backend, C: Array, free: Array, eps: float) -> Tableau:
    """Gauss-Jordan elimination, each row on its largest free entry, or if it has none on its
    largest. A row that depends on earlier ones gets no pivot."""
    xp, (_, p, n) = backend.xp, C.shape
    identity = backend.eye(p, C.dtype)
    T = stack(backend, [spread(backend, C, max(C.shape[0], free.shape[0])), identity[None, ...]], 2)
    terms, pivots = xp.abs(T), []
    for i in range(p):
        sizes = xp.abs(T[:, i : i + 1, :n]).mT
        has_free = xp.any(free & (sizes > 0), axis=1, keepdims=True)
        chosen = one_hot(backend, xp.where(free | ~has_free, sizes, 0.0)) & (sizes > 0)
        pivots.append(backend.cast(chosen, C.dtype).mT)
        column, own = xp.sum(T[:, :, :n] * pivots[-1], axis=2, keepdims=True), identity[:, i, None]
        pivot = xp.where(column[:, i : i + 1, :] == 0, 1.0, column[:, i : i + 1, :])
        row, row_terms = T[:, i : i + 1, :] / pivot, terms[:, i : i + 1, :] / xp.abs(pivot)
        T = xp.where(own > 0, row, T - column * row)
        terms = xp.where(own > 0, row_terms, xp.maximum(terms, xp.abs(column) * row_terms))
        T = xp.where(xp.abs(T) > (_CANCELLED_ULPS * p * eps) * terms, T, 0.0)
    basic = xp.concat(pivots, axis=1)
    return Tableau(T[:, :, :n], terms[:, :, :n], basic, backend.product(basic.mT, T[:, :, n:]))


class Face(NamedTuple):
    """Arrays are (U, ·, ·), for the U distinct faces of some programs."""

    #: (n, 1): those asked for, with the basic ones and without any that depend on others.
    free: Array
    #: (n, r): takes a residual to the steps. It and QᵀM are None without a QR.
    steps: Array
    #: (n, f): Z, where ZZᵀ inverts RᵀR on the face. (f, n): QᵀM.
    root: Array
    projected: Array
    #: (n, 1): for a held column at a distance δ from the free ones, 1/δ², or 0 if δ is rounding.
    compliance: Array
    #: (n, 1): how far a held step moves for a unit error in y, and for one in the gradient.
    by_target: Array
    by_gradient: Array
    #: (n, 2): both norms of the change in x when a held variable moves by 1. (1, 2): those of Z.
    edges: Array
    root_norms: Array
    tableau: Tableau | None
    #: (P,): each program's own; None if there is only one, or one for each.
    which: Array = None

    def subset(self, backend: Backend, index: Array) -> "Face":
        return self._replace(which=narrowed(backend, self.which, index))

    def own(self, backend: Backend, field: Array) -> Array:
        return gathered(backend, field, self.which)

    def times(self, backend: Backend, field: Array, vectors: Array) -> Array:
        return times(backend, field, self.which, vectors)

    def step(self, backend: Backend, matrices: Matrices, residual: Array, g: Array) -> Array:
        if self.steps is None:
            return self._by_gradient(backend, matrices, matrices.descent(backend, residual, g))
        step = self.times(backend, self.steps, residual)
        return step if g is None else step + self._by_gradient(backend, matrices, g)

    def _by_gradient(self, backend: Backend, matrices: Matrices, g: Array) -> Array:
        whitened = self.times(backend, self.root.mT, g)
        step = self.times(backend, self.root, whitened)
        if self.projected is None:
            g = g - times(backend, matrices.gram, matrices.member, step)
        if self.tableau is not None:
            at_basic = self.times(backend, self.tableau.pivots, g)
            g = g - self.times(backend, self.tableau.rows.mT, at_basic)
        if self.projected is not None:
            g = g - self.times(backend, self.projected.mT, whitened)
        return step + self.own(backend, self.compliance) * g


def _distinct(backend: Backend, matrices: Matrices, free: Array) -> tuple[Array, Array, Array]:
    """The free sets and the members of the distinct faces, and which is each program's."""
    xp, (count, n, _), members = backend.xp, free.shape, matrices.R.shape[0]
    if count == 1 and (matrices.member is None or matrices.member.shape[0] > members):
        return free, None, matrices.member
    if count <= members or n + (members - 1).bit_length() > _KEY_BITS:
        return free, matrices.member, None
    bits = backend.asarray([[1 << j] for j in range(n)], backend.index_dtype)
    keys = xp.sum(backend.cast(free, bits.dtype) * bits, axis=(1, 2))
    keys, which = xp.unique_inverse(keys if members == 1 else keys + matrices.member * (1 << n))
    return (keys[:, None, None] // bits) % 2 == 1, keys // (1 << n), which


def _independent(
    backend: Backend, M: Array, wanted: Array, cutoffs: Array
) -> tuple[Array, Array, Array]:
    """Q and R⁻¹ of the wanted columns, less those that depend on earlier ones, and the (U, n, f)
    matrix that selects them. Members with fewer than f are padded with zeros."""
    xp, product = backend.xp, backend.product
    while True:
        places = backend.cumulative_sum(backend.cast(wanted, M.dtype))
        width = max(min(int(xp.max(places[:, -1, :])), M.shape[1]), 1)
        chosen = wanted & (places == backend.cast(backend.arange(width) + 1, M.dtype))
        select, present = backend.cast(chosen, M.dtype), xp.any(chosen, axis=1, keepdims=True)
        Q, R = backend.qr(product(M, select))
        noise = product(select.mT, cutoffs)
        clear = (xp.abs(backend.diagonal(R)) > noise).mT & present
        regular = xp.where(clear & clear.mT, R, backend.eye(width, M.dtype))
        # By substitution, which keeps R·R⁻¹ - I small. LAPACK's inverse keeps only R⁻¹·R - I so.
        identity = spread(backend, backend.eye(width, M.dtype)[None, ...], R.shape[0])
        inverse = xp.where(clear, backend.solve_triangular(regular, identity, lower=False), 0.0)
        # Column j of R⁻¹ combines the first j columns into a unit vector. Their rounding must not
        # be able to do that.
        failed = ~(clear & (backend.squares(noise * inverse) < 1)).mT
        failures = backend.cumulative_sum(backend.cast(failed, M.dtype))
        # The first to fail gives Q a column of noise. Past it, a column is known to be dependent
        # only if the clear ones before it reproduce it.
        spanned = backend.squares(R - product(R, product(inverse, R))) <= noise.mT**2
        dependent = present & ((failed & (failures == 1)).mT | (~clear & spanned))
        if not backend.flags(dependent)[0]:
            return xp.where(present, Q, 0.0), inverse, select
        wanted = wanted & ~xp.any(chosen & dependent, axis=2, keepdims=True)


def face_of(backend: Backend, matrices: Matrices, free: Array) -> Face:
    """Factor each distinct face once."""
    free, member, which = _distinct(backend, matrices, free)
    tableau = None
    if matrices.C is not None:
        C = gathered(backend, matrices.C, member)
        tableau = eliminate(backend, C, free, backend.eps(C.dtype))
    factor = _by_qr if matrices.gram is None else _by_cholesky
    return factor(backend, matrices._replace(member=member), free, tableau)._replace(which=which)


def _basic(backend: Backend, tableau: Tableau | None) -> Array:
    if tableau is None:
        return backend.zeros((1, 1, 1), backend.xp.bool)
    return backend.xp.any(tableau.pivots > 0, axis=1, keepdims=True).mT


def _eliminated(backend: Backend, M: Array, tableau: Tableau | None) -> Array:
    """Each column, with the basic ones that move to make up for it."""
    if tableau is None:
        return M
    return M - backend.product(backend.product(M, tableau.pivots.mT), tableau.rows)


def _with_basic(backend: Backend, changes: Array, tableau: Tableau | None) -> Array:
    """Changes of the other variables, with those of the basic ones that keep Cx."""
    if tableau is None:
        return changes
    return changes - backend.product(tableau.pivots.mT, backend.product(tableau.rows, changes))


def _by_cholesky(
    backend: Backend, matrices: Matrices, free: Array, tableau: Tableau | None
) -> Face:
    xp, basic = backend.xp, _basic(backend, tableau)
    G, norms, units = (
        gathered(backend, x, matrices.member)
        for x in (matrices.gram, matrices.inverse_norms, matrices.units)
    )
    G = _eliminated(backend, _eliminated(backend, G, tableau).mT, tableau)
    count = max(G.shape[0], free.shape[0])
    wanted = spread(backend, free & ~basic, count)

    # Gather the wanted rows and columns. Members with fewer are padded with the identity.
    places = backend.cumulative_sum(backend.cast(wanted, backend.index_dtype))
    width = max(int(xp.max(places[:, -1, :])), 1)
    order = xp.argsort(backend.cast(~wanted[..., 0], xp.int8), axis=1, stable=True)[:, :width]
    present = backend.arange(width) < places[:, -1:, :]
    S = take_rows(backend, take_rows(backend, G.mT, order).mT, order)
    inverse = backend.inverse_cholesky(
        xp.where(present & present.mT, S, backend.eye(width, G.dtype))
    )
    root = take_rows(backend, inverse, xp.where(wanted, places - 1, 0)[..., 0])

    free, largest = wanted | basic, norms[:, :, :1]
    compliance = xp.where(free, 0.0, largest**2)
    return Face(
        free=free,
        steps=None,
        root=_with_basic(backend, xp.where(wanted, root, 0.0), tableau),
        projected=None,
        compliance=compliance,
        by_target=xp.sqrt(compliance),
        by_gradient=compliance,
        edges=xp.maximum(units, norms / largest),
        root_norms=norms,
        tableau=tableau,
    )


def norms_of(backend: Backend, root: Array, units: Array) -> Array:
    """(U, 1, 2): ‖Z‖₂ for each weighting of its rows."""
    norms = [backend.batched(two_norm(backend, root * units[:, :, i : i + 1])) for i in (0, 1)]
    return backend.xp.concat([backend.where(norm > 0, norm, 0.0) for norm in norms], axis=2)


def _by_qr(backend: Backend, matrices: Matrices, free: Array, tableau: Tableau | None) -> Face:
    xp, product, basic = backend.xp, backend.product, _basic(backend, tableau)
    R, cutoffs, units = (
        gathered(backend, x, matrices.member)
        for x in (matrices.R, matrices.cutoffs, matrices.units)
    )
    M, weights = _eliminated(backend, R, tableau), stack(backend, [cutoffs, units], 2)
    if tableau is not None:
        weights = weights + product(tableau.terms.mT, product(tableau.pivots, weights))
    Q, inverse, select = _independent(backend, M, free & ~basic, weights[:, :, :1])
    free = basic | xp.any(select > 0, axis=2, keepdims=True)
    root = _with_basic(backend, product(select, inverse), tableau)

    # Projecting twice keeps a multiplier accurate where its column is close to the free ones.
    projected = product(Q.mT, M)
    across = M - product(Q, projected)
    across = across - product(Q, product(Q.mT, across))
    leaning, distances = product(inverse, projected), backend.squares(across).mT
    edges = xp.sqrt(weights**2 + product((leaning**2).mT, product(select.mT, weights**2)))
    movable = ~free & (distances > (_ENTRY_MARGIN * edges[:, :, :1]) ** 2)
    compliance = xp.where(movable, 1 / or_one(backend, distances), 0.0)
    return Face(
        free=free,
        steps=product(root, Q.mT) + compliance * across.mT,
        root=root,
        projected=projected,
        compliance=compliance,
        by_target=xp.sqrt(compliance),
        by_gradient=compliance * edges[:, :, 1:2],
        edges=edges[:, :, 1:],
        root_norms=norms_of(backend, root, units),
        tableau=tableau,
    )
