"""A data set and a penalty, as the solvers see them.

Scores are (x - shift)·w + b, so a column far from 0 costs no precision. A point is the
coefficients and then the intercepts, each padded. A double-double point has its low
parts after that.
"""

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, isfinite, sqrt
from libc.string cimport memset

from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.loss cimport (
    Loss,
    TargetRange,
    TwoDerivatives,
    convert_loss,
    evaluate_smooth,
    get_dual_domain,
)
from fastsgd._core.operations cimport (
    COLUMN_MOMENTS,
    HESSIAN_PRODUCT,
    RISK,
    SCALAR_COUNT,
    SCALAR_GROUP_COUNT,
    SIGN_COUNTS,
    DualScaling,
    HessianProductOperation,
    Operation,
    OperationKind,
    RiskOperation,
)
from fastsgd._core.solver.executor cimport DataPass, PassExecutor, add_operation
from fastsgd._core.solver.penalty cimport Penalty
from fastsgd._core.sources cimport Point
from fastsgd._core.vector cimport exp, get_lane, pad_size, splat, vec

# Keeps the Hessian's damping above 0 where one class has nearly all rows.
cdef double MIN_TYPICAL_HESSIAN_WEIGHT = 1e-4


@cython.final
cdef class Problem:
    def __init__(
        self,
        PassExecutor executor,
        loss,
        Py_ssize_t n_rows,
        double row_size,
        double target_shift,
        Layout layout,
        Penalty penalty,
        bint fit_intercept,
        double data_epsilon,
        double zero_loss,
    ):
        self.executor, self.kernels = executor, executor.kernels
        self.loss, self.layout, self.penalty = convert_loss(loss), layout, penalty
        self.n_rows, self.n_scores, self.row_size = n_rows, layout.n_scores, row_size
        self.target_shift, self.fit_intercept = target_shift, fit_intercept
        self.data_epsilon, self.zero_loss = data_epsilon, zero_loss
        self.target_range = TargetRange(-INFINITY, INFINITY)
        self.coefficient_count = layout.size
        self.parameter_count = layout.size + pad_size(layout.n_scores)

    def set_null_model(self, intercept, class_frequencies):
        self.null_point = Buffer(self.parameter_count)
        self.class_frequencies = Buffer(self.n_scores)
        cdef Py_ssize_t c
        for c in range(self.n_scores):
            self.null_point.start[self.coefficient_count + c] = (
                intercept if self.n_scores == 1 else intercept[c]
            )
            if class_frequencies is not None:
                self.class_frequencies.start[c] = class_frequencies[c]

    def set_shift(self, shift):
        self.moments, self.shift = None, NULL
        if shift is not None:
            self.shift_buffer = Layout(self.layout.dim, 1, False).pack(shift)
            self.shift = self.shift_buffer.start

    def set_target_range(self, double lower, double upper):
        """Clip the shifted targets to this range from now on."""
        self.target_range = TargetRange(lower, upper)

    def extend_precision(self):
        """Use double-double passes from now on, which need no shift.

        Columns that differ only by float32's rounding then count as independent.
        """
        self.is_extended, self.data_epsilon = True, DBL_EPSILON
        self.set_shift(None)

    cdef Py_ssize_t get_column(self, Py_ssize_t j) noexcept:
        """Return the column of X for entry j of a point, or -1 for an intercept."""
        if j >= self.coefficient_count:
            return -1
        if self.layout.by_feature:
            return j // self.n_scores
        return j % pad_size(self.layout.dim)

    cdef Py_ssize_t get_class(self, Py_ssize_t j) noexcept:
        if j >= self.coefficient_count:
            return j - self.coefficient_count
        if self.layout.by_feature:
            return j % self.n_scores
        return j // pad_size(self.layout.dim)

    cdef double get_shift(self, Py_ssize_t j) noexcept:
        cdef Py_ssize_t column = self.get_column(j) if self.shift else -1
        return self.shift[column] if 0 <= column < self.layout.dim else 0.0

    cdef double compute_intercept_shift(
        self, const double* point, Py_ssize_t c
    ) noexcept:
        """Return the intercept for shifted data, less that for the user's data."""
        cdef Py_ssize_t j
        cdef double total = -self.target_shift
        for j in range(self.layout.dim if self.shift else 0):
            total += self.shift[j] * point[self.layout.get_index(c, j)]
        return total

    cdef void remove_shift(self, double* point, double noise) noexcept:
        """Give the point the intercepts for unshifted rows; 0 if they are noise."""
        cdef double* intercepts = point + self.coefficient_count
        cdef Py_ssize_t c, j
        cdef double term, term_size
        for c in range(self.n_scores if self.shift else 0):
            term_size = 0.0
            for j in range(self.layout.dim):
                term = self.shift[j] * point[self.layout.get_index(c, j)]
                intercepts[c] -= term
                term_size += fabs(term)
            if fabs(intercepts[c]) <= max(noise, 4 * DBL_EPSILON * term_size):
                intercepts[c] = 0.0

    cdef const double* get_mean_squares(self) except NULL:
        self.get_column_moments()
        return self.moment_buffer.start

    cpdef get_column_moments(self):
        """Return each shifted column's mean square and mean, and its stored count."""
        if self.moments is None:
            self.moment_buffer = self.scan_columns(COLUMN_MOMENTS, 3)
            padded_moments = self.moment_buffer.array().reshape(3, -1)
            self.moments = padded_moments[:, :self.layout.dim]
            self.moments[:2] /= self.n_rows
        return self.moments

    def count_signs(self):
        """Return the counts of (group of rows, positive or negative entry, column)."""
        group_count = self.n_scores if self.n_scores > 1 else SCALAR_GROUP_COUNT
        counts = self.scan_columns(SIGN_COUNTS, 2 * group_count).array()
        return counts.reshape(group_count, 2, -1)[:, :, :self.layout.dim]

    cdef Buffer scan_columns(self, OperationKind kind, Py_ssize_t sums_per_column):
        cdef Buffer sums = Buffer(sums_per_column * pad_size(self.layout.dim))
        cdef Operation scan
        self.initialize(&scan, sizeof(scan), kind, sums.start, sums.size)
        self.execute(&scan, sizeof(scan))
        return sums

    def center_columns(self):
        """Move the shift to the mean, in the columns that have a shift."""
        if not self.shift:
            return
        squares, means, _ = self.get_column_moments()
        shift = self.shift_buffer.array()[:self.layout.dim]
        change = means * (shift != 0) if self.layout.by_feature else means.copy()
        shift += change
        squares -= change * change
        squares.clip(min=0.0, out=squares)
        means -= change

    cdef void initialize(
        self,
        void* operation,
        size_t size,
        OperationKind kind,
        double* sums,
        Py_ssize_t sum_count,
    ) noexcept:
        """Clear an operation of `size` bytes, and fill in its header."""
        memset(operation, 0, size)
        (<Operation*>operation)[0] = Operation(
            kind,
            self.loss,
            self.target_range,
            self.shift,
            self.coefficient_count,
            self.is_extended,
            sums,
            sum_count,
            False,
        )

    cdef execute(self, const void* operation, size_t size):
        """Run one operation in a data pass of its own."""
        cdef DataPass data_pass
        data_pass.count = 0
        add_operation(&data_pass, operation, size)
        self.executor.execute(&data_pass)

    cdef RiskOperation make_risk_operation(self) noexcept:
        cdef RiskOperation risk
        self.initialize(&risk, sizeof(risk), RISK, NULL, 0)
        risk.needs_loss, risk.scaling = True, DualScaling(1.0, 1.0, NULL, 1.0)
        return risk

    cdef void set_risk_output(self, RiskOperation* risk, double* sums) noexcept:
        cdef Operation* header = &risk.header
        header.sums = sums
        header.has_low_parts = header.is_extended and risk.needs_gradient
        header.sum_count = SCALAR_COUNT + self.parameter_count * risk.needs_gradient
        header.sum_count *= 1 + header.has_low_parts

    cdef evaluate_risk(self, RiskOperation* risk, double* sums):
        self.set_risk_output(risk, sums)
        self.execute(risk, sizeof(RiskOperation))

    def compute_gradient(self, coefficients, intercepts):
        """Return the mean loss's gradient in w, for the shifted rows."""
        cdef Buffer point = self.layout.pack(coefficients, pad_size(self.n_scores))
        cdef Buffer sums = Buffer(self.get_sums_size())
        cdef RiskOperation risk = self.make_risk_operation()
        cdef Py_ssize_t c
        for c in range(self.n_scores):
            point.start[self.coefficient_count + c] = (
                intercepts[c] + self.compute_intercept_shift(point.start, c)
            )
        risk.point, risk.needs_gradient = self.split_parameters(point.start), True
        self.evaluate_risk(&risk, sums.start)
        return self.layout.view(sums.array()[SCALAR_COUNT:])

    cdef multiply_hessian(
        self, const double* weights, double damping, double* vector, double* sums
    ):
        """Write the product from `sums[SCALAR_COUNT]` on, in double precision."""
        cdef HessianProductOperation product
        self.initialize(
            &product,
            sizeof(product),
            HESSIAN_PRODUCT,
            sums,
            SCALAR_COUNT + self.parameter_count,
        )
        product.vector = self.split_parameters(vector)
        product.weights, product.damping = weights, damping
        self.execute(&product, sizeof(product))

    cdef Point split_parameters(self, double* point) noexcept:
        return Point(point, point + self.coefficient_count)

    cdef void set_iterate(self, RiskOperation* risk, double* point) noexcept:
        """Evaluate at a point that has low parts if the problem `is_extended`."""
        risk.point = self.split_parameters(point)
        if self.is_extended:
            risk.point_low = self.split_parameters(point + self.parameter_count)

    cdef Py_ssize_t get_iterate_size(self) noexcept:
        return self.parameter_count * (1 + self.is_extended)

    cdef Py_ssize_t get_sums_size(self) noexcept:
        """Return the length of a `RiskOperation`'s sums, with its gradient."""
        return (SCALAR_COUNT + self.parameter_count) * (1 + self.is_extended)

    cdef double get_residual_scale(self) noexcept:
        """Return the change in a score over which the derivative spans its range."""
        if (
            self.loss.uses_margin
            or not isfinite(self.loss.dual_upper - self.loss.dual_lower)
        ):
            return 1.0
        return self.null_loss / max(sqrt(self.null_dual_square), 1e-300) or 1.0

    cdef double get_typical_hessian_weight(self) noexcept:
        cdef const Loss* loss = &self.loss
        cdef double residual_scale, dual_range
        cdef vec weight, z = splat(self.null_point.start[self.coefficient_count])
        if loss.is_piecewise:
            residual_scale = self.get_residual_scale()
            dual_range = loss.dual_upper - loss.dual_lower
            return 1.0 / max(loss.conjugate_curvature, residual_scale / dual_range)
        if loss.uses_margin or self.n_scores > 1:
            return max(self.null_dual_square, MIN_TYPICAL_HESSIAN_WEIGHT)
        # The others have a log link. This is a row that the null model fits exactly.
        evaluate_smooth(loss.kind, TwoDerivatives(z, exp(z), &weight))
        return get_lane(weight, 0)

    cdef int get_overflow_sign(self) noexcept:
        """Return the sign of the scores at which the loss overflows, or 0."""
        cdef vec lower, upper
        if self.loss.is_piecewise or self.n_scores > 1:
            return 0
        lower = get_dual_domain(&self.loss, splat(1.0), &upper)
        return (get_lane(upper, 0) == INFINITY) - (get_lane(lower, 0) == -INFINITY)
