"""The unit that autograd differentiates, and that a tracer records as one node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

type Array = Any


class Form(NamedTuple):
    """An array without its values. Under a tracer the sizes may be symbols."""

    shape: tuple[int, ...]
    dtype: Any


class UntraceableError(NotImplementedError):
    """Work that looks at values was asked for where there are none."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "This call looks at the values of its arrays, which a tracer or a meta tensor does "
            "not have. Only lstsq, pinv, the building blocks, and the coefficients and predictions "
            "of fit with classical errors can be traced. Make the call outside the traced function."
        )


class Operation:
    """A function of stacks of matrices, with its derivatives.

    Arguments and results have two trailing matrix axes and broadcast over the rest; None stands
    for an absent one. Only the first `differentiable` results carry gradients.
    """

    differentiable = 0

    def evaluate(self, backend: Any, *inputs: Array) -> Sequence[Array]:
        raise NotImplementedError

    def pull_back(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        cotangents: Sequence[Array],
        wanted: Sequence[bool],
    ) -> Sequence[Array]:
        return ()

    def push_forward(
        self, inputs: Sequence[Array], outputs: Sequence[Array], tangents: Sequence[Array]
    ) -> Sequence[Array]:
        return ()

    # For tracers, which need the operation to be a `records.record`. Each run of a graph rebuilds
    # it from its fields, so the methods below may change it.

    def forms(self, backend: Any, *inputs: Array) -> Sequence[Form | None]:
        """The results' shapes and dtypes, from those of the inputs alone."""
        raise UntraceableError

    @property
    def waits(self) -> bool:
        """Whether `evaluate` may make the host wait for the device."""
        return True

    def replay(self, backend: Any, *inputs: Array) -> Sequence[Array]:
        """`evaluate`, with a result for each of `forms`."""
        return self.evaluate(backend, *inputs)

    def prepare(self, backend: Any, *inputs: Array) -> Sequence[Array]:
        """Repeat what the derivative rules need of `evaluate`, and give their `outputs`."""
        return self.evaluate(backend, *inputs)

    def never_wait(self) -> bool:
        """From now on do fixed work. False if the operation has no such route."""
        return not self.waits

    def vouched(self, backend: Any) -> Array:
        """After fixed work: whether its results are as good as waiting would have made them."""
        return True

    def never_raise(self) -> None:
        """From now on give NaN for a bad value."""
