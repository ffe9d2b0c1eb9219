"""Factor a tall or a wide matrix whose spectrum shows dependent columns. Each function returns its
solver and the first solution on the independent columns."""

from ...backends import Array
from .. import cholesky, coordinates, rank_rule, spectrum, sums, tolerances
from ..answer import counts
from ..batching import stack, take_rows
from ..factor import Factor, Start
from ..norms import or_one
from ..passes import Block
from ..precision import Policy
from ..problem import Columns, Problem, RightHandSide
from ..qr import Triangle, qr, triangulate
from ..screening import screen
from ..spectrum import Spectrum
from ..svd import svd
from .minimum_norm import MinimumNorm, Shortest, combinations, fit_columns
from .null_space import NullVectors, unexplained
from .pivoting import independent_columns


def _extremes(problem: Problem, kept: Array) -> tuple[int, int]:
    """The least and the largest rank in the batch."""
    ranks = problem.backend.to_numpy(counts(problem.backend, kept))
    return int(ranks.min()), int(ranks.max())


def steadied(factor: Factor) -> Factor:
    """CholeskyQR2, if Householder's rounding is magnified enough to stall refinement."""
    problem, size = factor.problem, factor.inverse_norm
    stalls = size * tolerances.householder_rounding(problem.eps, problem.rows) > 1
    if not problem.backend.flags(stalls & (size * problem.eps < tolerances.REACH))[0]:
        return factor
    better, test = cholesky.cholesky_qr2(factor)
    inverse = problem.backend.xp.where(test.failed(), factor.inverse, better.inverse)
    parts = inverse, factor.squares, factor.sigma_max
    return Factor.of(problem, factor.method, *parts, keep=factor.keep)


def from_triangle(
    problem: Problem, rhs: RightHandSide, triangle: Triangle, found: Spectrum, policy: Policy
) -> tuple[MinimumNorm, Start]:
    """Cut a tall matrix to the rank that the spectrum of its triangle gives."""
    backend, (least, most), cond = (
        problem.backend,
        _extremes(problem, found.kept),
        found.cond(problem),
    )
    source, basic = problem, None
    if policy.method == "svd" or policy.rcond is not None:
        own = spectrum.for_truncation(problem, triangle.R, found)
        basic = svd(problem, rhs, triangle, own)
    if policy.rcond is not None:  # the columns are dependent only in the truncated matrix
        U, found = backend.where(own.kept.mT, own.U, 0.0), own
        R = U @ (backend.adjoint(U) @ triangle.R)
        source, triangle = with_rows(problem, R), Triangle(R, R[:, :, :1], backend.squares(R).mT)
    pivots = independent_columns(
        problem, found.directions, found.kept, found.lengths, (least, most)
    )
    start = qr(source, rhs if source is problem else RightHandSide(), triangle, pivots.keep)
    factor = steadied(start.factor)
    nulls = NullVectors.of(factor, pivots, backend.gram(triangle.R), problem.columns - least)
    basic = basic or start._replace(factor=factor)
    truncated = rank_rule.truncates(problem, policy.rcond)
    solver = nulls.solver(problem, basic.factor, cond, truncated=truncated)
    return _with_cut_error(solver, found, policy), basic


def _with_cut_error(solver: MinimumNorm, found: Spectrum, policy: Policy) -> MinimumNorm:
    """Under `rcond` the answer rests on singular vectors, which no refinement repairs."""
    if policy.rcond is None:
        return solver
    return solver._replace(alias_error=solver.alias_error + found.cut_error(solver.factor.problem))


def with_rows(problem: Problem, rows: Array) -> Problem:
    """The problem whose working rows, with the weights and the ridge in them, are these."""
    scale, first = problem.matrix.scale, int(problem.intercept)
    data = rows[:, :, first:] if scale is None else rows[:, :, first:] / scale
    return problem._replace(
        matrix=Columns(data, scale=scale, shift=problem.matrix.shift),
        constant=Columns(rows[:, :, :1]) if problem.intercept else None,
        weights=None,
        penalty=None,
        unweighted=None,
        masked=False,
    )


def wide_spectrum(problem: Problem, rcond: float | None) -> Spectrum:
    """For a centred wide problem."""
    block = Block(problem)
    rows = block.matrix()
    plain = None if problem.weights is None else block.present(rows)
    if problem.unweighted is not None:
        plain = Block(coordinates.without_weights(problem)).matrix()
    return spectrum.of_rows(
        rank_rule.with_exact_columns(problem), block.weighted(rows), plain, rcond
    )


def from_rows(given: Problem, targets: Columns | None, policy: Policy) -> tuple[MinimumNorm, Start]:
    """Choose independent columns of a wide matrix, and fit all the others by them."""
    problem, targets, *_ = screen(given, targets)
    problem = coordinates.centred(problem)
    backend, xp, block, first = (
        problem.backend,
        problem.backend.xp,
        Block(problem),
        int(problem.intercept),
    )
    found, columns, scale = (
        wide_spectrum(problem, policy.rcond),
        problem.matrix,
        problem.matrix.scale,
    )
    cond, values = found.cond(problem), block.unshifted(columns)
    if policy.rcond is not None:  # the columns are dependent only in the truncated matrix
        weighted = block.weighted_matrix()
        found = spectrum.for_truncation(problem, weighted, found)
        U = backend.where(found.kept.mT, found.U, 0.0)
        values = U @ (backend.adjoint(U) @ weighted[:, :, first:])
        values = (
            values if block.weights is None else values / xp.sqrt(or_one(backend, block.weights))
        )
        values = (
            values + columns.shift if problem.intercept and problem.constant is None else values
        )
    columns = Columns(values if scale is None else values / scale, None, scale, columns.shift)
    ranks = _extremes(problem, found.kept)
    pivots = independent_columns(problem, found.directions, found.kept, found.lengths, ranks)

    def at_pivots(x: Array) -> Array:
        chosen = xp.where(pivots.active[:, first:, :], pivots.order[:, first:, None] - first, 0)
        return None if x is None else take_rows(backend, x.mT, chosen[..., 0]).mT

    basis = Columns(at_pivots(columns.data), None, at_pivots(scale), at_pivots(columns.shift))
    independent = problem._replace(matrix=basis, column_rounding=None, unweighted=None)
    rhs = coordinates.right_hand_side(independent, targets)
    triangle = triangulate(independent, rhs.targets)
    start = qr(independent, rhs, triangle, pivots.active)
    factor = steadied(start.factor)

    others = sums.project(independent, RightHandSide(columns, None, scale), problem.dtype)
    fitted = fit_columns(factor, others, factor.solve(others.moments))
    found_columns = combinations(factor, backend.gram(triangle.R), others, fitted)
    selector = pivots.selector(problem)

    def aliases(coefficients: Array) -> Array:
        M = stack(backend, [selector[:, :, :first], coefficients], 2)
        return xp.where(pivots.keep.mT, selector, M)

    def with_ones(of_ones: Array, of_others: Array) -> Array:
        return stack(backend, [of_ones[:, :first, :], backend.batched(of_others).mT], 1)

    mass = factor.squares[:, :1, :]
    misfit, along_ones = with_ones(0 * mass, fitted.estimate.rss), others.moments[:, :1, :]
    along_ones = with_ones(backend.cast(mass, problem.dtype), along_ones)
    share = unexplained(problem, misfit, with_ones(mass, others.squares), along_ones)
    shortest = Shortest.of(problem, aliases(found_columns.coefficients), pivots.active)
    naming = aliases(found_columns.significant), found_columns.error, share
    truncated = rank_rule.truncates(problem, policy.rcond)
    solver = MinimumNorm(factor, shortest, pivots, *naming, cond, truncated)
    return _with_cut_error(solver, found, policy), start._replace(factor=factor)
