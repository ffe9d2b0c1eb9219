"""The exceptions and warnings that anysolve raises, the same on every back end."""

import sys
import warnings

import numpy as np


class NotPositiveDefiniteError(np.linalg.LinAlgError):
    """A matrix that must be Hermitian positive definite is not."""


class SingularMatrixError(np.linalg.LinAlgError):
    """The matrix is singular, or too ill-conditioned for the method that was named."""


class ConvergenceError(RuntimeError):
    """An iterative fit did not settle."""


class InferenceError(ValueError):
    """A statistic was asked of a model for which it has no meaning."""


class AccuracyWarning(RuntimeWarning):
    """Fewer than two digits of an answer can be trusted."""


class CollinearityWarning(RuntimeWarning):
    """Some columns of a design are combinations of others."""


class LeverageWarning(RuntimeWarning):
    """A row has leverage 1, so its residual says nothing about its variance."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into anysolve, however deep the cause lies."""
    frame, level, outermost = sys._getframe(), 1, 1
    while frame.f_back is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] == "anysolve":
            outermost = level
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=outermost + 1)
