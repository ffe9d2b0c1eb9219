"""Find out why a sum of squares is not an ordinary number, and mend what can be mended.

The Gram diagonal shows NaN, infinity, overflow and underflow for free. Only then is the data read
again, to tell bad values from extreme ones.
"""

from dataclasses import replace

from ..backends import Array
from .design import Block, Columns, Design, Sums
from .small import power_of_two, tiniest


class BadValuesError(Exception):
    """The data cannot be solved. The caller, who knows the arguments' names, says why."""


def suspicious(design: Design, squares: Array) -> Array:
    """Where a sum of squares is NaN or zero, or so extreme that its powers would not survive."""
    least: float = tiniest(design.backend, design.dtype) ** (1 / 3)
    return ~((squares > least) & (squares < 1 / least))


def _extreme(design: Design, size: Array) -> Array:
    least: float = tiniest(design.backend, design.dtype) ** (1 / 8)
    return (size > 0) & ((size < least) | (size > 1 / least)) & design.backend.xp.isfinite(size)


def largest(design: Design, columns: Columns) -> Array:
    """The largest weighted magnitude in each column, or NaN if it holds one."""
    backend, xp = design.backend, design.backend.xp

    def step(block: Block) -> Sums:
        return (xp.max(block.weighted(xp.abs(block.unshifted(columns))), axis=1, keepdims=True),)

    def larger(left: Sums, right: Sums) -> Sums:
        return (xp.maximum(left[0], right[0]),)

    if columns.width == 0:
        return backend.zeros((1, 1, 0), design.real_dtype)
    count = design.differing(columns)
    return design.sweep(step, combine=larger, scratch=2 * columns.width, count=count)[0]


def screen(design: Design, *, propagate: bool) -> tuple[Design, Array, bool]:
    """A design whose finite members are in range, the other members, and whether it changed."""
    backend, xp = design.backend, design.backend.xp
    shift = None if design.constant is None else design.matrix.shift
    design = replace(design, matrix=replace(design.matrix, scale=None, shift=shift), screened=True)
    void = backend.zeros((design.count, 1, 1), xp.bool)
    invalid, changed = void, False

    if design.weights is not None:
        weights = design.whole().weights
        heaviest = xp.max(weights, axis=1, keepdims=True)
        void = void | ~xp.isfinite(heaviest)
        invalid = (heaviest == 0) | xp.any(weights < 0, axis=1, keepdims=True)
        absent, rescale = backend.flags(weights == 0, _extreme(design, heaviest))
        changed = rescale or (absent and not design.masked)
        design = replace(design, masked=absent)
        if rescale:
            scale = 1 / power_of_two(backend, heaviest)
            penalty = None if design.penalty is None else design.penalty * scale
            design = replace(design, weights=Columns(weights, scale=scale), penalty=penalty)

    size = largest(design, design.matrix)
    if design.penalty is not None:
        invalid = invalid | xp.any(design.penalty < 0, axis=1, keepdims=True)
        size = xp.maximum(size, xp.sqrt(design.penalty[:, int(design.intercept) :, :]).mT)
    void = void | ~xp.all(xp.isfinite(size), axis=2, keepdims=True)
    refused, spoilt, rescale = backend.flags(invalid, void, _extreme(design, size))
    if refused or (spoilt and not propagate):
        raise BadValuesError
    if rescale:
        design.matrix.scale = 1 / power_of_two(backend, size)
        design.matrix.shift = None if shift is None else shift * design.matrix.scale
        if design.penalty is not None:
            design.penalty = design.penalty * design.units * design.units
    return design, void, changed or rescale or spoilt


def screen_targets(design: Design, targets: Columns, *, propagate: bool) -> Columns | None:
    """Targets brought into range, or None if they were. A NaN stays within its own target."""
    backend = design.backend
    size = largest(design, targets)
    spoilt, rescale = backend.flags(~backend.xp.isfinite(size), _extreme(design, size))
    if spoilt and not propagate:
        raise BadValuesError
    if not rescale:
        return None
    return Columns(targets.data, targets.members, 1 / power_of_two(backend, size))
