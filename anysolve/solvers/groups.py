"""Let the members of a batch take different rungs of the ladder."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..backends import Array, Backend
from .design import Design
from .members import merge, partition, subset
from .protocol import RUNGS, Factor, Geometry, Request, Solved
from .screening import BadValuesError


def split(
    mask: Array, chosen: Callable[..., Factor], others: Callable[..., Factor], *arguments: Any
) -> Factor:
    """Factor the members where `mask` holds one way, and the rest another.

    The first argument is their design. Each function receives its own members of every argument.
    """
    design: Design = arguments[0]
    backend = design.backend
    indices = partition(backend, mask, design.count)
    if indices[1].shape[0] == 0:
        return chosen(*arguments)
    if indices[0].shape[0] == 0:
        return others(*arguments)
    factors = [
        build(*(subset(backend, each, index) for each in arguments))
        for build, index in zip((chosen, others), indices, strict=True)
    ]
    return Groups(backend, indices, factors)


@dataclass
class Groups:
    backend: Backend
    indices: tuple[Array, Array]
    factors: list[Factor]

    def _merged(self, ask: Callable[[Factor], Any]) -> Any:
        return merge(self.backend, self.indices, [ask(factor) for factor in self.factors])

    @property
    def rank(self) -> Array:
        return self._merged(lambda factor: factor.rank)

    @property
    def cond(self) -> Array:
        return self._merged(lambda factor: factor.cond)

    @property
    def method(self) -> str:
        return max((factor.method for factor in self.factors), key=RUNGS.index)

    @property
    def deficient(self) -> bool:
        return any(factor.deficient for factor in self.factors)

    def solve(self, request: Request) -> Solved:
        pairs = zip(self.factors, self.indices, strict=True)
        parts = [factor.solve(subset(self.backend, request, index)) for factor, index in pairs]
        return merge(self.backend, self.indices, parts)

    def geometry(self) -> Geometry:
        parts = [factor.geometry() for factor in self.factors]
        if any(part.aliases is not None for part in parts):
            parts = [with_aliases(self.backend, part) for part in parts]
        return merge(self.backend, self.indices, parts)

    def pseudo_inverse(self) -> Array:
        return self._merged(lambda factor: factor.pseudo_inverse())


def with_aliases(backend: Backend, geometry: Geometry) -> Geometry:
    """Spell out that each column stands for itself."""
    if geometry.aliases is not None:
        return geometry
    _, n, p = geometry.root.shape
    identity = backend.eye(p, geometry.root.dtype, n)[None, ...]
    return replace(geometry, aliases=identity, pivots=backend.arange(p)[None, :])


def blank_geometry(design: Design, value: float) -> Geometry:
    backend, n = design.backend, design.columns
    root = backend.full((1, n, min(design.rows, n)), value, design.dtype)
    return Geometry(root, backend.zeros((1, 1, n), design.dtype))


def counts(design: Design, value: Any) -> Array:
    """Ranks, in the device's index type."""
    backend = design.backend
    if isinstance(value, int):
        return backend.full((1, 1, 1), value, backend.index_dtype)
    return backend.cast(value, backend.index_dtype)


@dataclass
class Blank:
    """Stands in where there is nothing to factor: NaN for spoilt members, or no columns at all."""

    design: Design
    value: float
    method: str = RUNGS[0]
    deficient: bool = False

    def _filled(self, rows: int, columns: int, *, real: bool = False) -> Array:
        dtype = self.design.real_dtype if real else self.design.dtype
        return self.design.backend.full((1, rows, columns), self.value, dtype)

    @property
    def rank(self) -> Array:
        return counts(self.design, 0)

    @property
    def cond(self) -> Array:
        return self._filled(1, 1, real=True) + 1

    def solve(self, request: Request) -> Solved:
        design, k = self.design, request.width
        backend = design.backend
        total = figure = self._filled(1, k, real=True)
        residual = self._filled(design.rows, k) if request.residual else None
        if design.columns == 0 and design.count and request.targets is not None:
            block = replace(design, masked=design.weights is not None).whole()
            total = backend.squares(block.weighted(block.read(request.targets)))
            if not request.propagate and backend.flags(~backend.xp.isfinite(total))[0]:
                raise BadValuesError
        x, level = self._filled(design.columns, k), self._filled(1, k)
        return Solved(x, figure, total, total, level, residual, False)

    def geometry(self) -> Geometry:
        return blank_geometry(self.design, self.value)

    def pseudo_inverse(self) -> Array:
        return self._filled(self.design.columns, self.design.rows)
