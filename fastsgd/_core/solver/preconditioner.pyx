"""An approximate inverse of the Hessian of a smooth loss plus l2.

Each class has one block. Centring the columns with that class's Hessian weights
eliminates its intercept, and leaves about D^(1/2)·C·D^(1/2), for the class's variances
D and a correlation matrix C that all classes share. C is the identity until `use_gram`.
"""

cimport cython
from libc.math cimport sqrt

from fastsgd._core.arrays cimport add_multiple, clear_array
from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.operations cimport SCALAR_COUNT, Smoothing
from fastsgd._core.solver.hessian cimport GramSums, HessianOperator
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.vector cimport pad_size

# Added to C's diagonal, it exceeds the rounding errors of centring and factorising.
cdef double CORRELATION_RIDGE = 1e-10
# Centring may cancel a mean square down to its rounding error, about this fraction.
cdef double MIN_RELATIVE_VARIANCE = 1e-12
# Added to a class's weight, as a fraction of the total, since a class may have no rows.
cdef double MIN_CLASS_WEIGHT = 1e-8


cdef inline double compute_variance(double square, double centered) noexcept:
    return max(square - centered, MIN_RELATIVE_VARIANCE * square)


@cython.final
cdef class Preconditioner:
    """Its updates overwrite the per-row array `spare_rows`."""

    def __init__(self, Problem problem, Buffer spare_rows):
        self.problem, self.moments = problem, HessianOperator(problem, spare_rows)
        self.means = Buffer(problem.coefficient_count)
        self.inverse_roots = Buffer(problem.coefficient_count)
        self.class_weights = Buffer(problem.n_scores)
        self.work = Buffer(pad_size(problem.layout.dim))

    cdef set_spare_rows(self, Buffer spare_rows):
        self.moments.weights = spare_rows
        if self.gram is not None:
            self.gram.weights = spare_rows

    cdef use_gram(self, double sample_size, double sequence_start):
        """Have `update_gram` estimate C from about `sample_size` rows."""
        cdef Py_ssize_t pitch = pad_size(self.problem.layout.dim)
        self.gram = GramSums(
            self.problem, 0.0, sample_size, sequence_start, self.moments.weights
        )
        self.factor, self.inverse_pivots = Buffer(pitch * pitch), Buffer(pitch)

    cdef set_null_moments(self):
        """Use the dense columns' own moments, as the null model has equal weights."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t k = problem.n_scores, size = problem.coefficient_count
        squares, means, _ = problem.get_column_moments()
        sums = self.moments.sums.array()[SCALAR_COUNT:]
        weights = sums[2 * size:2 * size + k]
        weights[:] = problem.get_typical_hessian_weight() / k
        if k > 1 and problem.fit_intercept:
            frequencies = problem.class_frequencies.array()
            weights[:] = frequencies * (1.0 - frequencies)
        weights *= problem.n_rows
        problem.layout.view(sums)[...] = weights[:, None] * squares
        problem.layout.view(sums[size:])[...] = weights[:, None] * means

    cdef update_moments(self, const double* scores):
        self.moments.update(scores, Smoothing(NULL, 0.0))

    cdef update_gram(self, const double* scores):
        self.gram.update(scores, Smoothing(NULL, 0.0))

    cdef assemble(self):
        """Combine the last moments with the current penalty."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t c, first = SCALAR_COUNT + 2 * problem.coefficient_count
        cdef double total = 0.0
        self.l2, self.is_flat = problem.penalty.l2, self.gram is None
        for c in range(problem.n_scores):
            total += self.moments.sums.start[first + c]
        total *= MIN_CLASS_WEIGHT / problem.n_rows
        for c in range(problem.n_scores):
            self.assemble_class(c, total or problem.get_typical_hessian_weight())

    cdef void assemble_class(self, Py_ssize_t c, double min_weight) noexcept:
        cdef Problem problem = self.problem
        cdef Penalty penalty = problem.penalty
        cdef Layout layout = problem.layout
        cdef Py_ssize_t j, index, size = problem.coefficient_count
        cdef const double* squares = self.moments.sums.start + SCALAR_COUNT
        cdef const double* sums = squares + size
        cdef double* ratios = self.work.start  # of the variances to the penalty
        cdef double weight = sums[size + c] + min_weight * problem.n_rows
        cdef double mean, ratio_sum = 0.0, effective_dimension = 0.0
        self.class_weights.start[c] = weight / problem.n_rows
        for j in range(layout.dim):
            index = layout.get_index(c, j)
            mean = sums[index] / weight if problem.fit_intercept else 0.0
            self.means.start[index] = mean
            ratios[j] = compute_variance(squares[index], mean * sums[index])
            ratios[j] /= problem.n_rows * self.l2 * penalty.get_weight(index)
            ratio_sum += ratios[j]
            effective_dimension += ratios[j] / (1.0 + ratios[j])
        # Where the rows do not determine the coefficients, a D proportional to the
        # penalty keeps each step in the span of the rows, as the optimum is. Any other
        # adds a component on which only l2 has curvature, and which converges slowly.
        cdef bint is_flat = self.gram is None and effective_dimension > problem.n_rows
        self.is_flat &= is_flat
        for j in range(layout.dim):
            index = layout.get_index(c, j)
            self.inverse_roots.start[index] = 1.0 / sqrt(
                (1.0 + (ratio_sum / layout.dim if is_flat else ratios[j]))
                * (self.l2 * penalty.get_weight(index))
            )

    cdef factorize_correlations(self):
        """Combine the last Gram matrix with the current penalty."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t i, j, d = problem.layout.dim
        cdef Py_ssize_t pitch = pad_size(d), gram_pitch = pad_size(d + 1)
        cdef const double* gram = self.gram.sums.start + SCALAR_COUNT
        cdef double weight = gram[d * gram_pitch + d] * problem.fit_intercept
        # The Gram matrix is a sum over the classes.
        cdef double l2 = problem.penalty.l2 * problem.n_scores
        cdef double* scales = self.inverse_pivots.start
        cdef double* means = self.work.start
        cdef double* row
        cdef Buffer panel = Buffer(problem.kernels.get_panel_size(d))
        for j in range(d):
            means[j] = gram[j * gram_pitch + d] / weight if weight else 0.0
            scales[j] = 1.0 / sqrt(
                compute_variance(gram[j * gram_pitch + j], weight * means[j] * means[j])
                + l2 * problem.penalty.get_weight(problem.layout.get_index(0, j))
            )
        with nogil:
            for i in range(d):
                row = self.factor.start + i * pitch
                clear_array(row, pitch)
                row[i] = 1.0 + CORRELATION_RIDGE
                for j in range(i + 1, d):
                    row[j] = (gram[j] - gram[d] * means[j]) * scales[i] * scales[j]
                gram += gram_pitch
            problem.kernels.factorize(
                self.factor.start, d, 0.5 * CORRELATION_RIDGE, True, scales, panel.start
            )

    cdef void apply_inverse(self, double* vector) noexcept nogil:
        """Overwrite a gradient with the step that the approximation gives."""
        cdef Py_ssize_t c, j, index, first, d = self.problem.layout.dim
        cdef Py_ssize_t stride = self.problem.layout.get_index(0, 1)
        cdef double* intercepts = vector + self.problem.coefficient_count
        cdef double* work = self.work.start
        cdef const double* means = self.means.start
        cdef const double* roots = self.inverse_roots.start
        cdef double intercept
        for c in range(self.problem.n_scores):
            first, intercept = self.problem.layout.get_index(c, 0), intercepts[c]
            for j in range(d):
                index = first + j * stride
                work[j] = (vector[index] - means[index] * intercept) * roots[index]
            if self.gram is not None:
                self.problem.kernels.solve_factorized(
                    self.factor.start, d, self.inverse_pivots.start, work
                )
            intercept /= self.class_weights.start[c]
            for j in range(d):
                index = first + j * stride
                vector[index] = work[j] * roots[index]
                intercept -= means[index] * vector[index]
            intercepts[c] = intercept if self.problem.fit_intercept else 0.0
        self.center_classes(vector)

    cdef void center_classes(self, double* point) noexcept nogil:
        """Subtract each column's mean over the classes, which is 0 at the optimum."""
        cdef Py_ssize_t c, j, k = self.problem.n_scores, d = self.problem.layout.dim
        cdef Py_ssize_t pitch = pad_size(d)
        if k == 1:
            return
        if self.problem.layout.by_feature:
            for j in range(d):
                subtract_mean(point + j * k, k)
        else:
            clear_array(self.work.start, pitch)
            for c in range(k):
                add_multiple(self.work.start, 1.0 / k, point + c * pitch, 0, pitch)
            for c in range(k):
                add_multiple(point + c * pitch, -1.0, self.work.start, 0, pitch)
        subtract_mean(point + self.problem.coefficient_count, k)


cdef inline void subtract_mean(double* values, Py_ssize_t size) noexcept nogil:
    cdef Py_ssize_t j
    cdef double total = 0.0
    for j in range(size):
        total += values[j]
    for j in range(size):
        values[j] -= total / size
