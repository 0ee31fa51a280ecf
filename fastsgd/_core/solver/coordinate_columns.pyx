"""The Hessian Xᵀ·W·X of a scalar loss, from a float32 copy of some columns of local X.

Columns are copied when they first become candidates. The rounding changes only the
model's Hessian, so Newton's method converges to the same point.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, sqrt

from fastsgd._core.arrays cimport clear_array
from fastsgd._core.coordinates cimport (
    DENSE_COLUMNS,
    DENSE_UNROLL,
    MAX_UNINTERRUPTED_ENTRIES,
    SPARSE_COLUMNS,
    SPARSE_UNROLL,
    Column,
    ColumnCopy,
    Coordinate,
    CoordinateKernels,
    HessianView,
)
from fastsgd._core.data cimport DatasetView, load_relative_weights
from fastsgd._core.layout cimport Buffer
from fastsgd._core.operations cimport (
    HESSIAN_DIAGONAL,
    MEAN_WEIGHT,
    Block,
    HessianOperation,
    Smoothing,
)
from fastsgd._core.solver.coordinate_backend cimport CoordinateBackend
from fastsgd._core.solver.hessian cimport Hessian
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.vector cimport (
    LANES,
    MAX_LANES,
    count_lanes,
    load,
    pad_size,
    reduce_sum,
    select_less,
    splat,
    store,
    vec,
    vec_sqrt,
)


cdef enum:
    SPARSE_ENTRY_BYTES = 8  # A value and a row index.


# Added to each row's weight, relative to the mean, so that rescaling is reversible.
cdef double MIN_ROW_WEIGHT = 1e-20


@cython.final
cdef class RowWeightHessian(Hessian):
    """Holds only the rows' Hessian weights, and the damping to add to them."""

    cdef double damping
    cdef bint has_changed  # since the backend last read it

    def __init__(self, Problem problem):
        Hessian.__init__(self, problem, 0, INFINITY)

    cdef update(self, const double* scores, Smoothing smoothing):
        cdef Problem problem = self.problem
        cdef Block block = Block(problem.executor.data_view, 0, problem.n_rows, NULL)
        cdef HessianOperation operation = self.make_operation(
            HESSIAN_DIAGONAL, scores, smoothing
        )
        with nogil:
            (<CoordinateKernels*>problem.kernels.coordinate_kernels).write_row_weights(
                &operation, &block, self.sums.start
            )
        self.has_changed = True

    cdef assemble(self, double damping):
        self.has_changed |= damping != self.damping
        self.damping = damping

    cdef double write_row_weights(self, double* out) noexcept:
        """Write W, which includes the sample weights, and return its sum."""
        cdef Problem problem = self.problem
        cdef const DatasetView* data_view = problem.executor.data_view
        cdef Py_ssize_t i, n = problem.n_rows
        cdef vec weight, total = splat(0.0)
        cdef double damping = self.damping + MIN_ROW_WEIGHT * (
            self.sums.start[MEAN_WEIGHT] or problem.get_typical_hessian_weight()
        )
        for i from 0 <= i < n by LANES:
            weight = load(self.weights.start + i, LANES) + splat(damping)
            weight *= load_relative_weights(data_view, i, count_lanes(i, n))
            weight *= splat(1.0 / n)
            total += weight
            store(out + i, weight, LANES)
        return reduce_sum(total)


@cython.final
cdef class ColumnBackend(CoordinateBackend):
    """Discards the copies that are not in use once they exceed `max_copy_bytes`."""

    cdef Buffer column_memory, index_memory, row_memory
    cdef Column* columns  # One for each column of X.
    cdef Py_ssize_t* copied  # The indices of those that have values.
    cdef Py_ssize_t copied_count, copy_bytes, max_copy_bytes
    cdef list copies
    cdef double* row_scales
    cdef double* row_factors
    cdef const double* moments

    def __init__(self, RowWeightHessian hessian, Py_ssize_t max_copy_bytes):
        CoordinateBackend.__init__(self, hessian)
        cdef Problem problem = self.problem
        cdef Py_ssize_t size = problem.n_rows + (-problem.n_rows & (DENSE_UNROLL - 1))
        self.row_memory = Buffer(3 * size + MAX_LANES)
        self.row_scales = self.row_memory.start
        self.row_factors = self.row_scales + size
        self.initial_product = self.row_factors + size
        self.view = HessianView(
            SPARSE_COLUMNS if problem.layout.by_feature else DENSE_COLUMNS,
            size + MAX_LANES,
            size,
            self.row_scales,
            1.0,
            problem.fit_intercept,
        )
        self.column_memory = Buffer(problem.layout.dim * sizeof(Column) // 8)
        self.columns = <Column*>self.column_memory.start
        self.index_memory = Buffer(problem.layout.dim)
        self.copied = <Py_ssize_t*>self.index_memory.start
        self.copies, self.max_copy_bytes = [], max_copy_bytes

    cdef load_columns(
        self,
        const Py_ssize_t* indices,
        Py_ssize_t count,
        const double* gradient,
        Coordinate* coordinates,
    ):
        cdef Py_ssize_t a
        cdef double intercept_gradient = gradient[self.problem.coefficient_count]
        if (<RowWeightHessian>self.hessian).has_changed:
            self.update_row_scales()
        self.copy_missing_columns(indices, count)
        for a in range(count):
            coordinates[a].column = &self.columns[indices[a]]
        cdef double mean = intercept_gradient / self.view.weight_sum
        self.initial_product[self.view.mean_index] = mean * self.view.has_intercept
        self.intercept_gain = 0.5 * mean * intercept_gradient * self.view.has_intercept

    cdef update_row_scales(self):
        """Rescale the copies in place, which saves each sweep from reading W."""
        cdef RowWeightHessian hessian = <RowWeightHessian>self.hessian
        cdef double weight_sum = hessian.write_row_weights(self.row_factors)
        cdef vec scale, old_scale, zero = splat(0.0)
        cdef Py_ssize_t i
        hessian.has_changed = False
        if not 0.0 < weight_sum < INFINITY:  # Such weights would destroy the copies.
            return
        self.view.weight_sum = weight_sum
        for i from 0 <= i < self.problem.n_rows by LANES:
            scale = load(self.row_factors + i, LANES) * splat(1.0 / weight_sum)
            scale, old_scale = vec_sqrt(scale), load(self.row_scales + i, LANES)
            store(self.row_scales + i, scale, LANES)
            scale = select_less(zero, old_scale, scale / old_scale, zero)
            store(self.row_factors + i, scale, LANES)
        self.rescale_columns(0, self.row_factors)

    cdef rescale_columns(self, Py_ssize_t start, const double* factors):
        """Rescale the copies from number `start` on."""
        cdef Py_ssize_t a, entry_count = 0
        cdef Column* column
        with nogil:
            for a in range(start, self.copied_count):
                column = &self.columns[self.copied[a]]
                self.kernels.rescale_column(&self.view, column, factors)
                entry_count += column.size
                if entry_count > MAX_UNINTERRUPTED_ENTRIES:
                    entry_count = 0
                    with gil:
                        PyErr_CheckSignals()

    cdef copy_missing_columns(self, const Py_ssize_t* indices, Py_ssize_t count):
        cdef Py_ssize_t j, first = self.copied_count, used_bytes = 0, new_bytes = 0
        self.moments = self.problem.get_mean_squares()
        for j in indices[:count]:
            if self.columns[j].values:
                used_bytes += self.get_byte_count(&self.columns[j])
            else:
                new_bytes += self.append_column(j)
        if first == self.copied_count:
            return
        # Copying again must free a good part, or it would happen on every call.
        if (
            self.copy_bytes + new_bytes > self.max_copy_bytes
            and self.copy_bytes > used_bytes + used_bytes // 4
        ):
            clear_array(self.column_memory.start, self.column_memory.size)
            self.copies, self.copy_bytes, self.copied_count = [], 0, 0
            self.copy_missing_columns(indices, count)
            return
        self.copy_columns(first, new_bytes)
        self.rescale_columns(first, self.row_scales)

    cdef Py_ssize_t append_column(self, Py_ssize_t j) noexcept:
        """List a column as copied, set its size and scale, and return its bytes."""
        cdef Column* column = &self.columns[j]
        self.copied[self.copied_count] = j
        self.copied_count += 1
        column.scale, column.size = sqrt(self.moments[j]) or 1.0, self.view.mean_index
        if self.view.storage == SPARSE_COLUMNS:
            column.size = self.get_stored_count(j)
            column.size += -column.size & (SPARSE_UNROLL - 1)
        return self.get_byte_count(column)

    cdef inline int get_stored_count(self, Py_ssize_t j) noexcept:
        return <int>self.moments[2 * pad_size(self.problem.layout.dim) + j]

    cdef inline Py_ssize_t get_byte_count(self, const Column* column) noexcept:
        if self.view.storage == SPARSE_COLUMNS:
            return column.size * SPARSE_ENTRY_BYTES
        return column.size * sizeof(float)

    cdef copy_columns(self, Py_ssize_t start, Py_ssize_t byte_count):
        """Fill the copies from number `start` on."""
        cdef Problem problem = self.problem
        cdef Buffer memory = Buffer(byte_count // 8)
        cdef Buffer counts = Buffer(problem.layout.dim // 2 + 1)
        cdef char* address = <char*>memory.start
        cdef Column* column
        cdef Py_ssize_t j, first, n = problem.n_rows
        cdef ColumnCopy task = ColumnCopy(
            Block(problem.executor.data_view, 0, 0, NULL),
            problem.shift,
            self.columns,
            self.copied + start,
            self.copied_count - start,
            <int*>counts.start,
        )
        self.copies.append(memory)
        self.copy_bytes += byte_count
        for j in self.copied[start:self.copied_count]:
            column = &self.columns[j]
            column.values = address
            if self.view.storage == SPARSE_COLUMNS:
                column.rows = <int*>(<float*>address + column.size)
                task.missing_counts[j] = self.get_stored_count(j)
            address += self.get_byte_count(column)
        cdef Py_ssize_t block_rows = pad_size(
            1 + <Py_ssize_t>(MAX_UNINTERRUPTED_ENTRIES / (8 + 8 * problem.row_size))
        )
        for first from 0 <= first < n by block_rows:
            PyErr_CheckSignals()
            task.block.start, task.block.stop = first, min(first + block_rows, n)
            with nogil:
                self.kernels.copy_columns(&task)

    cdef double compute_curvature(
        self, const double* first, const double* second, Py_ssize_t product_offset
    ) noexcept nogil:
        cdef Py_ssize_t size = self.view.mean_index
        first, second = first + product_offset, second + product_offset
        return self.view.weight_sum * (
            self.problem.kernels.compute_dot(first, second, size)
            - first[size] * second[size]
        )

    cdef void add_intercept_steps(
        self, const double* reverse_step, const double* product, double* intercepts
    ) noexcept nogil:
        intercepts[0] -= product[self.view.mean_index]
