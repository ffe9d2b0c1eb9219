"""The thresholds of the ladder and of refinement. `docs/theory.md` derives the error model.

u = eps/2 is the unit roundoff. σ₁ and σₙ are the extreme singular values of the columns scaled
to unit length. The *contraction* is the share of an error that a refinement step leaves.
"""

import math

from ..backends import SINGLE, is_double

#: A factor that contracts by this much is a preconditioner: each step gains more than a digit.
PRECONDITIONS = 0.05
#: A float32 Gram matrix saves half a pass, so it pays only if two or three steps will do.
SINGLE_CONTRACTION = 0.02
#: Up to this 1/σₙ, float32's rounding of AR⁻¹ leaves standard errors within 1e-4, and a float64
#: Gram matrix alone gives all the digits of a float32 result.
SINGLE_REACH = 2000.0
#: The unit roundoff of TF32.
TF32 = 2.0**-11
#: Past κ·eps = 1/4, a step through the factor adds more error than it removes.
REACH = 0.25
#: Condition estimates can be low by a factor of 2 at each end, so the rank is beyond doubt only
#: if σₙ seems to be 4 times the cut-off.
RANK_MARGIN = 0.25
#: CholeskyQR2 has worked if the preconditioned Gram matrix has no larger condition number.
NEARLY_ORTHONORMAL = 16.0
#: A relative error over this leaves fewer than two digits, and draws the warning.
DOUBTFUL = 1e-2
#: At `PRECONDITIONS` a step, 24 steps gain the 31 digits of extended precision.
MOST_STEPS = 24
#: The backward error of a running sum, in eps of its products.
SUM_ULPS = 8
#: On repeated rows the roundings of Qᴴr lean one way: up to 160 u·‖r‖ was measured. But such rows
#: also leave x larger, so its relative error stays under that of a run of 4,096 terms, run·u/4.
MOMENT_ULPS, MOST_MOMENT_ULPS = 256, 1024.0
#: A triangle from float64 products has a smaller backward error than this.
DOUBLE_BACKWARD_ERROR = 2.0**-36


def gram_contraction(eps: float) -> float:
    """Up to this a Gram factor is accepted: three steps cost less than a second Gram pass."""
    return float(eps**0.4)


def gram_rounding(eps: float, run: int) -> float:
    """The error of a scaled Gram matrix over σ₁, where sums run over `run` rows.

    Independent roundings grow as the root of their number. The divisor is measured.
    """
    return eps * math.sqrt(run) / 11


def gram_bias(eps: float, run: int) -> float:
    """The same where every rounding leans one way, as when the terms are equal: run·u/4."""
    return eps * run / 8


def tensor_core_bias(terms: int) -> float:
    """Tensor cores may round a float32 sum towards zero, by u for every 8 terms. That shrinks Ax,
    and refinement then inflates x by as much."""
    return SINGLE / 2 * terms / 8


def householder_rounding(eps: float, rows: int) -> float:
    """How far Householder QR can lift a null singular value, over σ₁. 5,000 eps was measured on
    a million rows, and this leaves a margin of ten."""
    return 64 * math.sqrt(rows) * eps


def covariance_error(rounding: float) -> float:
    """The relative error allowed in (AᴴA)⁻¹, for input of this eps: standard errors keep 11 digits
    in double precision and 5 in single."""
    return 4e-12 if is_double(rounding) else 2e-5


#: The same for a float32 factor, against its worst case: standard errors within 1e-4.
SINGLE_COVARIANCE_ERROR = 2e-4


def constant_spread(eps: float) -> float:
    """A sum of squares about the mean that is under this share of the sum about a nearby shift is
    the rounding of their difference: the values are constant."""
    return 1024 * eps
