"""What one rung of the ladder hands to the next."""

from typing import Any, NamedTuple

from . import blanks, coordinates
from .factor import Start
from .host import Test
from .precision import Policy
from .problem import Columns, Problem, RightHandSide
from .qr import Triangle
from .screening import InRange
from .spectrum import Spectrum
from .tall import Tall
from .wide import Dual


class Attempt(NamedTuple):
    #: The members that are still to be solved, as they were given.
    given: Problem
    targets: Columns | None
    #: The tall problem that stands for them: themselves centred, or their transpose.
    problem: Problem
    rhs: RightHandSide
    #: A `Tall` or a `Dual` without a factor: it turns each rung's factor into a solver.
    form: Any
    #: The last rung's `Solver`, its first solution, and the tests that a member must pass there.
    solver: Any = None
    start: Start = None  # type: ignore[assignment]  # until the first rung has run
    tests: tuple[Test, ...] = ()
    #: Those of them that do not concern the rank.
    factor_tests: tuple[Test, ...] = ()
    #: What a member must pass for CholeskyQR2 to start from this factor; empty if none does.
    preconditions: tuple[Test, ...] = ()
    #: What later rungs can reuse: the last Gram factor, R, and R's spectrum.
    gram_factor: Any = None
    triangle: Triangle | None = None
    spectrum: Spectrum | None = None
    #: Every length of zero is known to be that of a blank column or target.
    blank_zeros: bool = False

    @classmethod
    def begin(cls, given: Problem, targets: Columns | None) -> "Attempt":
        if given.is_wide:
            dual = Dual.of(given)
            rhs = dual.right_hand_side(targets)
            return cls(given, targets, dual.transposed, rhs, dual)
        problem = coordinates.centred(given)
        return cls(given, targets, problem, coordinates.right_hand_side(problem, targets), _TALL)

    def tried(
        self,
        start: Start,
        policy: Policy,
        *tests: Test,
        noise: float = 0.0,
        preconditions: tuple[Test, ...] = (),
        **reusable: Any,
    ) -> "Attempt":
        """With a factorisation that presumes full rank, so that this is tested too."""
        solver = self.form.with_factor(start.factor)
        if solver.factor is not start.factor:
            start = start._replace(factor=solver.factor)
        full_rank = solver.rank_tests(policy, noise)
        return self._replace(
            rhs=start.rhs,
            solver=solver,
            start=start,
            tests=(*tests, *full_rank),
            factor_tests=tests,
            preconditions=preconditions and (*preconditions, *full_rank),
            **reusable,
        )

    def excusing(self, tests: tuple[Test, ...]) -> tuple[Test, ...]:
        return blanks.excused(tests) if self.blank_zeros else tests

    @property
    def is_single(self) -> bool:
        """Whether the last rung's pass had float32 products, so that it tests their range."""
        return any(isinstance(test, InRange) for test in (*self.tests, *self.preconditions))

    def needs_covariance(self, policy: Policy) -> bool:
        return policy.accurate_factor and isinstance(self.form, Tall)


_TALL = Tall(None)  # type: ignore[arg-type]  # it holds nothing but its factor
