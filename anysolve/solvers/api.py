"""`lstsq` and `factorize`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..backends import Array, eager
from . import inputs
from .layout import per_member, per_target
from .protocol import Options
from .solver import Factored, LeastSquares, Outputs


@dataclass(frozen=True, eq=False)
class Solution:
    """The answer to a least-squares problem, with the evidence for it.

    Attributes
    ----------
    x : array, (..., n) or (..., n, k)
        The solution; the one of least norm if there are many.
    rank, cond : array, (...)
        Of the matrix with its columns scaled to unit length. `cond` is an estimate, over the
        directions kept.
    error : array, (...) or (..., k)
        An estimate of ‖x - exact‖ / ‖exact‖.
    rss : array, (...) or (..., k)
        The weighted sum of squared residuals, without the ridge term.
    method : str
        The highest rung that any batch member used.
    """

    x: Array
    rank: Array
    cond: Array
    error: Array
    rss: Array
    method: str

    def __iter__(self) -> Iterator[NoReturn]:
        raise TypeError(
            "A Solution is not a tuple, so it cannot be unpacked or indexed as NumPy's result can. "
            "Use its fields: .x, .rss, .rank, .cond, .error and .method."
        )

    def __getitem__(self, index: Any) -> Iterator[NoReturn]:
        return iter(self)


def _solution(out: Outputs, method: str, *, vector: bool) -> Solution:
    x = out.x[..., 0] if vector else out.x
    error, rss = per_target(out.error, vector=vector), per_target(out.rss, vector=vector)
    return Solution(x, per_member(out.rank, out.x), per_member(out.cond, out.x), error, rss, method)


def _options(method: str, rcond: float | None, missing: str = "raise") -> Options:
    inputs.one_of("method", method, inputs.METHODS)
    inputs.one_of("missing", missing, ("raise", "propagate"))
    return Options(method, inputs.check_rcond(rcond), propagate=missing == "propagate")


@eager
def lstsq(
    A: Any,
    b: Any,
    *,
    weights: Any = None,
    ridge: Any = 0.0,
    method: str = "auto",
    rcond: float | None = None,
    precise: bool = False,
    missing: str = "raise",
) -> Solution:
    """Minimise ``sum(weights * |b - A x|²) + ridge * |x|²``.

    A well-conditioned tall problem costs about one Gram product, mn² operations. Harder ones, of
    any rank, climb to the method they need.

    Parameters
    ----------
    A : array, (..., m, n)
        Tall, square or wide; real or complex.
    b : array, (..., m) or (..., m, k)
        A vector or a stack of vectors if it has one axis, or one fewer than `A`.
    weights : array, (..., m), optional
        Not negative. A row of zero weight is absent, whatever it holds.
    ridge : float or array, (...)
    method : {"auto", "qr", "pinv", "cholesky", "svd"}
        The factorisation. "qr", "pinv" and "cholesky" need full column or row rank.
    rcond : float, optional
        Singular values of the scaled matrix under ``rcond * σ₁`` count as zero. The default is the
        rounding level of the input.
    precise : bool
        Refine until x is the correctly rounded solution, or nearly so.
    missing : {"raise", "propagate"}
        Refuse NaN and infinity, or give NaN for the targets and batch members that hold one.

    Raises
    ------
    SingularMatrixError
        If a named method cannot reach the answer.

    Examples
    --------
    >>> lstsq([[1, 0], [1, 1], [1, 2]], [1, 3, 5]).x.round(12)
    array([1., 2.])
    """
    options = _options(method, rcond, missing)
    named = {"A": A, "b": b, "weights": weights}
    backend, precision, (A, b, weights) = inputs.gather(named, optional=("weights",))
    inputs.check_matrix("A", A)
    b, vector = inputs.target_matrix(("A", "b"), A, b)
    weights, ridge = (
        inputs.weight_matrix(backend, "A", A, weights),
        inputs.ridge_matrix(backend, ridge),
    )
    inputs.check_batches({"A": A, "b": b, "weights": weights, "ridge": ridge})
    factored = Factored(options)
    out = LeastSquares(factored, precision, precise)(A, b, None, weights, ridge)
    return _solution(out, factored.method, vector=vector)


class Factorization:
    """A factored matrix, from `factorize`. It refers to `A`, which must stay unchanged.

    Attributes
    ----------
    rank, cond : array, (...)
        As in `Solution`.
    """

    def __init__(self, A: Any, weights: Any, ridge: Any, options: Options) -> None:
        named = {"A": A, "weights": weights}
        backend, precision, (A, moved) = inputs.gather(named, optional=("weights",))
        inputs.check_matrix("A", A)
        self._given = named
        self._A, self._ridge = A, inputs.ridge_matrix(backend, ridge)
        self._weights = inputs.weight_matrix(backend, "A", A, moved)
        inputs.check_batches({"A": A, "weights": self._weights, "ridge": self._ridge})
        self._factored = Factored(options)
        out = LeastSquares(self._factored, precision)(A, None, None, self._weights, self._ridge)
        self.rank, self.cond = per_member(out.rank, out.rank), per_member(out.cond, out.cond)

    @eager
    def solve(self, b: Any, *, precise: bool = False) -> Solution:
        """What `lstsq` gives for these targets, at the cost of a few passes over `A`."""
        weights = self._given["weights"]
        named = {"A": self._A, "b": b, "weights": weights if inputs.is_array(weights) else None}
        _, precision, (A, b, _) = inputs.gather(named, optional=("weights",))
        b, vector = inputs.target_matrix(("A", "b"), A, b)
        inputs.check_batches({"A": A, "b": b, "weights": self._weights, "ridge": self._ridge})
        out = LeastSquares(self._factored, precision, precise)(
            A, b, None, self._weights, self._ridge
        )
        return _solution(out, self._factored.method, vector=vector)


@eager
def factorize(
    A: Any,
    *,
    weights: Any = None,
    ridge: Any = 0.0,
    method: str = "auto",
    rcond: float | None = None,
) -> Factorization:
    """Factor `A` once, to solve for many targets that arrive over time. Arguments as in `lstsq`.

    Examples
    --------
    >>> line = factorize([[1, 0], [1, 1], [1, 2]])
    >>> line.solve([1, 3, 5]).x.round(12)
    array([1., 2.])
    """
    return Factorization(A, weights, ridge, _options(method, rcond))
