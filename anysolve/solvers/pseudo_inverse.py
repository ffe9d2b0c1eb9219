"""`pinv`, and its derivative."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ..backends import Array, Backend, backend_of, eager
from . import inputs
from .diagnosis import Labels, explain
from .layout import Layout, batch_shape
from .products import multiply
from .protocol import Options
from .screening import BadValuesError
from .solver import factor_any, make_design


@dataclass
class _PseudoInverse:
    options: Options
    precision: inputs.Precision

    differentiable = 1

    def evaluate(self, backend: Backend, *inputs: Array) -> Sequence[Array]:
        (A,) = inputs
        layout = Layout(backend, batch_shape(A), ())
        with backend.computing():
            design = make_design(
                backend, layout.count, layout.members(A), complex_=self.precision.complex_
            )
            try:
                with backend.computing(math.prod(A.shape), min(A.shape[-2:])):
                    factor = factor_any(design, None, self.options)
            except BadValuesError:
                raise explain(
                    backend, Labels(remedy="Remove or fill it."), A, None, None, None
                ) from None
            inverse = backend.cast(factor.pseudo_inverse(), self.precision.dtype(backend))
            return (layout.restore_members(inverse),)

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]:
        # The derivative is self-adjoint once its argument and result are transposed.
        adjoint = backend_of(inputs[0]).adjoint
        return (adjoint(_derivative(inputs[0], outputs[0], adjoint(cotangents[0]))),)

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]:
        return (_derivative(inputs[0], outputs[0], tangents[0]),)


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


@eager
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
    options = Options("pinv" if method == "qr" else method, inputs.check_rcond(rcond), single=False)
    return backend.apply(_PseudoInverse(options, precision), A)[0]
