"""`pinv`, and its derivative."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from .. import solvers
from ..arguments import arrays as inputs
from ..arguments.layout import Layout, batch_shape
from ..arguments.values import Labels
from ..backends import Array, Backend, Form, Operation, backend_of, record, traceable
from ..solvers import Columns, Policy, Problem
from .factored import Factored
from .outputs import Reporting, review
from .products import multiply
from .truncation import across_cut

#: With fewer rows a column there are too few blocks to share, and BLAS's own threads do better.
_LONG = 4


@record
@dataclass
class _PseudoInverse(Operation):
    factored: Factored
    precision: inputs.Precision

    differentiable = 1

    def evaluate(self, backend: Backend, *inputs: Array) -> Sequence[Array]:
        (A,), dtype, factored = inputs, self.precision.dtype(backend), self.factored
        layout = Layout(backend, batch_shape(A), ())
        sizes = math.prod(A.shape), min(A.shape[-2:])
        with backend.computing(*sizes):
            matrix, complex_ = Columns(layout.members(A)), self.precision.complex_
            problem = Problem.of(backend, layout.count, matrix, complex_=complex_)
            policy = factored.policy._replace(rounding=problem.eps)
            solved = solvers.solve(problem, None, policy, dtype)
            review(backend, solved, factored.reporting, A, None, None, None)
            factored.kept[factored.key(layout, complex_)] = problem, solved
        long = max(A.shape[-2:]) >= _LONG * sizes[1]
        with backend.computing(*sizes) if long else backend.computing():
            return (layout.restore_members(backend.cast(solved.solver.pseudo_inverse(), dtype)),)

    def _rule(self, A: Array, P: Array, seed: Array, *, reverse: bool) -> Sequence[Array]:
        backend = backend_of(A)
        if self.factored.is_cut(backend, A, None):
            kept = partial(self.factored.rank_and_pivots, complex_=self.precision.complex_)
            seeds = (seed, None) if reverse else (seed, None, None, None)
            found = across_cut(kept, (A, None, None, None), P, seeds, reverse=reverse)[0]
            return (backend.cast(found, P.dtype),)
        if reverse:  # the derivative is self-adjoint once its argument and result are transposed
            return (backend.adjoint(_derivative(A, P, backend.adjoint(seed))),)
        return (_derivative(A, P, seed),)

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]:
        return self._rule(inputs[0], outputs[0], cotangents[0], reverse=True)

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]:
        return self._rule(inputs[0], outputs[0], tangents[0], reverse=False)

    def forms(self, backend: Backend, *inputs: Array) -> Sequence[Form]:
        *batch, m, n = inputs[0].shape
        return (Form((*batch, n, m), self.precision.dtype(backend)),)

    def never_wait(self) -> bool:
        """R⁻¹Qᴴ is the one method that need not ask how well the matrix is conditioned."""
        policy = self.factored.policy
        if policy.method not in ("auto", "pinv"):
            return False
        self.factored.policy = policy._replace(method="pinv", steps=1)
        return True

    def vouched(self, backend: Backend) -> Array:
        ((_, solved),) = self.factored.kept.values()
        return ~backend.xp.any(backend.xp.isnan(solved.answer.error))

    def never_raise(self) -> None:
        self.factored.never_raise()


def _derivative(A: Array, P: Array, change: Array) -> Array:
    """-P·dA·P + P·Pᴴ·dAᴴ(I - AP) + (I - PA)·dAᴴ·Pᴴ·P, grouped so that nothing is m × m."""
    backend = backend_of(A)
    adjoint = backend.adjoint
    if A.shape[-2] < A.shape[-1]:
        return adjoint(_derivative(adjoint(A), adjoint(P), adjoint(change)))

    def times(*factors: Array) -> Array:
        return reduce(lambda a, b: multiply(a, b, P.dtype), factors)

    moved, covariance = times(P, change), times(P, adjoint(P))
    small = adjoint(moved) - times(P, A, adjoint(moved)) - moved
    small = small - times(covariance, times(adjoint(change), A))
    return times(small, P) + times(covariance, adjoint(change))


@traceable
def pinv(A: Any, *, method: str = "auto", rcond: float | None = None) -> Array:
    """The Moore-Penrose pseudo-inverse, (..., n, m), so that ``pinv(A) @ b`` is ``lstsq(A, b).x``.

    "qr" and "pinv" give R⁻¹Qᴴ, and "cholesky" gives (AᴴA)⁻¹Aᴴ; they need full rank. The rank is
    decided as in `lstsq`. To solve a problem call `lstsq`, which is faster and refines its answer.

    Examples
    --------
    >>> pinv([[3.0], [4.0]]).round(12)
    array([[0.12, 0.16]])
    """
    inputs.one_of("method", method, inputs.METHODS)
    backend, precision, (A,) = inputs.gather({"A": A})
    inputs.check_matrix("A", A)
    method = "pinv" if method == "qr" else method
    policy = Policy(method=method, rcond=inputs.check_rcond(rcond), single_products=False)
    factored = Factored(policy, Reporting(Labels(remedy="Remove or fill it.")))
    return backend.apply(_PseudoInverse(factored, precision), A)[0]
