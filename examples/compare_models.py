"""Five models on one data set, with growing noise and a few outliers. Writes models.png."""

import matplotlib.pyplot as plt
import numpy as np

import anysolve

rng = np.random.default_rng(3)
x = np.sort(rng.uniform(0, 10, 200))
y = 2 + x + 1.2 * np.sin(x) + rng.normal(0, 0.3 + 0.25 * x)
y[-40::4] -= 18

curves = {
    "fit": anysolve.fit(x, y).predict(x),
    "fit_fgls": anysolve.fit_fgls(x, y).predict(x),
    "fit_robust, bisquare": anysolve.fit_robust(x, y, loss="bisquare").predict(x),
    "fit_expectile, share 0.95": anysolve.fit_expectile(x, y, share=0.95).predict(x),
    "fit_local, span 0.25": anysolve.fit_local(x, y, span=0.25),
}
figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
axes.scatter(x, y, s=10, color="0.65")
for (label, fitted), style in zip(curves.items(), ["-", "--", "-", "-.", "-"], strict=True):
    axes.plot(x, fitted, style, label=label)
axes.set(xlabel="x", ylabel="y")
axes.legend()
figure.savefig("models.png", dpi=90)
