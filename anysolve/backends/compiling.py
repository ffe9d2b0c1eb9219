"""Decorators that tell `torch.compile` what to do with a public function. They import no torch."""

import sys
from collections.abc import Callable
from functools import wraps

from .tracing import FUNCTIONS


def eager[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Keep `torch.compile` out of a function that branches on values and relies on rounding."""
    disabled: list[Callable[Arguments, Result]] = []  # made on first use: torch may load later

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return run


def traceable[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Let a call join a compiled graph whole, or else be `eager`.

    The function may look at values only inside an `Operation`. Its arguments and its result must be
    made of tensors, plain values and `records.record`s.
    """
    name, outside = function.__qualname__, eager(function)
    FUNCTIONS[name] = function

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if sys.modules["torch"].compiler.is_dynamo_compiling():
            from .torch_dynamo import call_in_graph

            joined, result = call_in_graph(name, args, kwargs)
            if joined:
                return result
        return outside(*args, **kwargs)

    return run
