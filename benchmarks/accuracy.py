"""Correct digits beside the peers: NIST's table, and a plot against the condition number."""

import argparse
from pathlib import Path

import numpy as np

import anysolve

from . import truth
from .harness import optional, torch
from .pages import replace_section, table

CONDS = 10.0 ** np.arange(13)
RESIDUALS = (0, 1e-6, 1)
SHAPES = ((20, 4), (100, 10), (1000, 6))


def nist_solvers():
    solvers = {
        "`lstsq`": lambda data: anysolve.lstsq(data.A, data.y).x,
        "`fit`": lambda data: anysolve.fit(data.X, data.y, intercept=data.intercept).params,
        "`precise=True`": lambda data: anysolve.lstsq(data.A, data.y, precise=True).x,
        "NumPy": lambda data: np.linalg.lstsq(data.A, data.y)[0],
    }
    if torch:
        solvers["torch"] = lambda data: (
            torch.linalg.lstsq(torch.tensor(data.A), torch.tensor(data.y)).solution
        )
    if linear_model := optional("sklearn.linear_model"):

        def scikit_learn(data):
            found = linear_model.LinearRegression(fit_intercept=data.intercept).fit(data.X, data.y)
            return np.r_[found.intercept_, found.coef_][1 - data.intercept :]

        solvers["scikit-learn"] = scikit_learn
    if sm := optional("statsmodels.api"):
        solvers["statsmodels"] = lambda data: sm.OLS(data.y, data.A).fit().params
    return solvers


def nist_table(folder):
    rows = []
    for name in truth.NIST_DEGREES:
        data = truth.nist(folder, name)
        answers = {"limit": truth.exact_solution(data.A, data.y)}
        answers |= {label: solve(data) for label, solve in nist_solvers().items()}
        row = {label: f"{abs(truth.digits(x, data.params)):.1f}" for label, x in answers.items()}
        found = anysolve.fit(data.X, data.y, intercept=data.intercept)
        pairs = [(getattr(found, each), getattr(data, each)) for each in ("stderr", "sigma", "r2")]
        worst = min(truth.digits(ours, certified) for ours, certified in pairs if np.all(certified))
        rows.append({"set": name} | row | {"`fit`'s statistics": f"{worst:.1f}"})
    return table(rows)


def grid():
    """Errors of ours, gels, gelsd and the normal equations, then our estimate.

    The axes are shape, residual, condition number, draw and solver.
    """
    rng, errors = (
        np.random.default_rng(1),
        np.empty((len(SHAPES), len(RESIDUALS), len(CONDS), 5, 5)),
    )
    for i, j, k, draw in np.ndindex(errors.shape[:4]):
        A, b = truth.conditioned(rng, *SHAPES[i], CONDS[k], RESIDUALS[j])
        exact, found = truth.exact_solution(A, b), anysolve.lstsq(A, b)
        normal = np.linalg.lstsq(A.T @ A, A.T @ b, rcond=1e-30)[0]
        answers = found.x, *truth.lapack_solutions(A, b), normal
        errors[i, j, k, draw] = *(truth.relative_error(x, exact) for x in answers), found.error
    return np.maximum(errors, 2.0**-54)


def verdicts(errors):
    cells = np.median(errors, axis=3)
    ours, lapack = cells[..., 0], cells[..., 1:3].min(axis=-1)
    gains, ratios = np.log10(lapack / ours)[lapack > 1e-9], errors[..., 4] / errors[..., 0]
    behind = int(np.sum(ours > np.maximum(3 * lapack, 1e-14)))
    return table(
        [
            {
                "measure": "cells over 1e-14 and over 3 times the better LAPACK driver",
                "result": f"{behind} of {ours.size}",
            },
            {
                "measure": "digits gained where LAPACK has under 9: least, median",
                "result": f"{gains.min():.1f}, {np.median(gains):.1f}",
            },
            {
                "measure": "`error` over the true error: least, median",
                "result": f"{ratios.min():.2f}, {np.median(ratios):.1f}",
            },
        ]
    )


def plot(errors, path):
    pyplot = optional("matplotlib.pyplot")
    figure, panels = pyplot.subplots(1, 3, figsize=(10, 3.4), sharey=True, layout="constrained")
    digits = -np.log10(np.median(errors, axis=(0, 3))).clip(max=0)
    styles = {
        "anysolve": "o-",
        "LAPACK gels": "s--",
        "LAPACK gelsd": "^--",
        "normal equations": "x:",
    }
    for axes, residual, found in zip(panels, RESIDUALS, digits, strict=True):
        for (label, style), values in zip(styles.items(), found.T, strict=False):
            axes.semilogx(CONDS, values, style, label=label, markersize=4)
        axes.set(title=f"‖r‖ / ‖Ax‖ = {residual:g}", xlabel="Condition number")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Correct digits")
    panels[0].legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--nist", type=Path, help="the folder of NIST's .dat files")
    parser.add_argument("--docs", action="store_true", help="rewrite docs/accuracy.md's figures")
    arguments = parser.parse_args()
    errors = grid()
    sections = {"grid": verdicts(errors)} | (
        {"nist": nist_table(arguments.nist)} if arguments.nist else {}
    )
    print(*sections.values(), sep="\n\n")
    if arguments.docs:
        plot(errors, Path(__file__).parents[1] / "docs" / "digits.png")
        for name, text in sections.items():
            replace_section("accuracy.md", name, text)


if __name__ == "__main__":
    main()
