"""Least squares for a batch of matrices, written once against the array API standard.

Read in this order:

1. `problem.py` says what is solved, and `factor.py` what a factorisation leaves behind.
2. `cholesky.py`, `qr.py`, `pinv.py`, `svd.py` and `lu.py` are the methods, one function each.
3. `rungs.py` lists the methods to try and the tests that each must pass, and `ladder.py` is the
   loop over that list. `attempt.py` is what they hand on.
4. `refine.py` improves a first solution and estimates its error; `tall.py` returns it.

A call enters at `chunks.solve`, which bounds the number of targets, and `triage.py` sets members
with bad values aside. Then comes the ladder, or `fixed_work.py` where the host may not be asked.

The rest serves those. `passes.py` and `sums.py` read the rows, `coordinates.py` shifts and scales
them, `precision.py` and `tolerances.py` hold the policy, and `host.py` and `batching.py` choose
members. `single.py` has the float32 rungs, and `cholesky_qr.py` writes out a Q. `wide.py` turns a
wide problem into a tall one, which `transposing.py` and `centred_view.py` build. `rank/` handles
dependent columns, and `extended.py` doubles the digits of a residual. `path.py` and `pencil.py` let
many ridges share one decomposition. `whitened.py` has the float32 products of the models that read
the rows again. `screening.py` mends extreme values, and `blanks.py` tells zeros from underflow.

`reduced.py` replaces rows by a triangle that stands for them. `reduction.py` does so for rows that
come in chunks, on a GPU through `running.py`, which `routes.py`, `renewal.py`, `weak.py` and
`multipliers.py` serve. `moments.py`, `windows.py` and `ranges.py` are for many short runs of one
table's rows: groups and rolling windows.

`constrained/` adds bounds and equalities, by active sets on the reduced rows.

Other packages use only the names below.
"""

from .answer import Answer, Geometry, Solver
from .batching import is_array, rebuild, spread, stack, take_rows
from .cholesky_qr import cholesky_qr_of
from .chunks import solve, solve_again
from .constrained.feasible import Conflict, feasible
from .constrained.geometry import geometry_width
from .constrained.program import Constraints
from .constrained.rows import solve_constrained, solve_on_face
from .coordinates import about_mean, centre, centred
from .factor import Factor
from .groups import METHODS_BY_COST
from .host import failures, inspect
from .ladder import Solved
from .moments import Moments, group_moments, solve_moments
from .norms import lengths, or_one, power_of_two, probe, two_norm
from .passes import Block, Sums, per_row, sweep
from .pencil import Pencil
from .precision import FEW_VECTORS, Policy
from .problem import Columns, Problem
from .qr import merge_rows, reduce_rows
from .ranges import BATCH_ELEMENTS, range_sums, range_triangles, similar_sizes
from .rank_rule import HALF_ULPS, INPUT_ULPS, WORKING_ULPS, with_exact_columns
from .reduced import Reduced, reduce
from .reduction import Reduction
from .screening import ordinary_in_single
from .tall import Tall
from .tolerances import DOUBTFUL, SINGLE_COVARIANCE_ERROR, constant_spread
from .triage import no_answer
from .whitened import (
    SUM_ROUNDING,
    SingleProducts,
    basis_rounding,
    gram_error,
    rough_solution,
    row_error,
    single_rows,
    whitens_in_single,
)
from .windows import window_moments

__all__ = [
    "BATCH_ELEMENTS",
    "DOUBTFUL",
    "FEW_VECTORS",
    "HALF_ULPS",
    "INPUT_ULPS",
    "METHODS_BY_COST",
    "SINGLE_COVARIANCE_ERROR",
    "SUM_ROUNDING",
    "WORKING_ULPS",
    "Answer",
    "Block",
    "Columns",
    "Conflict",
    "Constraints",
    "Factor",
    "Geometry",
    "Moments",
    "Pencil",
    "Policy",
    "Problem",
    "Reduced",
    "Reduction",
    "SingleProducts",
    "Solved",
    "Solver",
    "Sums",
    "Tall",
    "about_mean",
    "basis_rounding",
    "centre",
    "centred",
    "cholesky_qr_of",
    "constant_spread",
    "failures",
    "feasible",
    "geometry_width",
    "gram_error",
    "group_moments",
    "inspect",
    "is_array",
    "lengths",
    "merge_rows",
    "no_answer",
    "or_one",
    "ordinary_in_single",
    "per_row",
    "power_of_two",
    "probe",
    "range_sums",
    "range_triangles",
    "rebuild",
    "reduce",
    "reduce_rows",
    "rough_solution",
    "row_error",
    "similar_sizes",
    "single_rows",
    "solve",
    "solve_again",
    "solve_constrained",
    "solve_moments",
    "solve_on_face",
    "spread",
    "stack",
    "sweep",
    "take_rows",
    "two_norm",
    "whitens_in_single",
    "window_moments",
    "with_exact_columns",
]  # fmt: skip
