"""The results of tests."""

from dataclasses import dataclass

from ..backends import Array


@dataclass(frozen=True, eq=False)
class Test:
    """A test's statistic and p-value, for each batch member and target."""

    statistic: Array
    pvalue: Array

    __test__ = False  # not for pytest to collect


@dataclass(frozen=True, eq=False)
class Contrast:
    """A linear combination of the parameters, with its t test against zero."""

    estimate: Array
    stderr: Array
    statistic: Array
    pvalue: Array
