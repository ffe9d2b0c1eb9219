"""To working coordinates and back.

Working columns are the caller's, times a power of two where their range requires it, and with an
intercept less a shift near their mean. So x = (intercept, slopes) in the caller's units is

    intercept = z₀ + level - shift·z₁,    slopes = scale·z₁

for working coefficients z, where `level` is the shift of the targets.
"""

import math

from ..backends import Array
from . import exact
from .batching import stack
from .norms import power_of_two
from .passes import Block, Sums, sweep
from .problem import Columns, Problem, RightHandSide

#: The mean of this many rows is within a sixteenth of a standard deviation of the true one.
_SAMPLED_ROWS = 256
#: A sample with under an eighth of its share of the weight has missed the rows that matter.
_SAMPLE_SHORTFALL = 8
#: The mean of this many elements takes less time than checking a sample's weight.
_UNSAMPLED = 1 << 16


def weighted_mean(block: Block, values: Array) -> Array:
    """(B, 1, c), over the rows of a block."""
    backend = block.problem.backend
    if block.weights is None:
        return backend.mean(values)
    shares = block.weights / backend.sum(block.weights)  # so that one row is its own mean, exactly
    return backend.cross(backend.cast(shares, values.dtype), values)


def centre(problem: Problem, columns: Columns) -> Columns:
    """Shift columns to lie near zero, if there is an intercept and they have no shift yet.

    The shift need not be the mean, since the column of ones takes up the rest. For tall columns it
    is rounded to their own precision, so that a float32 block subtracts the very same value.
    """
    if not problem.intercept or columns.shift is not None:
        return columns
    backend, stride = problem.backend, -(-problem.rows // _SAMPLED_ROWS)
    width = columns.width
    if problem.weights is not None and problem.batch * problem.rows * width <= _UNSAMPLED:
        stride = 1
    sample = Block(problem, None, slice(0, problem.rows, stride) if stride > 1 else None)

    def sums(block: Block) -> Sums:
        weights = backend.cast(block.weights, problem.dtype)
        return backend.cross(weights, block.unshifted(columns)), backend.sum(block.weights)

    def sample_misleads() -> bool:
        if stride == 1 or problem.weights is None or backend.accelerated:  # a GPU is not asked
            return stride > 1 and problem.weights is not None
        expected = backend.sum(Block(problem).weights) / stride
        return backend.flags(_SAMPLE_SHORTFALL * backend.sum(sample.weights) < expected)[0]

    if sample_misleads():
        total, mass = sweep(problem, sums, scratch=width, batch=problem.distinct(columns))
        mean = total / mass
    else:
        mean = weighted_mean(sample, sample.unshifted(columns))
    if backend.eps(columns.data.dtype) > problem.eps and not problem.is_wide:
        single = backend.floating(double=False, complex_=backend.is_complex(problem.dtype))
        mean = backend.cast(backend.cast(mean, single), problem.dtype)
    return Columns(columns.data, columns.members, columns.scale, mean)


def centred(problem: Problem) -> Problem:
    if not problem.intercept:
        return problem
    return problem._replace(matrix=centre(problem, problem.matrix))


def ones(block: Block) -> Array:
    """(B, m, 1): the intercept's column, with zeros in the absent rows."""
    problem, backend = block.problem, block.problem.backend
    if problem.constant is not None:
        return backend.cast(block.raw(problem.constant), problem.dtype)
    return block.present(backend.full((1, problem.rows, 1), 1, problem.dtype))


def about_mean(problem: Problem, columns: Columns, *, room: bool = False) -> tuple[Array, Array]:
    """A copy of all the rows with the intercept projected out, and the mean that their shift had
    left in them. Absent rows are zero. Without an intercept the mean is None.

    With `room`, both start with the ones' own column, which the caller may overwrite.
    """
    backend, block = problem.backend, Block(problem)
    rows = block.present(block.read(centre(problem, columns), ones=room))
    if not problem.intercept:
        return rows, None
    if problem.weights is None and problem.constant is None:
        mean = backend.mean(rows)
        rows -= mean  # shifting has made a copy
        return rows, mean
    constant = ones(block)
    mass = backend.squares(block.weighted(constant))
    mean = backend.cross(block.times_weights(constant), rows) / mass
    return rows - constant * mean, mean


def right_hand_side(
    problem: Problem, targets: Columns | None, linear: Array = None
) -> RightHandSide:
    """The caller's b and c in working coordinates. c transforms by the adjoint of the map of x."""
    scale = None if targets is None else targets.scale
    targets = None if targets is None else centre(problem, targets)
    if linear is None:
        return RightHandSide(targets, None, scale)
    backend = problem.backend
    linear = backend.cast(linear, problem.dtype)
    for factor in (weight_scale(problem), units(problem), scale):
        linear = linear if factor is None else linear * factor
    if problem.intercept:
        first = linear[:, :1, :]
        slopes = linear[:, 1:, :] - backend.adjoint(problem.matrix.shift) * first
        linear = stack(backend, [first, slopes], 1)
    return RightHandSide(targets, linear, scale)


def normalised(problem: Problem, rhs: RightHandSide) -> RightHandSide:
    """A linear term without targets, scaled so that its squares are in range."""
    if rhs.targets is not None or rhs.linear is None:
        return rhs
    backend, xp = problem.backend, problem.backend.xp
    scale = 1 / power_of_two(backend, xp.max(xp.abs(rhs.linear), axis=1, keepdims=True))
    return rhs._replace(linear=rhs.linear * scale, scale=scale)


def unshifted(problem: Problem, z: Array, level: Array = None) -> Array:
    """Working coefficients, with the intercept taken back to the origin."""
    if not problem.intercept:
        return z
    backend = problem.backend
    first = backend.scalar(z[:, :1, :]) - backend.scalar(problem.matrix.shift @ z[:, 1:, :])
    return backend.with_first_row(z, first if level is None else first + backend.scalar(level))


def exactly_unshifted(problem: Problem, z: exact.Pair, level: Array) -> Array:
    """The same in extended precision, since the intercept is a difference of large terms."""
    if not problem.intercept:
        return z[0]
    slopes = z[0][:, 1:, :], z[1][:, 1:, :]
    first = exact.small_product(problem.backend, -problem.matrix.shift, slopes)
    first = exact.add(first, (z[0][:, :1, :], z[1][:, :1, :]))
    first = first if level is None else exact.add(first, (level, 0.0))
    return stack(problem.backend, [first[0], slopes[0]], 1)


def rescaled(problem: Problem, x: Array, scale: Array = None) -> Array:
    """Unshifted coefficients in the caller's units. `scale` is that of the right-hand side."""
    factors = units(problem)
    if factors is None:
        return x if scale is None else x / scale
    if scale is None:
        return x * factors
    # Either power of two alone could take x out of range. Their ratio can only if x ends there.
    ratio = factors / scale
    return problem.backend.where((ratio > 0) & (ratio < math.inf), x * ratio, x * factors / scale)


def relative(problem: Problem, x: Array) -> Array:
    """The same up to one factor, which keeps their squares in range."""
    factors = units(problem)
    if factors is None:
        return x
    return x * (factors / problem.backend.xp.max(factors, axis=1, keepdims=True))


def units(problem: Problem) -> Array:
    """(B, n, 1): what takes working coefficients to the caller's; None for nothing."""
    scale, backend = problem.matrix.scale, problem.backend
    if scale is None or not problem.intercept:
        return None if scale is None else scale.mT
    return stack(backend, [backend.full((1, 1, 1), 1, scale.dtype), scale.mT], 1)


def weight_scale(problem: Problem) -> Array:
    return None if problem.weights is None else problem.weights.scale


def offsets(problem: Problem) -> Array:
    """(B, 1, n): the shift of each working column, which is zero for the ones."""
    backend = problem.backend
    if not problem.intercept:
        return backend.zeros((1, 1, problem.columns), problem.dtype)
    return stack(backend, [backend.zeros((1, 1, 1), problem.dtype), problem.matrix.shift], 2)


def caller_offsets(problem: Problem) -> Array:
    factors = units(problem)
    return offsets(problem) if factors is None else offsets(problem) / factors.mT


def offset_lengths(problem: Problem, lengths: Array) -> Array:
    """(B, n, 1): the length of the constant that was taken from each column."""
    return abs(offsets(problem)).mT * problem.backend.scalar(lengths[:, :1, :])


def uncentred_lengths(problem: Problem, lengths: Array) -> Array:
    """The lengths of the columns before their shift, which is close to their mean."""
    if not problem.intercept:
        return lengths
    return problem.backend.xp.hypot(lengths, offset_lengths(problem, lengths))


def without_weights(problem: Problem) -> Problem:
    """The same rows, each with weight 1, or 0 if it is absent."""
    if problem.unweighted is not None:
        rows, matrix = problem.unweighted, problem.matrix
        return rows._replace(matrix=rows.matrix._replace(scale=matrix.scale, shift=matrix.shift))
    present = problem.backend.cast(Block(problem).weights > 0, problem.real_dtype)
    return problem._replace(weights=Columns(present))
