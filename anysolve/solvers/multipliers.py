"""One chunk's share of the sums of `running.py`: S = QᴴQ, c = Qᴴr and ‖r‖²."""

from functools import partial
from typing import NamedTuple

from ..backends import ALL, Array, Backend
from .batching import stack
from .passes import Block, Sums, sweep
from .problem import Columns, Problem
from .sums import COLUMNS_A_TARGET, joint_gram, parts_of_joint_gram


def sums_of(backend: Backend, Q: Array, residual: Array) -> Sums:
    """In double precision."""
    rows, wide = backend.operand(Q), backend.floating(double=True)
    gram, moments = (backend.cast(each, wide) for each in (rows.gram(), rows.cross(residual)))
    return gram, moments, backend.squares(backend.cast(residual, wide))


class Faint(NamedTuple):
    """The d columns of Q that are taken in working precision, and their share of Ax."""

    places: tuple[int, ...]
    #: (B, n, d): those columns of Z. (B, d, k), in float32: the coefficients of those of Q.
    basis: Array
    y: Array

    def complete(self, block: Block, Q: Array, b: Array) -> tuple[Array, Array]:
        """Write them into a block of Q, and take their share from its targets."""
        backend = block.problem.backend
        own = block.operand(self.basis.dtype).times(block.pick(self.basis))
        own = backend.cast(own, Q.dtype)
        for i, j in enumerate(self.places):
            Q = backend.assign(Q, (ALL, ALL, j), own[:, :, i])
        return Q, b - backend.matmul(own, block.pick(self.y))


class Multipliers(NamedTuple):
    """What the rows are multiplied by, in the dtype of the products."""

    #: x alone where Q is the rows themselves; Z and x; or for few targets, the one matrix [Z, x].
    arrays: tuple[Array, ...]
    joined: bool
    faint: Faint | None = None

    @classmethod
    def of(cls, problem: Problem, basis: Array, x: Array) -> "Multipliers":
        if basis is None:
            return cls((x,), joined=False)
        if basis.shape[0] < problem.batch or COLUMNS_A_TARGET * x.shape[2] > problem.columns:
            return cls((basis, x), joined=False)
        return cls((stack(problem.backend, [basis, x], 2),), joined=True)

    def sums(self, problem: Problem, targets: Columns) -> Sums:
        backend, dtype, n, k = problem.backend, self.arrays[0].dtype, problem.columns, targets.width
        held = backend.eps(targets.data.dtype) >= backend.eps(dtype)  # or shift before rounding

        def values(block: Block) -> Array:
            return backend.cast(block.read(targets, dtype if held else problem.dtype), dtype)

        def plain(block: Block) -> Sums:
            rows, x = block.weighted_matrix(dtype), block.pick(self.arrays[0])
            return sums_of(backend, rows, block.weighted(values(block)) - backend.matmul(rows, x))

        def completed(block: Block, Q: Array) -> tuple[Array, Array]:
            b = values(block)
            return (Q, b) if self.faint is None else self.faint.complete(block, Q, b)

        def apart(block: Block) -> Sums:
            Q, fitted = map(block.operand(dtype).times, map(block.pick, self.arrays))
            Q, b = completed(block, Q)
            residual = block.weighted(b - fitted, in_place=True)
            return sums_of(backend, block.weighted(Q, in_place=True), residual)

        def joined(block: Block) -> Sums:
            both, b = completed(block, block.operand(dtype).times(block.pick(self.arrays[0])))
            both = backend.subtract_from(b, both, (ALL, ALL, slice(n, None)))
            return joint_gram(block, block.weighted(both, in_place=True), k)

        widened = 2 * (n * (1 + problem.masked) + k) if self.faint else 0
        preconditioned = partial(sweep, scratch=n + 4 * k + widened, dtype=dtype)
        if self.joined:
            sums = preconditioned(problem._replace(exact_squares=True), joined)
            return parts_of_joint_gram(problem, k, *sums)
        if len(self.arrays) > 1:
            return preconditioned(problem, apart)
        return sweep(problem, plain, scratch=3 * k, dtype=dtype)
