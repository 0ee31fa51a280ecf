"""The Hessian as coordinate descent reads it: by column, without the intercepts.

`GramBackend` takes the columns from a `DenseHessian`; coordinate_columns.pyx takes them
from X. coordinates.pxd defines the `product` vectors.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from fastsgd._core.arrays cimport clear_array
from fastsgd._core.coordinates cimport GRAM_COLUMNS, Column, floor_curvature
from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.hessian cimport DenseHessian
from fastsgd._core.vector cimport pad_size

# A smaller pivot, relative to the intercepts' largest curvature, is rounding error.
# Softmax always has one, since adding a constant to every score changes nothing.
cdef double MIN_INTERCEPT_PIVOT = 1e-13


cdef class CoordinateBackend:
    def __init__(self, Hessian hessian):
        self.hessian, self.problem = hessian, hessian.problem
        self.kernels = <const CoordinateKernels*>self.problem.kernels.coordinate_kernels

    cdef load_columns(
        self,
        const Py_ssize_t* indices,
        Py_ssize_t count,
        const double* gradient,
        Coordinate* coordinates,
    ):
        """Give each coordinate the column of its entry in a point, and set the fields.

        The Hessian must be assembled.
        """
        raise NotImplementedError

    cdef double compute_curvature(
        self, const double* first, const double* second, Py_ssize_t product_offset
    ) noexcept nogil:
        """Return firstᵀ·H·second. Each vector is a step, and then its `product`."""
        return self.problem.kernels.compute_dot(
            first, second + product_offset, product_offset
        )

    cdef void add_intercept_steps(
        self, const double* reverse_step, const double* product, double* intercepts
    ) noexcept nogil:
        """Add the intercepts' optimal steps, given the coefficients' step, negated."""


@cython.final
cdef class GramBackend(CoordinateBackend):
    """Copies the candidates' submatrix, and forms the intercepts' Schur complement."""

    cdef Buffer memory
    cdef Py_ssize_t count, intercept_count, pitch
    # The intercepts' rows follow the candidates', and then comes `initial_product`.
    cdef double* matrix
    cdef double* inverse_pivots
    cdef double* intercept_steps

    def __init__(self, DenseHessian hessian):
        CoordinateBackend.__init__(self, hessian)
        self.view.storage = GRAM_COLUMNS
        self.intercept_count = self.problem.n_scores * self.problem.fit_intercept

    cdef load_columns(
        self,
        const Py_ssize_t* indices,
        Py_ssize_t count,
        const double* gradient,
        Coordinate* coordinates,
    ):
        cdef Py_ssize_t a, size = count + self.intercept_count, pitch = pad_size(size)
        cdef Py_ssize_t matrix_size = (size + 3) * pitch
        cdef Py_ssize_t memory_size = matrix_size + count * sizeof(Column) // 8
        if self.memory is None or self.memory.size < memory_size:
            self.memory = None
            self.memory = Buffer(memory_size)
        self.count, self.pitch, self.matrix = count, pitch, self.memory.start
        self.initial_product = self.matrix + size * pitch
        self.inverse_pivots = self.initial_product + pitch
        self.intercept_steps = self.inverse_pivots + pitch
        self.view.product_size = pad_size(count)
        self.copy_submatrix(indices, gradient)
        self.eliminate_intercepts()
        cdef Column* columns = <Column*>(self.matrix + matrix_size)
        for a in range(count):
            columns[a] = Column(self.matrix + a * pitch, NULL, pad_size(count), 1, 0, 0)
            columns[a].curvature = floor_curvature(
                self.matrix[a * pitch + a], self.hessian.get_diagonal(indices[a])
            )
            coordinates[a].column = &columns[a]

    cdef void copy_submatrix(
        self, const Py_ssize_t* indices, const double* gradient
    ) noexcept:
        cdef Py_ssize_t a, b, index, first = self.problem.coefficient_count
        cdef Py_ssize_t count = self.count, size = count + self.intercept_count
        cdef const double* matrix = (<DenseHessian>self.hessian).matrix.start
        cdef const double* source
        cdef double* row
        for a in range(size):
            index = indices[a] if a < count else first + a - count
            source = matrix + index * self.problem.parameter_count
            row = self.matrix + a * self.pitch
            for b in range(count):
                row[b] = source[indices[b]]
            for b in range(count, self.pitch):
                row[b] = source[first + b - count] if b < size else 0.0
        clear_array(self.initial_product, self.pitch)
        for a in range(self.intercept_count):
            self.initial_product[count + a] = gradient[first + a]

    cdef eliminate_intercepts(self):
        """Apply Gaussian elimination to the other rows, and to `initial_product`."""
        cdef Py_ssize_t a, p, pitch = self.pitch
        cdef Py_ssize_t size = self.count + self.intercept_count
        cdef double inverse, min_pivot = 0.0
        cdef double* pivot_row
        cdef double* row
        for p in range(self.count, size):
            min_pivot = max(min_pivot, MIN_INTERCEPT_PIVOT * self.matrix[p * pitch + p])
        self.intercept_gain = 0.0
        for p in range(self.count, size):
            PyErr_CheckSignals()
            pivot_row = self.matrix + p * pitch
            inverse = 1.0 / pivot_row[p] if pivot_row[p] > min_pivot else 0.0
            self.inverse_pivots[p] = inverse
            self.intercept_steps[p] = -inverse * self.initial_product[p]
            self.intercept_gain += 0.5 * inverse * self.initial_product[p] ** 2
            for a in range(size + 1):
                row = self.matrix + a * pitch
                if not self.count <= a <= p:
                    self.problem.kernels.add_multiple(
                        row, -row[p] * inverse, pivot_row, 0, pitch
                    )

    cdef void add_intercept_steps(
        self, const double* reverse_step, const double* product, double* intercepts
    ) noexcept nogil:
        cdef Py_ssize_t a, p, size = self.count + self.intercept_count
        cdef double total
        cdef const double* row
        # Back substitution; `intercept_steps` holds the right side over the pivots.
        for p in reversed(range(self.count, size)):
            row = self.matrix + p * self.pitch
            total = -self.problem.kernels.compute_dot(
                row, reverse_step, self.view.product_size
            )
            for a in range(p + 1, size):
                total += row[a] * self.intercept_steps[a]
            self.intercept_steps[p] -= self.inverse_pivots[p] * total
            intercepts[p - self.count] += self.intercept_steps[p]
