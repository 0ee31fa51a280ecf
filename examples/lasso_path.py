"""Find 5 true coefficients among 1,000 columns from 150 rows, along the lasso path.

Column 0 is a control, so it is unpenalised. Cross-validation chooses l1.
"""

import numpy as np
from _figures import create_axes, save_figure

import fastsgd as fs

TRUE_COEFFICIENTS = {0: 1.0, 10: 3.0, 200: -2.0, 450: 1.5, 800: -1.0}

rng = np.random.default_rng(0)
X = rng.normal(size=(150, 1000))
y = X[:, list(TRUE_COEFFICIENTS)] @ list(TRUE_COEFFICIENTS.values())
y += rng.normal(size=len(X))
penalty_weight = np.append(0, np.ones(X.shape[1] - 1))

risk = fs.EmpiricalRisk(X, y, penalty_weight=penalty_weight)
l1_grid = fs.make_l1_grid(risk, count=30)
results = fs.path(risk, l1=l1_grid)

model = fs.SGDRegressorCV(penalty="l1", alphas=l1_grid, penalty_weight=penalty_weight)
model.fit(X, y)
largest_columns = np.argsort(-np.abs(model.coef_))[: len(TRUE_COEFFICIENTS)]
print(f"The largest gap on the path is {max(fit.gap for fit in results):.1e}.")
print(f"l1 = {model.alpha_:.3f} keeps {np.count_nonzero(model.coef_)} columns.")
print("The largest coefficients are in columns", *sorted(largest_columns))

ax = fs.plot_path(results, l1_grid, ax=create_axes())
ax.axvline(model.alpha_, color="black", linestyle=":")
save_figure(ax, "lasso_path")
