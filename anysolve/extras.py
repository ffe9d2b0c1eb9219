"""Import an optional package, or say how to get it."""

import importlib
from typing import Any


def require(module: str, purpose: str, package: str | None = None) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as cause:
        package = package or module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs {package}. Install it: pip install {package}"
        ) from cause
