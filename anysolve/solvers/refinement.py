"""Refine a solution until its estimated error is at rounding level, and no further.

Errors are tracked in the norm of the fitted values, ‖A·δx‖, in two parts. The *slack* comes from
the factor, and each step shrinks it. The *floor* comes from rounding in the residual and gradient,
and only an extra-precise pass lowers it. `amplification` and `gain` turn both into errors of x.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ..backends import Array
from . import exact, residuals
from .design import Columns, Design
from .members import merge, partition, subset
from .protocol import Request
from .small import inner, or_one, tiniest

_MOST_STEPS = 24


@dataclass(slots=True)
class Root:
    """A square root of the inverse Gram matrix, and how far it can be trusted."""

    design: Design
    #: (B, n, n), with matrix·matrixᴴ ≈ (AᴴWA + λI)⁻¹.
    matrix: Array
    #: (B, n, 1): the lengths of the working columns, ridge included.
    lengths: Array
    #: 1/σ_min of the columns scaled to unit length.
    amplification: Array
    #: ‖matrix‖ in the units of `Design.relative`.
    gain: Array
    #: The rounding in the scaled Gram matrix that was factored; None for an orthogonal factor.
    gram_noise: Array
    #: The data's largest share of a column's length, which is small under a dominant ridge.
    share: Array


@dataclass(slots=True)
class Seed:
    """Targets in working coordinates, and what one pass found out about them."""

    targets: Columns | None
    #: AᴴWb and ‖b‖².
    moments: Array
    squares: Array
    #: A first solution, where the method gives one.
    guess: Array = None
    forcing: Array = None
    #: What a forcing term without targets was multiplied by, to keep its squares in range.
    forcing_scale: Array = None
    #: See `Request.dual`.
    dual: bool = False

    @property
    def scale(self) -> Array:
        return self.forcing_scale if self.targets is None else self.targets.scale


@dataclass(slots=True)
class Iterate:
    x: Array
    #: The low part of x, once extra precision is in use.
    low: Array
    #: x with its intercept at the origin. The fields after it are figures.
    unshifted: Array
    rss: Array
    slack: Array
    floor: Array
    #: The size of the last step, and whether it failed to shrink.
    stride: Array
    stalled: Array
    #: The scaled length of x, and what turns an error in the fit into a relative error of x.
    size: Array
    scaled_gain: Array
    caller_gain: Array

    @property
    def error(self) -> Array:
        return (self.slack + self.floor) * self.caller_gain


@dataclass(slots=True)
class _Goals:
    """The relative errors at which each part stops mattering, in scaled and in caller's units."""

    slack: float
    floor: float
    caller_slack: float
    caller_floor: float
    #: For the slack once in extra precision.
    precise: float
    rss: float


def _goals(design: Design, request: Request) -> _Goals:
    rounding = request.rounding
    if request.precise:
        goal = rounding * 1e-4  # small coefficients should be correctly rounded too
        return _Goals(goal, goal, goal, goal, goal, rss=16 * rounding)
    if rounding > 1e-10:  # single precision
        goal = rounding * (2 if rounding > design.eps else 8)
        return _Goals(goal, goal, goal, goal, rounding, rss=64 * rounding)
    # The floor is a worst case. Independent roundings average out over the rows.
    floor = min(2e-14 * math.sqrt(design.rows), 3e-11)
    if not design.intercept:
        return _Goals(1e-14, floor, 1e-14, floor, 1e-15, rss=1e-11)
    # Far from the data an intercept is a small difference of large terms, and more so the more
    # rows pin it down. Its digits past the tenth are not worth an extra-precise pass.
    loose = min(max(floor, 2.5e-15 * design.rows), 1e-10)
    return _Goals(1e-14, floor, loose, loose, 1e-15, rss=1e-11)


def _advance(
    root: Root, seed: Seed, slope: Array, rss: Array, x: Array, low: Array, previous: Array
) -> Iterate:
    """Step from x (None for zero) by the inverse Gram matrix, and estimate what is left."""
    design, amplification = root.design, root.amplification
    backend, unit, squares = design.backend, design.eps / 2, design.backend.column_squares
    pull, length = backend.adjoint(root.matrix) @ slope, backend.figure(seed.squares) ** 0.5
    untaken = None
    if seed.guess is not None:  # past this reach a step can only spoil the guess
        within = amplification * design.eps < 0.25
        untaken = backend.xp.where(within, 0.0, squares(pull) ** 0.5 + length * unit)
        pull = backend.xp.where(within, pull, 0.0)
    step, gained = root.matrix @ pull, squares(pull)
    stride, step_size = gained**0.5, squares(root.lengths * step) ** 0.5

    rss = backend.figure(rss) - gained
    if seed.forcing is not None:
        rss = rss + 2 * inner(backend, seed.forcing, step)
    if design.penalty is not None:
        rss = rss - inner(backend, design.penalty * step, step if x is None else step + 2 * x)
    rss = abs(rss)

    slack = (4 * unit) * (step_size + amplification * stride)
    if root.gram_noise is not None:
        slack = slack + (root.gram_noise * amplification) * step_size
    stalled = stride < 0 if previous is None else stride > previous / 2
    if previous is not None:  # add the contraction that was seen to the one predicted
        slack = slack + 2 * gained / (stride + previous + tiniest(backend, design.dtype))
    if untaken is not None:
        slack, stalled = slack + untaken, stalled | (untaken > 0)

    size = step_size
    if x is None:
        x = step
    else:
        x, low = (x + step, None) if low is None else exact.add((x, low), (step, 0.0))
        size = squares(root.lengths * x) ** 0.5
    noise = length + 2 * amplification * rss**0.5
    if root.share is not None:
        noise = noise * root.share
    floor = (size + noise) * (unit if low is None else unit * residuals.precise_rounding(design))
    unshifted = design.unshifted(x, None if seed.targets is None else seed.targets.shift)
    if seed.dual:
        caller_gain = (1 if root.share is None else root.share) / or_one(backend, rss) ** 0.5
    else:
        caller_gain = root.gain / squares(design.relative(unshifted)) ** 0.5
    gains = amplification / size, caller_gain
    return Iterate(x, low, unshifted, rss, slack, floor, stride, stalled, size, *gains)


def _ordinary(root: Root, seed: Seed, now: Iterate) -> Iterate:
    slope, rss = residuals.gradient(root.design, seed.targets, seed.forcing, now.x)
    return _advance(root, seed, slope, rss, now.x, None, now.stride)


def _precise(root: Root, seed: Seed, now: Iterate) -> Iterate:
    design, first = root.design, now.low is None
    x = now.x, design.backend.xp.zeros_like(now.x) if first else now.low
    slope, rss = residuals.precise_gradient(design, root.lengths, seed.targets, seed.forcing, x)
    return _advance(root, seed, slope, rss, *x, None if first else now.stride)


def _needs(now: Iterate, goals: _Goals) -> tuple[Array, Array]:
    """Which targets need another step in the present precision, and which need more digits."""
    scaled, caller, slack, floor = now.scaled_gain, now.caller_gain, now.slack, now.floor
    coarse = (floor * scaled > goals.floor) | (floor * caller > goals.caller_floor)
    if now.low is not None:
        wanted = (slack * scaled > goals.precise) | (slack * caller > goals.precise)
        worthwhile = slack > floor
    else:
        wanted = (slack * scaled > goals.slack) | (slack * caller > goals.caller_slack)
        # A step that is followed by an extra-precise one is worth taking only if it gains much.
        worthwhile = (slack > floor * 1e3) | (~coarse & (slack > floor / 16))
    return wanted & worthwhile & ~now.stalled, coarse


def _only_where(
    mask: Array,
    work: Callable[[Root, Seed, Iterate], Iterate],
    root: Root,
    seed: Seed,
    now: Iterate,
) -> Iterate:
    """Spend `work` on the members that need it."""
    backend = root.design.backend
    if root.design.count == 1:
        return work(root, seed, now)
    chosen, others = partition(backend, mask, root.design.count)
    if others.shape[0] == 0:
        return work(root, seed, now)
    done = work(
        subset(backend, root, chosen), subset(backend, seed, chosen), subset(backend, now, chosen)
    )
    rest = subset(backend, now, others)
    if done.low is not None and rest.low is None:
        rest.low = backend.xp.zeros_like(rest.x)
    return merge(backend, (chosen, others), (done, rest))


def _in_doubt(root: Root, seed: Seed, now: Iterate) -> Array:
    backend, xp = root.design.backend, root.design.backend.xp
    finite = backend.figure(seed.squares) < math.inf
    if seed.forcing is not None:
        finite = finite & xp.all(xp.isfinite(seed.forcing), axis=1, keepdims=True)
    return finite & ~(now.error <= 1e-2) & (now.stride + now.size != 0)


def settle(root: Root, seed: Seed, request: Request) -> tuple[Iterate, bool, bool]:
    """Refine in working precision. Also: whether more digits are wanted, and whether in doubt."""
    design = root.design
    backend, goals = design.backend, _goals(design, request)
    if seed.guess is None:
        slope = seed.moments if seed.forcing is None else seed.moments + seed.forcing
        now = _advance(root, seed, slope, seed.squares, None, None, None)
    else:
        slope, rss = residuals.gradient(design, seed.targets, seed.forcing, seed.guess)
        now = _advance(root, seed, slope, rss, seed.guess, None, None)
    if backend.accelerated and seed.forcing is not None:  # cheaper than the sync that asks
        now = _ordinary(root, seed, now)

    for steps in range(_MOST_STEPS):
        slack, coarse = _needs(now, goals)
        if steps == 0 and seed.guess is None and seed.forcing is None:
            # A sum of squares taken from the Gram matrix cancels when the fit is close.
            noise = 2 * design.eps if root.gram_noise is None else root.gram_noise
            terms = now.size * now.size + backend.figure(seed.squares)
            slack = slack | (now.rss * goals.rss < noise * terms / 4)
        again, more_digits, doubtful = backend.flags(slack, coarse, _in_doubt(root, seed, now))
        if not again:
            break
        if backend.accelerated:  # choosing members would cost a sync, and a spare step is harmless
            now = _ordinary(root, seed, now)
        else:
            now = _only_where(slack, _ordinary, root, seed, now)
    return now, more_digits, doubtful


def sharpen(root: Root, seed: Seed, request: Request, now: Iterate) -> Iterate:
    """Go on in extra precision, for the members whose digits are still at risk."""
    backend, goals = root.design.backend, _goals(root.design, request)

    def in_extra_precision(root: Root, seed: Seed, now: Iterate) -> Iterate:
        for _ in range(_MOST_STEPS):
            now = _precise(root, seed, now)
            if not backend.flags(_needs(now, goals)[0])[0]:
                break
        return now

    coarse = _needs(now, goals)[1]
    return (
        _only_where(coarse, in_extra_precision, root, seed, now)
        if backend.flags(coarse)[0]
        else now
    )


def refine(root: Root, seed: Seed, request: Request) -> tuple[Iterate, bool]:
    """The solution in working coordinates, and whether any target is left in doubt."""
    now, more_digits, doubtful = settle(root, seed, request)
    if not more_digits:
        return now, doubtful
    now = sharpen(root, seed, request, now)
    return now, root.design.backend.flags(_in_doubt(root, seed, now))[0]
