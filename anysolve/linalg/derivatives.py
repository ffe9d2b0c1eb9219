"""The derivative rule: differentiate the solution, never the factorisation.

x = G⁺(AᴴWb + c) with G = AᴴWA + λI, and r = b - Ax. Every derivative is another solve of this
form with the same factor, so the rule serves all methods and can itself be differentiated. It is
derived in `docs/theory.md`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from ..backends import Array, Backend, DType
from ..solvers import FEW_VECTORS, or_one
from .factored import Factored
from .products import joined, multiply, outer, tangent_times


class Rule:
    """The derivatives at one solution. `solve(b, c)` gives x, and r where the matrix is wide;
    with `rough=True` it does not refine."""

    def __init__(
        self,
        backend: Backend,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        solve: Callable[..., Sequence[Array]],
        factored: Factored,
    ) -> None:
        self.backend, self.xp, self._solve, self.factored = backend, backend.xp, solve, factored
        self.intercept, self.deficient = factored.intercept, factored.deficient
        self.A, self._given_b, self.c, weights, ridge = inputs
        self.x, self.solved_residual = outputs[:2]
        self.dtype: DType = self.x.dtype
        real = backend.real(self.x).dtype
        self.weights: Array = None if weights is None else backend.cast(weights, real)
        self.ridge: Array = None if ridge is None else backend.cast(ridge, real)
        #: One penalty for each feature, and not one for all.
        self.uneven = ridge is not None and ridge.shape[-2] > 1
        self.ridge = self._for_each_column(self.ridge)
        self.corrections = 0 if weights is None else factored.corrections
        # An absent row may hold NaN, which its weight of zero would not cancel.
        if weights is not None and factored.masked:
            self.A = self._finite_where_absent(self.A)

    @cached_property
    def b(self) -> Array:
        b = None if self._given_b is None else self.backend.cast(self._given_b, self.dtype)
        return b if b is None or self.weights is None else self._finite_where_absent(b)

    @cached_property
    def r(self) -> Array:
        if self.solved_residual is not None and self.weights is None:
            return self.solved_residual
        return self._residual(self.b, self.c, self.x, self.solved_residual)

    def _finite_where_absent(self, x: Array) -> Array:
        return self.xp.where((self.weights > 0) | self.xp.isfinite(x), x, 0)

    def _times(self, x: Array, *, adjoint: bool = False) -> Array:
        return multiply(self.A, x, self.dtype, adjoint=adjoint, intercept=self.intercept)

    def _fitted(self, x: Array) -> Array:
        """Ax, in the precision of the solve's own residuals. Weights would magnify its rounding."""
        backend, factor = self.backend, self.factored.narrow_factor
        if factor is None or self.corrections or x.shape[-1] <= FEW_VECTORS:
            return self._times(x)
        matrix, shift, level = factor.problem.matrix, None, None
        if matrix.scale is not None:
            return self._times(x)
        if self.intercept:
            shift, own = matrix.shift[0, ...], backend.detach(x)
            level = own[..., :1, :] + shift @ own[..., 1:, :]
        product = multiply(self.A, x, factor.dtype, shift, level, intercept=self.intercept)
        return backend.cast(product, self.dtype)

    def _tangent_times(self, dA: Array, x: Array, *, adjoint: bool = False) -> Array:
        return tangent_times(dA, x, self.dtype, adjoint, self.intercept)

    def _slopes(self, x: Array) -> Array:
        """x with a zero for the intercept, which is neither penalised nor counted in the norm."""
        if not self.intercept:
            return x
        return self.xp.concat([self.xp.zeros_like(x[..., :1, :]), x[..., 1:, :]], axis=-2)

    def _for_each_column(self, ridge: Array) -> Array:
        if ridge is None or not (self.uneven and self.intercept):
            return ridge
        return self.xp.concat([self.xp.zeros_like(ridge[..., :1, :]), ridge], axis=-2)

    def _weighted(self, y: Array) -> Array:
        return y if self.weights is None else self.weights * y

    def _residual(self, b: Array, c: Array, x: Array, solved: Array, fitted: Array = None) -> Array:
        """A wide solve gives r itself, where b - Ax would cancel; but not for absent rows."""
        if solved is not None and self.weights is None:
            return solved
        fitted = self._times(x) if fitted is None else fitted
        r = -fitted if b is None else b - fitted
        r = r if solved is None else self.xp.where(self.weights > 0, solved, r)
        # A heavy row's residual is far under the rounding of b - Ax, which its weight magnifies.
        # That rounding lies in the range of A, so fitting r itself finds it.
        if self.corrections and self.ridge is not None:
            c = (0 if c is None else c) - self.ridge * self._slopes(x)
        for _ in range(self.corrections):
            change = self._solve(r, c, rough=True)[0]
            r = r - self._times(change)
            c = c if self.ridge is None else c - self.ridge * self._slopes(change)
        return r

    def _inverse(self, g: Array) -> tuple[Array, Array]:
        """v = G⁺g and -Av."""
        v, residual = self._solve(None, g)[:2]
        return v, self._residual(None, g, v, residual)

    def _turning(self, solution: Array) -> Array:
        """A⁺ᴴ times the slopes, by which a solution follows the null space as that turns with A."""
        return -self._weighted(self._inverse(self._slopes(solution))[1])

    def _without_intercept(self, g: Array) -> Array:
        """g for the slopes alone. Along a null vector the intercept moves by minus the mean row."""
        if not self.intercept:
            return g
        shares = self._weighted(self.xp.ones_like(self.r[..., :1]))
        means = self._times(shares / self.backend.sum(shares), adjoint=True)
        return self._slopes(g - means * g[..., :1, :])

    def _outside_row_space(self, g: Array) -> Array:
        return g - self._solve(self._times(g), None if self.ridge is None else self.ridge * g)[0]

    def _null_part(self, g: Array) -> Array:
        return self._outside_row_space(self._without_intercept(g))

    def pull_back(self, cotangents: Sequence[Array], wanted: Sequence[bool]) -> list[Array]:
        """The cotangents are those of x, r and, if it has one, the residual sum."""
        x, (g, h, of_rss) = self.x, (*cotangents, None)[:3]
        g = self.xp.zeros_like(x) if g is None else self.backend.cast(g, self.dtype)
        if self.factored.policy.steps is not None:  # a NaN marks a factor that is not to be trusted
            g = g + 0 * x
        if h is not None:
            g = g - self._times(h, adjoint=True)
        if of_rss is not None and self.ridge is not None:  # AᴴWr = λx, without its rounding
            g = g - 2 * of_rss * self.ridge * self._slopes(x)
        if self.solved_residual is None:  # one pass over A gives both Av and r
            v = self._solve(None, g)[0]
            both, k = self._fitted(joined([v, x])), x.shape[-1]
            minus_u = self._residual(None, g, v, None, both[..., :k])
            self.r = self._residual(self.b, self.c, x, None, both[..., k:])
        else:
            v, minus_u = self._inverse(g)
        minus_b_bar = self._weighted(minus_u) if h is None else self._weighted(minus_u) - h
        if of_rss is not None:
            minus_b_bar = minus_b_bar - 2 * of_rss * self._weighted(self.r)

        gradients = [
            None,
            -minus_b_bar if wanted[1] else None,
            v if wanted[2] else None,
            None,
            None,
        ]
        if wanted[0]:
            left, right = [self._weighted(self.r), minus_b_bar], [v, x]
            for solution, source in ((x, g), (v, self.c)):
                if self.deficient and source is not None:
                    left.append(self._turning(solution))
                    right.append(self._null_part(source))
            # One product: term by term it would peak at three times the size of A.
            slopes = joined(right)[..., int(self.intercept) :, :]
            gradients[0] = outer(joined(left), slopes, self.A)
        if wanted[3]:
            pull = -minus_u if of_rss is None else of_rss * self.r - minus_u
            gradients[3] = self._overlap(pull, self.r, axis=(-1,))
        if wanted[4]:
            gradients[4] = self._ridge_gradient(v, minus_u)
        return gradients

    def _ridge_gradient(self, v: Array, minus_u: Array) -> Array:
        first = int(self.intercept)
        axis = (-1,) if self.uneven else (-2, -1)
        plain = -self._overlap(v[..., first:, :], self.x[..., first:, :], axis)
        if self.uneven or self.solved_residual is None:
            return plain
        # v is large along a wide matrix's null space, so use λx = AᴴWr + c.
        scaled = self._overlap(minus_u, self._weighted(self.r))
        scaled = scaled if self.c is None else scaled - self._overlap(v, self.c)
        return self.xp.where(self.ridge > 0, scaled / or_one(self.backend, self.ridge), plain)

    def _overlap(self, a: Array, b: Array, axis: tuple[int, ...] = (-2, -1)) -> Array:
        products = self.backend.real(self.backend.adjoint(a).mT * b)
        return self.xp.sum(products, axis=axis, keepdims=True)

    def push_forward(self, tangents: Sequence[Array], *, of_rss: bool) -> Sequence[Array]:
        xp, x = self.xp, self.x
        dA, *small = tangents
        db, dc, dw, dridge = (
            None if t is None else self.backend.cast(t, self.dtype) for t in small
        )
        b = xp.zeros_like(self.r) if db is None else db
        c = 0 * x if dc is None else dc  # so that a NaN in x is one in its tangent too
        if dw is not None:
            c = c + self._times(dw * self.r, adjoint=True)
        if dridge is not None:
            c = c - self._for_each_column(dridge) * self._slopes(x)
        if dA is not None:
            b = b - self._tangent_times(dA, x)
            c = c + self._tangent_times(dA, self._weighted(self.r), adjoint=True)
            if self.deficient and self.c is not None:
                moved = self._tangent_times(dA, self._null_part(self.c))
                c = c + self._slopes(self._solve(moved, None)[0])
        dx, dr = self._solve(b, c)[:2]
        if dA is not None and self.deficient:
            dx = dx + self._null_part(self._tangent_times(dA, self._turning(x), adjoint=True))
        if not of_rss:
            return dx, dr
        change = 2 * self._weighted(b) if dw is None else 2 * self._weighted(b) + dw * self.r
        drss = self._overlap(self.r, change, axis=(-2,))
        if self.ridge is not None:
            drss = drss - 2 * self._overlap(self.ridge * self._slopes(x), dx, axis=(-2,))
        return dx, dr, drss
