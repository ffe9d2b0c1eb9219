"""The sums over the rows that the methods need. Products are in `dtype`, and sums of blocks in
working precision."""

from ..backends import Array, DType
from ..backends.operands import Operand
from .batching import stack
from .passes import Block, Sums, copies, has_border, per_row, sweep
from .problem import Columns, Problem, RightHandSide

#: The most products for each row, and in all, that members which differ only in their weights
#: may share. Past that, the products no longer fit in cache.
_POOLED_WIDTH, _POOLED_SIZE = 128, 1 << 23
#: Up to about this many columns, a second read of the rows would add much to a Gram product.
_AUGMENTED_COLUMNS = 96
#: With this many columns for each target, the targets' products with one another cost a card less
#: than reading the rows again.
COLUMNS_A_TARGET = 8
#: Up to this many, a CPU copies rows as they lie far sooner than it fits them into wider ones.
_PACKED_COLUMNS = 20
#: On a CPU, each block's n × n sum costs as much as 300 rows. Rows that are not copied come this
#: many for each column, and float32 copies half as many.
_GRAM_ROWS_A_COLUMN, _MOST_GRAM_ROWS = 4, 4096
#: A block that is read once, in place, need not fit in cache. This size hides its calls.
_STREAMED_ELEMENTS = 1 << 21


def _pooled(problem: Problem, targets: Columns) -> Sums:
    """Every member's sums as one product: the weights times each row's own outer product."""
    xp, block, n = problem.backend.xp, Block(problem), problem.columns
    matrix, values = block.matrix()[0, ...], block.read(targets)[0, ...]
    both = xp.concat([matrix, values], axis=1)
    pairs = [matrix[:, j : j + 1] * both for j in range(n)]
    sums = block.weights[..., 0] @ xp.concat([*pairs, values * values], axis=1)
    sums = xp.where(xp.min(block.weights, axis=1) >= 0, sums, xp.nan)  # as √w would give
    outer = xp.reshape(sums[:, : n * both.shape[1]], (-1, n, both.shape[1]))
    return outer[..., :n], outer[..., n:], sums[:, None, n * both.shape[1] :]


def _can_pool(problem: Problem, targets: Columns) -> bool:
    if problem.weights is None:
        return False
    width = problem.columns * (problem.columns + targets.width)
    return (
        problem.weights.batch > 1 == problem.matrix.batch == targets.batch
        and width <= min(_POOLED_WIDTH, _POOLED_SIZE // problem.rows)
        and not (problem.masked or problem.backend.is_complex(problem.dtype))
    )


def _gram_rows(problem: Problem, dtype: DType) -> int:
    """The least height of a block whose Gram matrix is taken."""
    copied = copies(problem, dtype) > 0
    if problem.backend.accelerated or (copied and dtype == problem.dtype):
        return 0
    return min(_GRAM_ROWS_A_COLUMN * problem.columns, _MOST_GRAM_ROWS) // (2 if copied else 1)


def _can_augment(problem: Problem, targets: Columns, dtype: DType) -> bool:
    """Whether the rows are copied anyway, and the targets' products cost less than a reread."""
    backend, columns, k = problem.backend, problem.columns, targets.width
    if problem.constant is not None:
        return False
    copied, narrow = copies(problem, dtype) > 0, columns + k <= _AUGMENTED_COLUMNS
    shared = targets.batch > problem.matrix.batch
    if backend.accelerated:
        return copied and (narrow or (COLUMNS_A_TARGET * k <= columns and not shared))
    if not narrow or k > columns:
        return False
    if problem.weights is not None:
        return True
    packed = columns <= _PACKED_COLUMNS
    return not shared and (problem.intercept and not has_border(problem) if packed else copied)


def joint_gram(block: Block, both: Array, targets: int) -> Sums:
    """The Gram matrix of [A, b]; and ‖b‖², where its diagonal is too rough for that."""
    problem, backend = block.problem, block.problem.backend
    whole = backend.cast(backend.operand(both).gram(), problem.dtype)
    if both.dtype == problem.dtype or not problem.exact_squares:
        return (whole,)
    return whole, block.squares(both[:, :, problem.columns : problem.columns + targets])


def parts_of_joint_gram(
    problem: Problem, targets: int, whole: Array, squares: Array = None
) -> Sums:
    """AᴴA, Aᴴb and ‖b‖²."""
    n, own = problem.columns, slice(problem.columns, problem.columns + targets)
    squares = problem.backend.diagonal(whole)[:, own, :].mT if squares is None else squares
    return whole[:, :n, :n], whole[:, :n, own], squares


def _augmented(problem: Problem, targets: Columns, dtype: DType) -> Sums:
    def step(block: Block) -> Sums:
        rows = block.weighted(block.augmented(targets, dtype), in_place=True)
        return joint_gram(block, rows, targets.width)

    k, batch = targets.width, problem.distinct(targets)
    sums = sweep(problem, step, scratch=k + _wide_squares(problem, k), dtype=dtype, batch=batch)
    return parts_of_joint_gram(problem, k, *sums)


def _wide_squares(problem: Problem, k: int) -> int:
    """The float32 elements a row that `Block.squares` takes for k columns."""
    return 2 * k * problem.exact_squares


def _bordered(problem: Problem, targets: Columns, dtype: DType, target_dtype: DType) -> Sums:
    """The ones go with the targets, so that their row of the Gram matrix comes with the moments."""
    backend = problem.backend

    def step(block: Block) -> Sums:
        features = backend.operand(block.weighted(block.read(problem.matrix, dtype), in_place=True))
        both = block.weighted(block.read(targets, target_dtype, ones=True), in_place=True)
        products = features.gram(), features.cross(backend.cast(both, dtype))
        sums = backend.sum(both if block.weights is None else block.weighted(both))
        widened = [backend.cast(x, problem.dtype) for x in (*products, sums)]
        return *widened, block.squares(both[:, :, 1:])

    batch, least = problem.distinct(targets), _gram_rows(problem, dtype)
    scratch = targets.width + 1 + _wide_squares(problem, targets.width)
    inner, crossed, sums, squares = sweep(
        problem, step, scratch=scratch, dtype=dtype, batch=batch, least_rows=least
    )
    whole = stack(backend, [sums, crossed], 1)  # [1, A]ᴴW[1, b]
    first_row = backend.adjoint(whole[:, 1:, :1])
    gram = stack(backend, [whole[:, :, :1], stack(backend, [first_row, inner], 1)], 2)
    return gram, whole[:, :, 1:], squares


def _target_scratch(problem: Problem, targets: Columns, dtype: DType) -> int:
    in_place = targets.data.dtype == dtype and targets.shift is None and problem.weights is None
    in_place = in_place and problem.backend.accelerated and not problem.backend.splits(dtype)
    copied = 0 if in_place else targets.width
    return copied + _wide_squares(problem, targets.width)


def _without_targets(problem: Problem, rhs: RightHandSide) -> RightHandSide:
    if rhs.linear is not None:
        return rhs
    return rhs._replace(linear=problem.backend.zeros((1, problem.columns, 1), problem.dtype))


def normal_equations(
    problem: Problem, rhs: RightHandSide, dtype: DType, target_dtype: DType
) -> tuple[Array, RightHandSide]:
    """AᴴWA, and the right-hand side with AᴴWb and ‖√W·b‖² filled in, from one pass."""
    backend, targets = problem.backend, rhs.targets

    def step(block: Block) -> Sums:
        matrix = backend.operand(block.weighted_matrix(dtype))
        gram = backend.cast(matrix.gram(), problem.dtype)
        if targets is None:
            return (gram,)
        values = block.weighted(block.read(targets, target_dtype))
        moments = matrix.cross(backend.cast(values, dtype))
        return gram, backend.cast(moments, problem.dtype), block.squares(values)

    if targets is None:
        least = _gram_rows(problem, dtype)
        (gram,) = sweep(problem, step, dtype=dtype, batch=problem.distinct(), least_rows=least)
        return gram, _without_targets(problem, rhs)
    if _can_pool(problem, targets):
        gram, moments, squares = _pooled(problem, targets)
    elif dtype == target_dtype and _can_augment(problem, targets, dtype):
        gram, moments, squares = _augmented(problem, targets, dtype)
    elif (
        has_border(problem)
        and targets.batch == 1
        and (problem.weights is None or backend.accelerated)
    ):
        gram, moments, squares = _bordered(problem, targets, dtype, target_dtype)
    else:
        scratch, batch = _target_scratch(problem, targets, dtype), problem.distinct(targets)
        least = _gram_rows(problem, dtype)
        gram, moments, squares = sweep(
            problem, step, scratch=scratch, dtype=dtype, batch=batch, least_rows=least
        )
    return gram, rhs._replace(moments=moments, squares=squares)


def project(
    problem: Problem, rhs: RightHandSide, dtype: DType, *, squares: bool = True
) -> RightHandSide:
    """The right-hand side with AᴴWb and the `squares` ‖√W·b‖² filled in, if they are not yet."""
    targets = rhs.targets
    if targets is None or rhs.moments is not None:
        return rhs if targets is not None else _without_targets(problem, rhs)

    def step(block: Block) -> Sums:
        backend, values = problem.backend, block.read(targets, dtype)
        moments = block.operand(dtype).cross(block.times_weights(values))
        moments = backend.cast(moments, problem.dtype)
        return (moments, block.squares(block.weighted(values))) if squares else (moments,)

    scratch, batch = 2 * _target_scratch(problem, targets, dtype), problem.distinct(targets)
    least = 0 if copies(problem, dtype) else _STREAMED_ELEMENTS // (problem.columns + scratch)
    found = sweep(problem, step, scratch=scratch, dtype=dtype, batch=batch, least_rows=least)
    return rhs._replace(moments=found[0], squares=found[1] if squares else None)


def preconditioned_gram(
    problem: Problem, basis: Array, dtype: DType, *, triangular: bool = False
) -> Array:
    """The Gram matrix of [√W·A; √λ]·basis. Each row is rounded alone, so the rounding that
    `basis` magnifies does not grow with m."""
    backend = problem.backend
    narrow = backend.cast(basis, dtype)

    def times_basis(block: Block) -> Array:
        if triangular and not backend.accelerated:
            return backend.times_upper(block.matrix(dtype), block.pick(narrow))
        return block.operand(dtype).times(block.pick(narrow))

    def step(block: Block) -> Sums:
        rows = block.weighted(block.present(times_basis(block)), in_place=True)
        return (backend.cast(backend.operand(rows).gram(), problem.dtype),)

    (gram,) = sweep(problem, step, scratch=basis.shape[2], dtype=dtype)
    if problem.penalty is None:
        return gram
    ridge_rows = backend.cast(backend.xp.sqrt(problem.penalty) * basis, dtype)
    return gram + backend.cast(backend.operand(ridge_rows).gram(), problem.dtype)


def _residual(block: Block, matrix: Operand, targets: Columns | None, x: Array) -> Array:
    if targets is None:
        return matrix.times(-block.pick(x))
    return block.read(targets, x.dtype) - matrix.times(block.pick(x))


def gradient(problem: Problem, rhs: RightHandSide, x: Array) -> Sums:
    """AᴴW(b - Ax) - λx + c, and ‖√W(b - Ax)‖². Products are in the dtype of x."""
    backend, dtype = problem.backend, x.dtype

    def step(block: Block) -> Sums:
        matrix = block.operand(dtype)
        residual = block.present(_residual(block, matrix, rhs.targets, x))
        descent = matrix.cross(block.times_weights(residual))
        return backend.cast(descent, problem.dtype), block.squares(block.weighted(residual))

    scratch = (2 + backend.accelerated + problem.exact_squares) * x.shape[2]
    descent, rss = sweep(problem, step, scratch=scratch, dtype=dtype)
    if problem.penalty is not None:
        descent = descent - problem.penalty * backend.cast(x, problem.dtype)
    return descent if rhs.linear is None else descent + rhs.linear, rss


def residuals(problem: Problem, targets: Columns | None, x: Array) -> Array:
    """b - Ax for every row, in the dtype of x."""

    def step(block: Block) -> Sums:
        return (_residual(block, block.operand(x.dtype), targets, x),)

    return per_row(problem, step, scratch=2 * x.shape[2], dtype=x.dtype)[0]
