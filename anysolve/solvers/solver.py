"""One differentiable operation holds every solve, its validation and its branches on values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..backends import ALL, Array, Backend, backend_of
from ..errors import AccuracyWarning, warn
from .derivatives import Rule
from .design import Columns, Design
from .diagnosis import Labels, explain
from .groups import Blank
from .inputs import Precision
from .ladder import factor_tall
from .layout import Layout, batch_shape
from .protocol import Factor, Geometry, Options, Request, Solved
from .screening import BadValuesError
from .small import epsilon, input_rounding
from .wide import factor_wide


class Outputs(NamedTuple):
    """Each has the caller's batch axes and two more. The last six are for regression alone."""

    x: Array
    residual: Array
    error: Array
    rss: Array
    rank: Array
    cond: Array
    total: Array = None
    level: Array = None
    root: Array = None
    shift: Array = None
    aliases: Array = None
    pivots: Array = None


def make_design(
    backend: Backend,
    count: int,
    A: Array | Columns,
    weights: Array = None,
    ridge: Array = None,
    *,
    complex_: bool = False,
    intercept: bool = False,
) -> Design:
    """The design for arrays with one batch axis."""
    dtype = backend.floating(double=True, complex_=complex_)
    matrix = A if isinstance(A, Columns) else Columns(A)
    rounding = input_rounding(backend, matrix.data.dtype)
    design = Design(backend, count, matrix, dtype, rounding, intercept=intercept)
    if weights is not None:
        design.weights = Columns(weights)
    if ridge is not None:
        penalised = backend.arange(design.columns)[None, :, None] >= int(intercept)
        design.penalty = backend.cast(ridge, design.real_dtype) * backend.cast(
            penalised, design.real_dtype
        )
    return design


def factor_any(design: Design, targets: Columns | None, options: Options) -> Factor:
    if design.count == 0 or design.columns == 0:
        return Blank(design, 0.0)
    return (factor_wide if design.rows < design.columns else factor_tall)(design, targets, options)


@dataclass
class Factored:
    """Keeps a factorisation for later solves: more targets, or the backward pass."""

    options: Options
    labels: Labels = field(default_factory=Labels)
    intercept: bool = False
    #: Called once with the geometry, where its values can be read even under vmap.
    review: Callable[[Backend, Geometry, Array], None] | None = None
    #: Completes the design of rows that were mixed before they came here.
    prepare: Callable[[Design, Layout], Design] | None = None
    #: Which features were single precision before they joined double ones.
    single: Sequence[bool] = ()
    factors: dict[Any, tuple[Design, Factor]] = field(default_factory=dict)

    @property
    def method(self) -> str:
        return next(iter(self.factors.values()))[1].method

    @property
    def deficient(self) -> bool:
        return any(factor.deficient for _, factor in self.factors.values())


@dataclass
class LeastSquares:
    """x = (AᴴWA + λI)⁺(AᴴWb + c), from the inputs (A, b, c, weights, ridge)."""

    factored: Factored
    precision: Precision
    precise: bool = False
    #: A solve inside a derivative: NaN flows through it, and it reports nothing.
    quiet: bool = False
    #: Keep x in working precision: the derivative rule forms b - Ax and Av, which cancel.
    unrounded: bool = False

    differentiable = 2

    def __call__(self, *inputs: Array) -> Outputs:
        backend = backend_of(inputs[0])
        if self.unrounded or not backend.tracks_gradients(*inputs):
            return Outputs(*backend.apply(self, *inputs))
        x, *others = backend.apply(replace(self, unrounded=True), *inputs)
        return Outputs(backend.cast(x, self.precision.dtype(backend)), *others)

    def evaluate(self, backend: Backend, *inputs: Array) -> Sequence[Array]:
        A, b, c, weights, ridge = inputs
        width = 0 if b is None else math.prod(b.shape)
        with backend.computing(max(math.prod(A.shape), width), min(A.shape[-2:])):
            try:
                return self._evaluate(backend, A, b, c, weights, ridge)
            except BadValuesError:
                raise explain(backend, self.factored.labels, A, b, weights, ridge) from None

    def _evaluate(
        self, backend: Backend, A: Array, b: Array, c: Array, weights: Array, ridge: Array
    ) -> Outputs:
        factored, options = self.factored, self.factored.options
        layout = Layout(backend, batch_shape(A, weights, ridge), batch_shape(b, c))
        k = 0 if b is None and c is None else (c if b is None else b).shape[-1]
        dtype, real = self.precision.dtype(backend), self.precision.real_dtype(backend)
        targets = None if b is None else Columns(layout.targets(b))
        request = Request(targets, epsilon(backend, dtype), layout.targets(c), self.precise)
        request.propagate = options.propagate or self.quiet
        width = request.width if k else 0

        key = (backend, tuple(size for size in layout.own if size != 1), self.precision.complex_)
        if key not in factored.factors:
            matrices = layout.columns(A), layout.members(weights), layout.members(ridge)
            kinds = {"complex_": self.precision.complex_, "intercept": factored.intercept}
            design = make_design(backend, layout.count, *matrices, **kinds)
            if any(factored.single) and design.rounding < 1e-10:
                marks = [False] * factored.intercept + list(factored.single)
                design.single = backend.asarray(np.array(marks)[None, :, None])
            design = design if factored.prepare is None else factored.prepare(design, layout)
            chunked = width > _targets_at_once(design, width)
            request.seeded = c is None and width > 0 and not chunked
            if chunked:  # refining them all would cost more than a float32 Gram matrix saves
                options = replace(options, single=False)
            factor = factor_any(design, targets if request.seeded else None, options)
            factored.factors[key] = design, factor
        design, factor = factored.factors[key]
        request.residual = design.rows < design.columns
        regression = options.regression and not self.quiet

        dtype = design.dtype if self.unrounded else dtype
        kept = {"x": dtype, "error": real, "rss": design.real_dtype if regression else real}
        kept |= {"residual": dtype} if request.residual else {}
        kept |= {"total": design.real_dtype, "level": design.dtype} if regression else {}
        results, doubtful = _solve_in_chunks(design, factor, request, width, kept)
        if doubtful and options.warn and not self.quiet:
            warn(
                "Fewer than two digits of the solution can be trusted: the problem is nearly "
                "singular, or its solution is nearly zero. Remove or combine columns, "
                "or add a ridge.",
                AccuracyWarning,
            )
        results = {name: layout.restore_targets(value, k) for name, value in results.items()}
        results.setdefault("residual", None)
        rank = factor.rank
        if regression:
            geometry = factor.geometry()
            if factored.review is not None and geometry.aliases is not None:
                factored.review(backend, geometry, rank)
            pivots = None if geometry.pivots is None else geometry.pivots[..., None]
            shared = {"root": geometry.root, "shift": geometry.shift, "aliases": geometry.aliases}
            results |= {
                name: layout.restore_members(x) for name, x in (shared | {"pivots": pivots}).items()
            }
        cond = layout.restore_members(backend.cast(backend.stacked(factor.cond), real))
        return Outputs(**results, rank=layout.restore_members(rank), cond=cond)

    def _rule(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Rule:
        A, _, _, weights, ridge = inputs
        again, factored = replace(self, quiet=True), self.factored
        return Rule(
            backend_of(A),
            inputs,
            outputs,
            lambda b, c: again(A, b, c, weights, ridge),
            intercept=factored.intercept,
            deficient=factored.deficient,
        )

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]:
        return self._rule(inputs, outputs).pull_back(cotangents, wanted)

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]:
        return self._rule(inputs, outputs).push_forward(tangents)


def _targets_at_once(design: Design, width: int) -> int:
    """Refinement keeps several n × k arrays, so very many targets are solved in chunks."""
    if width <= 256:
        return 256
    if design.backend.accelerated:
        return max(256, (1 << 19) // max(design.columns, 1))
    return max(256, (1 << 18) // max(design.columns, min(design.rows, 512)))


def _solve_in_chunks(
    design: Design, factor: Factor, request: Request, width: int, kept: dict[str, Any]
) -> tuple[dict[str, Array], bool]:
    """The fields of the solution named in `kept`, in the dtypes given there."""
    backend, most = design.backend, _targets_at_once(design, width)
    if 0 < width <= most:
        solved = factor.solve(request)
        return {n: backend.cast(getattr(solved, n), t) for n, t in kept.items()}, solved.doubtful
    heights = {"x": design.columns, "residual": design.rows}
    results = {
        n: backend.zeros((design.count, heights.get(n, 1), width), t) for n, t in kept.items()
    }

    def solve(chunk: slice) -> Solved:
        targets = None if request.targets is None else Columns(request.targets.data[..., chunk])
        forcing = None if request.forcing is None else request.forcing[..., chunk]
        return factor.solve(replace(request, targets=targets, forcing=forcing))

    def work(chunks: Sequence[slice]) -> bool:
        doubtful = False
        for chunk in chunks:
            solved = solve(chunk)
            doubtful = doubtful or solved.doubtful
            for name, dtype in kept.items():
                values = backend.cast(getattr(solved, name), dtype)
                results[name] = backend.assign(results[name], (ALL, ALL, chunk), values)
        return doubtful

    pieces = -(-width // most)
    chunks = [slice(width * i // pieces, width * (i + 1) // pieces) for i in range(pieces)]
    return results, any(backend.share(work, chunks) if pieces > 7 else [work(chunks)])
