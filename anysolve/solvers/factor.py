"""What every method leaves behind: R⁻¹, where RᴴR = AᴴWA + λ, and how far it can be trusted.

Keeping the inverse turns every later solve into two matrix products. It preconditions as well as
R does, and a covariance needs it anyway. D is the diagonal matrix of the columns' lengths.
"""

import math
from typing import NamedTuple

from ..backends import Array, DType
from . import coordinates
from .norms import or_one, start_for, two_norm, two_norms
from .precision import FEW_VECTORS
from .problem import Problem, RightHandSide

#: Past this many columns, the Frobenius norm overstates the 2-norm enough to cost a needless step.
_FROBENIUS_COLUMNS = 16
#: Even slow float64 does this many multiplications in the launches that would split both operands.
_WORTH_SPLITTING = 1 << 25


class Factor(NamedTuple):
    problem: Problem
    method: str
    #: (B, n, n): any Z with ZZᴴ ≈ (AᴴWA + λ)⁻¹; R⁻¹ for all methods but the SVD.
    inverse: Array
    #: The dtype of the products that apply it.
    dtype: DType
    #: (B, n, 1): the squared lengths of the weighted columns, and D, which counts the ridge too.
    squares: Array
    lengths: Array
    #: Scalars: σ₁ and 1/σₙ of AD⁻¹; and the same two before the columns were shifted, as the
    #: condition number and 1/σₙ.
    sigma_max: Array
    inverse_norm: Array
    cond: Array
    uncentred_inverse_norm: Array
    #: ‖Z‖ in the caller's units: it turns an error in Ax into one in x.
    sensitivity: Array
    #: The data's largest share of a column's length, which is small under a dominant ridge.
    data_share: Array = None
    #: For a Gram factor: AᴴWA, and the rounding in it once scaled. None for an orthogonal one.
    gram: Array = None
    gram_error: Array = None
    #: (B, n, 1): the columns that take part; None for all. The others have zero rows in Z.
    keep: Array = None
    #: R⁻¹Qᴴ, where the method forms it.
    pseudo_inverse: Array = None
    #: Where products rounded the rows themselves, their relative error.
    rounded_rows: float = 0.0

    @classmethod
    def of(
        cls,
        problem: Problem,
        method: str,
        inverse: Array,
        squares: Array,
        sigma_max: Array,
        *,
        lengths: Array = None,
        keep: Array = None,
        gram: tuple[Array, Array] = (None, None),
        start: Array = None,
    ) -> "Factor":
        """Estimate the norms of an inverse factor. `gram` is the Gram matrix and its error, and
        `start` that of `two_norm`."""
        backend, xp, dtype = problem.backend, problem.backend.xp, inverse.dtype
        inverse = backend.cast(inverse, problem.dtype)
        inverse = inverse if keep is None else xp.where(keep & keep.mT, inverse, 0.0)
        lengths = column_lengths(problem, squares) if lengths is None else lengths
        start = start_for(backend, inverse) if start is None else start
        unshifted, largest = coordinates.unshifted(problem, inverse), sigma_max
        if problem.intercept:  # the constants that were taken out add a term of rank one
            constants = coordinates.offset_lengths(problem, lengths)
            uncentred = xp.hypot(lengths, constants)
            inverse_norm, uncentred_norm = two_norms(
                backend, start, (inverse, lengths), (unshifted, uncentred)
            )
            cosines = constants / (uncentred if keep is None else or_one(backend, uncentred))
            largest = xp.hypot(sigma_max, backend.frobenius(cosines))
        else:
            uncentred_norm = inverse_norm = two_norm(backend, inverse, start, lengths)
        share = None
        if problem.penalty is not None and problem.matrix.width:
            shares = xp.sqrt(squares) / (lengths if keep is None else or_one(backend, lengths))
            share = backend.scalar(xp.max(shares[:, problem.intercept :, :], axis=1, keepdims=True))
        sensitivity = None  # a dual's is found from its wide problem
        if not problem.is_dual and (problem.intercept or problem.columns <= _FROBENIUS_COLUMNS):
            sensitivity = backend.frobenius(coordinates.relative(problem, unshifted))
        elif not problem.is_dual:  # Z's 2-norm is taken to be the same share of it as DZ's
            rows = backend.row_norms(inverse)
            sensitivity = backend.frobenius(coordinates.relative(problem, rows))
            sensitivity = sensitivity * (inverse_norm / backend.frobenius(lengths * rows))
        norms = sigma_max, inverse_norm, largest * uncentred_norm, uncentred_norm, sensitivity
        return cls(problem, method, inverse, dtype, squares, lengths, *norms, share, *gram, keep)

    @property
    def is_triangular(self) -> bool:
        """Whether Z is sure to be, as Cholesky's is."""
        return self.gram is not None

    def dense_inverse(self) -> Array:
        """Z, which a subclass may hold in another form."""
        return self.inverse

    def whiten(self, g: Array) -> Array:
        """R⁻ᴴg. Its norm is that of A·solve(g)."""
        return self._times(self.problem.backend.adjoint(self.inverse), g)

    def colour(self, y: Array) -> Array:
        """R⁻¹y."""
        return self._times(self.inverse, y)

    def solve(self, g: Array) -> Array:
        """(AᴴWA + λ)⁻¹g."""
        return self.colour(self.whiten(g))

    def _times(self, matrix: Array, x: Array) -> Array:
        backend, working = self.problem.backend, self.problem.dtype
        if self.dtype == working or x.shape[2] <= FEW_VECTORS:
            return matrix @ x
        if backend.splits(self.dtype) and math.prod(matrix.shape) * x.shape[2] <= _WORTH_SPLITTING:
            return matrix @ x
        product = backend.matmul(backend.cast(matrix, self.dtype), backend.cast(x, self.dtype))
        return backend.cast(product, working)


class Start(NamedTuple):
    """What a method returns: its factor, and the solution it gives before any refinement."""

    factor: Factor
    rhs: RightHandSide
    x: Array


def column_lengths(problem: Problem, squares: Array) -> Array:
    penalised = squares if problem.penalty is None else squares + problem.penalty
    return problem.backend.xp.sqrt(penalised)
