"""The normal equations: one pass for the Gram matrix, and a second that makes its factor exact."""

from ..backends import Array, DType
from .design import Block, Columns, Design, Sums
from .refinement import Seed
from .small import diagonal_matrix, epsilon, inverse_root, largest_eigenvalue, norm, or_one
from .tall import TallFactor, tall_factor, with_root


def _pooled_sums(design: Design, targets: Columns) -> Sums:
    """Every member's sums as one product: the weights times each row's own outer product."""
    xp, block, n = design.backend.xp, design.whole(), design.columns
    matrix, values = block.matrix()[0, ...], block.read(targets)[0, ...]
    both = xp.concat([matrix, values], axis=1)
    pairs = [matrix[:, j : j + 1] * both for j in range(n)]
    sums = block.weights[..., 0] @ xp.concat([*pairs, values * values], axis=1)
    outer = xp.reshape(sums[:, : n * both.shape[1]], (-1, n, both.shape[1]))
    return outer[..., :n], outer[..., n:], sums[:, None, n * both.shape[1] :]


def normal_equations(
    design: Design, targets: Columns | None, dtype: DType
) -> tuple[Array, Seed | None]:
    """AᴴWA and the moments of the targets, from products in `dtype` summed in working precision."""
    backend = design.backend

    def step(block: Block) -> Sums:
        matrix = block.weighted_matrix(dtype)
        gram = backend.cast(backend.gram(matrix), design.dtype)
        if targets is None:
            return (gram,)
        values = block.weighted(block.read(targets))
        moments = backend.cross(matrix, backend.cast(values, dtype))
        return gram, backend.cast(moments, design.dtype), backend.squares(values)

    scratch = 0 if targets is None else targets.width
    if design.pooled and targets is not None and design.columns * (design.columns + scratch) <= 128:
        gram, *sums = _pooled_sums(design, targets)
    else:
        gram, *sums = design.sweep(step, scratch=scratch, count=design.differing(targets))
    return gram, None if targets is None else Seed(targets, *sums)


def penalised(design: Design, gram: Array) -> Array:
    if design.penalty is None:
        return gram
    return gram + diagonal_matrix(design.backend, design.penalty, design.dtype)


def from_gram(
    design: Design, gram: Array, seed: Seed | None, dtype: DType, keep: Array = None
) -> TallFactor:
    """Factor a Gram matrix whose products were taken in `dtype`. A failure holds NaN."""
    backend = design.backend
    squares, gram = backend.diagonal(gram), penalised(design, gram)
    diagonal = backend.diagonal(gram)
    diagonal = diagonal if keep is None else or_one(backend, diagonal)
    if design.columns <= 16:  # ‖S‖²/trace(S) for the scaled matrix S, without forming it
        weights = 1 / diagonal
        top = (backend.figure(weights.mT @ (abs(gram) ** 2 @ weights)) / design.columns) ** 0.5
    else:
        top = norm(backend, gram / (diagonal**0.5 * diagonal.mT**0.5)) ** 0.5
    noise = top * (epsilon(backend, dtype) * backend.run_length**0.5 / 11)
    root = inverse_root(backend, gram, keep)
    factor = tall_factor(design, root, squares, top, "cholesky", noise)
    factor.keep, factor.seed = keep, seed
    return factor


def contraction(factor: TallFactor) -> Array:
    """The most that is left of an error after one refinement step with a Gram factor."""
    root = factor.root
    return root.gram_noise * root.amplification * root.amplification


def too_coarse(factor: TallFactor, dtype: DType) -> Array:
    """Where a Gram factor would show in the standard errors: refinement repairs x, not R."""
    root = factor.root
    eps = epsilon(root.design.backend, dtype)
    allowed = 4e-12 if max(root.design.rounding, eps) < 1e-10 else 2e-5
    return root.amplification > (allowed / eps) ** 0.5


def preconditioned_gram(design: Design, basis: Array) -> Array:
    """The Gram matrix of A·basis. Each row is rounded alone, so noise does not grow with m."""
    backend = design.backend

    def step(block: Block) -> Sums:
        return (backend.gram(block.weighted(backend.matmul(block.matrix(), block.pick(basis)))),)

    (gram,) = design.sweep(step, scratch=basis.shape[2])
    if design.penalty is None:
        return gram
    return gram + backend.adjoint(basis) @ (design.penalty * basis)


def polish(factor: TallFactor) -> tuple[TallFactor, Array]:
    """CholeskyQR2: a factor as good as Householder's, and the members for which that held."""
    design, root = factor.root.design, factor.root.matrix
    backend = design.backend
    gram = preconditioned_gram(design, root)
    correction = inverse_root(backend, gram, factor.keep)
    worked = norm(backend, correction) ** 2 * largest_eigenvalue(backend, gram) < 16
    return with_root(factor, backend.xp.where(worked, root @ correction, root), "qr"), worked
