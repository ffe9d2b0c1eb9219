"""Noise that grows with income: the ordinary fit, its diagnostics, robust errors, the weighted fit.

Writes diagnostics.png to the current folder.
"""

import numpy as np
import pandas as pd

import anysolve

rng = np.random.default_rng(0)
income = rng.lognormal(3, 0.6, 400)
frame = pd.DataFrame({"income": income, "food": 4 + 0.3 * income + rng.normal(0, 0.08 * income)})
X, y = frame[["income"]], frame["food"]

print("1. The ordinary fit. Its standard errors assume that the noise is constant.\n")
ordinary = anysolve.fit(X, y)
print(ordinary.summary())

rows = ordinary.diagnose(X, y)
rows.plot().savefig("diagnostics.png", dpi=90)
print(f"\n2. It is not: Breusch-Pagan p = {rows.breusch_pagan.pvalue:.1e}. See diagnostics.png.")

print("\n3. Robust errors keep the estimates, and are honest about them.\n")
print(anysolve.fit(X, y, cov_type="HC3").summary())

print("\n4. Weights of 1/variance give better estimates. Unknown weights: see fit_fgls.\n")
weighted = anysolve.fit(X, y, weights=income**-2)
print(weighted.summary())
test = weighted.diagnose(X, y, weights=income**-2).breusch_pagan
print(f"\nBreusch-Pagan on the weighted residuals: p = {test.pvalue:.2f}")
