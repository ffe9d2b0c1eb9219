"""A factorisation kept for later solves, and what the derivative rules need to know of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..arguments.layout import Layout, batch_shape
from ..backends import SINGLE, Array, Backend, record
from ..solvers import Block, Factor, Policy, Problem, Solved, Tall
from .outputs import Reporting

record(Policy)

#: A half-precision cut that leaves less of a column's squared spread is an exact dependence.
_EXACT_SHARE = 1e-14
#: Weights multiply a residual's rounding by up to their ratio. It may cost a third of the digits.
_HARMLESS_RATIO = -1 / 3
#: Each correction of a residual gains at least three quarters of the digits.
_CORRECTION_GAIN = -3 / 4
#: Corrections where the ratio cannot be asked for, good to 1e28 in float64; and the most of any.
_FIXED_CORRECTIONS, _MOST_CORRECTIONS = 2, 4


@record
@dataclass
class Factored:
    """Keeps a factorisation for later solves: more targets, or the backward pass.

    Under a tracer nothing is kept, and each property allows for any matrix.
    """

    policy: Policy
    reporting: Reporting = field(default_factory=Reporting)
    intercept: bool = False
    #: The eps of each feature, where a frame's columns differ from their common dtype.
    column_rounding: Sequence[float] = ()
    #: One for each batch shape and number field that a function transform has asked for.
    kept: dict[Any, tuple[Problem, Solved]] = field(default_factory=dict, init=False)

    @staticmethod
    def key(layout: Layout, complex_: bool) -> Any:
        return (
            layout.backend,
            layout.own and tuple(size for size in layout.own if size != 1),
            complex_,
        )

    def never_raise(self) -> None:
        self.reporting = self.reporting._replace(refuse=False)

    @contextmanager
    def quietly(self) -> Iterator[None]:
        """For a solve repeated for its derivative, whose forward pass has reported already."""
        reporting = self.reporting
        self.reporting = reporting._replace(detailed=False, refuse=False, warn=False)
        yield
        self.reporting = reporting

    @property
    def method(self) -> str:
        if not self.kept or self.policy.steps is not None:
            return self.policy.method
        return next(iter(self.kept.values()))[1].solver.method

    @property
    def deficient(self) -> bool:
        return not self.kept or any(solved.solver.deficient for _, solved in self.kept.values())

    @property
    def masked(self) -> bool:
        return not self.kept or any(solved.masked for _, solved in self.kept.values())

    @property
    def narrow_factor(self) -> Factor | None:
        """The one factor, if even its residuals are in float32, as on a card with slow float64."""
        if len(self.kept) != 1:
            return None
        ((problem, solved),) = self.kept.values()
        if problem.batch != 1 or not isinstance(solved.solver, Tall):
            return None
        factor = solved.solver.factor
        return None if factor.dtype == problem.dtype else factor

    @cached_property
    def corrections(self) -> int:
        """How often a residual must be corrected before the weights can multiply it."""
        if not self.kept:
            return _FIXED_CORRECTIONS
        return max(self._corrections(*each) for each in self.kept.values())

    def _corrections(self, problem: Problem, solved: Solved) -> int:
        fixed = self.policy.steps is not None
        from_dual = problem.is_wide and (solved.settled or not solved.solver.deficient)
        if problem.weights is None or from_dual or not problem.batch:
            return 0
        if fixed:
            return _FIXED_CORRECTIONS
        backend, xp, weights = problem.backend, problem.backend.xp, Block(problem).weights
        lightest = xp.min(xp.where(weights > 0, weights, xp.inf), axis=1)
        ratio = xp.max(weights, axis=1) / lightest
        powers = (_HARMLESS_RATIO + _CORRECTION_GAIN * i for i in range(_MOST_CORRECTIONS))
        limits = [min(problem.eps**power, float(xp.finfo(ratio.dtype).max)) for power in powers]
        return sum(backend.flags(*(ratio > limit for limit in limits)))

    def is_cut(self, backend: Backend, A: Array, ridge: Array) -> bool:
        """Whether the solve left out directions that are more than rounding."""
        half = backend.eps(A.dtype) > SINGLE
        if self.policy.steps is not None or not (half or self.policy.rcond is not None):
            return False
        if not self.kept:  # a ridge is exact, so half precision is not cut under one
            return self.policy.rcond is not None or ridge is None
        for problem, solved in self.kept.values():
            shares = solved.solver.geometry().unexplained if solved.solver.deficient else None
            if shares is not None and (
                self.policy.rcond is not None or problem.backend.flags(shares > _EXACT_SHARE)[0]
            ):
                return True
        return False

    def rank_and_pivots(
        self, backend: Backend, A: Array, weights: Array, ridge: Array, complex_: bool
    ) -> tuple[Array, Array]:
        """(..., 1, 1), and (..., p, 1) or None. The pivots are given where the cut kept those
        columns, and not the leading singular vectors."""
        layout = Layout(backend, batch_shape(A, weights, ridge), ())
        solver = self.kept[self.key(layout, complex_)][1].solver
        by_columns = self.policy.rcond is None and self.policy.method != "svd"
        pivots = solver.geometry().pivots if by_columns else None
        return layout.restore_members(solver.rank), layout.restore_members(pivots)
