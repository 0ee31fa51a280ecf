"""The iterate of coordinate descent, and its acceleration by subspace minimisation.

After a sweep, the model is minimised over the span of the last few sweeps' steps, with
the coordinates at a zero or a bound fixed. That reads no column, since the sweeps have
formed the steps' products with the Hessian. Unlike Anderson acceleration, it allows a
random order of the coordinates.
"""

cimport cython
from libc.math cimport INFINITY, fabs, sqrt

from fastsgd._core.arrays cimport clamp, clear_array, copy_array
from fastsgd._core.coordinates cimport Coordinate, CoordinateBlock
from fastsgd._core.layout cimport Buffer

# Relative to the Hessian's diagonal. It keeps a step from following the rounding errors
# of collinear columns.
cdef double SUBSPACE_RIDGE = 1e-11
# A step with a smaller relative pivot depends on the newer ones, up to rounding.
cdef double MIN_SUBSPACE_PIVOT = 1e-9


@cython.final
cdef class SubspaceAccelerator:
    def __init__(self, CandidateSet candidates):
        self.candidates, self.backend = candidates, candidates.backend
        self.kernels = self.backend.problem.kernels

    cdef reserve_memory(self):
        """Lay out the vectors for the current candidates, with coefficients of 0."""
        cdef Py_ssize_t h, size = self.candidates.padded_count
        cdef Py_ssize_t pitch = size + self.backend.view.product_size
        cdef Py_ssize_t total = (MAX_HISTORY + 2) * pitch + 4 * size
        if self.memory is None or self.memory.size < total:
            self.memory = None
            self.memory = Buffer(total + total // 4)
        self.product_offset, self.vector_size, self.history_size = size, pitch, 0
        self.slopes, self.curvatures = self.memory.start, self.memory.start + size
        self.radial, self.scratch = self.slopes + 2 * size, self.slopes + 3 * size
        self.iterate, self.step = self.scratch + size, self.scratch + size + pitch
        for h in range(MAX_HISTORY):
            self.history[h] = self.iterate + (h + 2) * pitch
        clear_array(self.memory.start, 4 * size)

    cdef void begin_sweep(self, Py_ssize_t max_history) noexcept nogil:
        """Record the iterate, in place of the oldest step."""
        cdef Py_ssize_t h
        self.history_size = min(self.history_size + 1, max_history)
        for h in reversed(range(1, self.history_size)):
            self.history[h], self.history[h - 1] = self.history[h - 1], self.history[h]
        copy_array(self.history[0], self.iterate, self.vector_size)

    cdef void end_sweep(self) noexcept nogil:
        """Record the step back to where the sweep began."""
        self.add_vector(self.history[0], -1.0, self.iterate)

    cdef inline void add_vector(
        self, double* out, double factor, const double* vector
    ) noexcept nogil:
        self.kernels.add_multiple(out, factor, vector, 0, self.vector_size)

    cdef inline void move_coordinate(
        self, double* vector, Py_ssize_t a, double value
    ) noexcept nogil:
        """Set one coefficient of a vector, and update its product."""
        if vector[a] != value:
            self.backend.kernels.add_column(
                &self.backend.view,
                &self.candidates.coordinates[a],
                value - vector[a],
                vector + self.product_offset,
            )
            vector[a] = value

    cdef double compute_change(self, const double* step) noexcept nogil:
        return self.candidates.compute_change(self.iterate, step)

    cdef double extrapolate_iterates(self) noexcept nogil:
        """Move to the subspace's minimiser if that is better, and return the gain."""
        cdef double[MAX_HISTORY] factors
        cdef Py_ssize_t h
        self.expand_penalty()
        self.solve_subspace(factors)
        clear_array(self.step, self.vector_size)
        for h in range(self.history_size):
            self.add_vector(self.step, factors[h], self.history[h])
        self.project_step()
        cdef double gain = -self.compute_change(self.step)
        if not gain > 0.0:
            return 0.0
        self.add_vector(self.iterate, 1.0, self.step)
        self.add_vector(self.history[0], -1.0, self.step)
        return gain

    cdef void expand_penalty(self) noexcept nogil:
        """Write the penalty's derivatives; remove fixed coordinates from the steps."""
        cdef const double* x = self.iterate
        cdef const CoordinateBlock* block
        cdef const Coordinate* coordinate
        cdef Py_ssize_t a, b, h
        cdef double norm, shrinkage, curvature, radial_scale
        for b in range(self.candidates.block_count):
            block = &self.candidates.blocks[b]
            norm = compute_block_norm(block, x)
            shrinkage = block.threshold / norm if norm else 0.0
            curvature, radial_scale = block.quadratic, 0.0
            if block.size > 1 and norm:
                curvature, radial_scale = curvature + shrinkage, sqrt(shrinkage) / norm
            for a in range(block.start, block.start + block.size):
                coordinate = &self.candidates.coordinates[a]
                self.slopes[a] = coordinate.gradient
                self.slopes[a] += (block.quadratic + shrinkage) * x[a]
                self.curvatures[a] = curvature
                self.curvatures[a] += SUBSPACE_RIDGE * coordinate.column.curvature
                self.radial[a] = radial_scale * x[a]
                if coordinate.lower < x[a] < coordinate.upper and (
                    norm or not block.threshold
                ):
                    continue
                for h in range(self.history_size):
                    self.move_coordinate(self.history[h], a, 0.0)

    cdef void multiply_penalty_hessian(self, const double* step) noexcept nogil:
        """Write the product to `scratch`."""
        cdef const double* radial = self.radial
        cdef const CoordinateBlock* block
        cdef Py_ssize_t a, b
        cdef double factor
        self.backend.kernels.multiply_elements(
            self.scratch, self.curvatures, step, self.product_offset
        )
        if self.candidates.block_count == self.candidates.count:
            return
        for b in range(self.candidates.block_count):
            block, factor = &self.candidates.blocks[b], 0.0
            for a in range(block.start, block.start + block.size):
                factor += radial[a] * step[a]
            for a in range(block.start, block.start + block.size * (factor != 0.0)):
                self.scratch[a] -= factor * radial[a]

    cdef void solve_subspace(self, double* factors) noexcept nogil:
        """Write the steps' factors that minimise the model's quadratic expansion."""
        cdef double[MAX_HISTORY][MAX_HISTORY] matrix
        cdef double[MAX_HISTORY] min_pivots
        cdef Py_ssize_t h, i, j, size = self.history_size, offset = self.product_offset
        cdef const double* step
        cdef const double* other
        cdef double ratio
        for h in range(size):
            step = self.history[h]
            self.multiply_penalty_hessian(step)
            factors[h] = -self.kernels.compute_dot(step, self.slopes, offset)
            factors[h] -= self.backend.compute_curvature(step, self.iterate, offset)
            for i in range(h, size):
                other = self.history[i]
                matrix[h][i] = self.kernels.compute_dot(self.scratch, other, offset)
                matrix[h][i] += self.backend.compute_curvature(step, other, offset)
            min_pivots[h] = MIN_SUBSPACE_PIVOT * fabs(matrix[h][h])
        for h in range(size):
            if not matrix[h][h] > min_pivots[h]:
                matrix[h][h] = INFINITY  # The step gets a factor of 0.
            for i in range(h + 1, size):
                ratio = matrix[h][i] / matrix[h][h]
                factors[i] -= ratio * factors[h]
                for j in range(i, size):
                    matrix[i][j] -= ratio * matrix[h][j]
        for h in reversed(range(size)):
            for i in range(h + 1, size):
                factors[h] -= matrix[h][i] * factors[i]
            factors[h] /= matrix[h][h]

    cdef void project_step(self) noexcept nogil:
        """Stop coordinates at their bounds, and blocks that would reverse at 0."""
        cdef const double* x = self.iterate
        cdef double* step = self.step
        cdef const CoordinateBlock* block
        cdef const Coordinate* coordinate
        cdef Py_ssize_t a, b
        cdef double alignment, value
        for b in range(self.candidates.block_count):
            block, alignment = &self.candidates.blocks[b], 0.0
            for a in range(block.start, block.start + block.size):
                alignment += x[a] * (x[a] + step[a])
            for a in range(block.start, block.start + block.size):
                coordinate = &self.candidates.coordinates[a]
                value = -x[a] if alignment < 0.0 < block.threshold else step[a]
                value = clamp(value, coordinate.lower - x[a], coordinate.upper - x[a])
                self.move_coordinate(step, a, value)


cdef inline double compute_block_norm(
    const CoordinateBlock* block, const double* x
) noexcept nogil:
    cdef double value, square = 0.0
    if block.size == 1:
        return fabs(x[block.start])
    for value in x[block.start:block.start + block.size]:
        square += value * value
    return sqrt(square)
