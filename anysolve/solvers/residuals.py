"""Passes that measure a trial solution against the data, in working or in extra precision."""

import math

from ..backends import Array
from . import exact
from .design import Block, Columns, Design, Sums
from .exact import Pair, Slices
from .small import power_of_two


def _residual(block: Block, matrix: Array, targets: Columns | None, x: Array) -> Array:
    fitted = block.design.backend.matmul(matrix, block.pick(x))
    return -fitted if targets is None else block.read(targets) - fitted


def gradient(design: Design, targets: Columns | None, forcing: Array, x: Array) -> Sums:
    """AᴴW(b - Ax) - λx + forcing, and the weighted sum of squares of b - Ax."""
    backend = design.backend

    def step(block: Block) -> Sums:
        matrix = block.matrix()
        residual = _residual(block, matrix, targets, x)
        pull = residual if block.weights is None else residual * block.weights
        return backend.cross(matrix, pull), backend.squares(block.weighted(residual))

    slope, rss = design.sweep(step, scratch=2 * x.shape[2])
    if design.penalty is not None:
        slope = slope - design.penalty * x
    return slope if forcing is None else slope + forcing, rss


def precise_rounding(design: Design) -> float:
    """The rounding of an extra-precise pass, as a fraction of an ordinary pass's."""
    root = math.sqrt(design.rows)
    return min(1.0, 16 * design.eps * max(design.columns, root) * root)


def _exactly_shifted(block: Block, columns: Columns, *, ones: bool = False) -> Pair:
    """Working rows, and what rounding took from them when they were shifted."""
    design = block.design
    if columns.shift is None or design.constant is not None:
        return block.read(columns, ones=ones), None
    values, lost = exact.two_sum(block.unshifted(columns), -block.pick(columns.shift))
    if ones:
        xp = design.backend.xp
        edge = design.backend.zeros((*values.shape[:2], 1), values.dtype)
        values, lost = xp.concat([edge + 1, values], axis=2), xp.concat([edge, lost], axis=2)
    return values, lost


class _SlicedBlock:
    """A block scaled by powers of two until no column is longer than 1, then cut into slices."""

    def __init__(self, block: Block, sizes: Array) -> None:
        design = block.design
        backend, xp = design.backend, design.backend.xp
        self.block, self.backend, self.sizes = block, backend, block.pick(sizes)
        matrix, lost = _exactly_shifted(block, design.matrix, ones=design.intercept)
        factors = 1 / self.sizes.mT
        self.row_scale: Array = None
        if block.weights is not None:
            rounded = power_of_two(backend, xp.sqrt(block.weights)) / 2
            self.row_scale = xp.where(block.weights > 0, rounded, 0.0)
            self.weights = block.weights / rounded / rounded
            factors = factors * self.row_scale
        self.reach = max(math.sqrt(matrix.shape[1]), matrix.shape[2])
        first, second, rest = exact.cut(backend, matrix * factors, self.reach)
        self.slices: Slices = first, second, rest if lost is None else rest + lost * factors

    def residual(self, targets: Columns | None, x: Pair) -> Pair:
        """b - Ax, times the row scale."""
        high, low = (-self.block.pick(part) * self.sizes for part in x)
        row_length = math.sqrt(self.sizes.shape[1])
        residual = exact.product(self.backend, self.slices, (high, low), self.reach, row_length)
        if targets is None:
            return exact.two_sum(*residual)
        values, lost = _exactly_shifted(self.block, targets)
        scale = 1.0 if self.row_scale is None else self.row_scale
        return exact.add((values * scale, 0.0 if lost is None else lost * scale), residual)

    def gradient(self, residual: Pair) -> Sums:
        backend = self.backend
        rss = backend.squares(residual[0])
        if self.row_scale is not None:
            rss = backend.squares(residual[0] * backend.xp.sqrt(self.weights))
            residual = exact.scale(backend, self.weights, residual)
        first, second, rest = (backend.adjoint(part) for part in self.slices)
        high, low = exact.product(backend, (first, second, rest), residual, self.reach, 1.0)
        return high * self.sizes, low * self.sizes, rss


def precise_gradient(
    design: Design, lengths: Array, targets: Columns | None, forcing: Array, x: Pair
) -> Sums:
    """`gradient`, from the caller's own values and with about twice the digits."""
    backend = design.backend
    sizes = power_of_two(backend, lengths)

    def step(block: Block) -> Sums:
        sliced = _SlicedBlock(block, sizes)
        return sliced.gradient(sliced.residual(targets, x))

    def combine(left: Sums, right: Sums) -> Sums:
        return *exact.add((left[0], left[1]), (right[0], right[1])), left[2] + right[2]

    scratch = (8 if backend.accelerated else 4) * design.columns + 16 * x[0].shape[2]
    high, low, rss = design.sweep(step, combine=combine, scratch=scratch)
    if design.penalty is not None:
        high, low = exact.add((high, low), exact.scale(backend, -design.penalty, x))
    if forcing is not None:
        high, low = exact.add((high, low), (forcing, 0.0))
    return high + low, rss


def residual(design: Design, lengths: Array, targets: Columns | None, x: Pair) -> Array:
    """b - Ax for every row; in extra precision if x has a low part and the rows no weights."""

    def step(block: Block) -> Sums:
        if x[1] is None or block.weights is not None:
            return (_residual(block, block.matrix(), targets, x[0]),)
        sliced = _SlicedBlock(block, power_of_two(design.backend, lengths))
        return (sliced.residual(targets, x)[0],)

    return design.per_row(step, scratch=2 * x[0].shape[2])[0]
