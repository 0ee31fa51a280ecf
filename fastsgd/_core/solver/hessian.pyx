"""The Hessian of the loss, Xᵀ·diag(p·ℓ'')·X: as a matrix, or as an operator.

A matrix may come from an importance sample of the rows (subsampled Newton). Softmax's
Hessian is a sum over pairs of classes of (e_a - e_b)(e_a - e_b)ᵀ ⊗ a Gram matrix.
"""

cimport cython
from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, NAN, hypot

from fastsgd._core.arrays cimport clear_array
from fastsgd._core.extended cimport (
    Extended,
    ExtendedArray,
    add_to_element,
    advance_array,
    get_element,
    negate,
)
from fastsgd._core.layout cimport Buffer, Layout
from fastsgd._core.operations cimport (
    CURVED_ROWS,
    EXTENDED_GRAM,
    EXTENDED_WEIGHTS,
    HESSIAN,
    HESSIAN_DIAGONAL,
    IMPORTANCE,
    MEAN_WEIGHT,
    ROW_NORMS,
    SAMPLED_ROWS,
    SCALAR_COUNT,
    ExtendedGramOperation,
    HessianOperation,
    OperationKind,
    RowNormOperation,
    Smoothing,
)
from fastsgd._core.solver.executor cimport DataPass, add_operation
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.vector cimport pad_size

# The diagonal's floor, over a typical weight, for columns whose rows have no curvature.
cdef double MIN_DIAGONAL_WEIGHT = 1e-4
# The inverse of the plastic number: an irrational step, so that no sample repeats.
cdef double SEQUENCE_STEP = 0.7548776662466927


cdef class Hessian:
    """The Hessian over the entries of a point, and the rows' weights behind it."""

    def __init__(
        self,
        Problem problem,
        Py_ssize_t sum_count,
        double sample_size,
        Buffer weights=None,
    ):
        self.problem, self.sample_size = problem, sample_size
        self.inverse_sampling_rate, self.sums = 1.0, Buffer(SCALAR_COUNT + sum_count)
        self.weights = weights or problem.executor.allocate_rows(problem.n_scores)

    cdef HessianOperation make_operation(
        self, OperationKind kind, const double* scores, Smoothing smoothing
    ) noexcept:
        cdef HessianOperation operation
        self.problem.initialize(
            &operation, sizeof(operation), kind, self.sums.start, self.sums.size
        )
        operation.scores, operation.smoothing = scores, smoothing
        operation.weights, operation.uses_traces = self.weights.start, self.uses_traces
        return operation

    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    ):
        """Have the pass compute what the next `update` needs, if that is possible."""

    cdef update(self, const double* scores, Smoothing smoothing):
        """Compute the Hessian at these scores."""
        cdef DataPass data_pass
        if self.prefetched_sample_size != self.sample_size:
            data_pass.count = 0
            self.prefetch_sums(&data_pass, scores, smoothing)
            self.problem.executor.execute(&data_pass)
        self.prefetched_sample_size = 0.0

    cdef prefetch_damping(self, DataPass* data_pass, double* spare_rows):
        """Have the pass compute what damping needs; it may overwrite `spare_rows`."""

    cdef assemble(self, double damping):
        """Prepare for a Newton subproblem, with `damping` added to every weight."""
        raise NotImplementedError

    cdef double get_diagonal(self, Py_ssize_t j) noexcept:
        return 0.0


cdef class HessianOperator(Hessian):
    """Holds each class's column moments. Each product is a data pass."""

    def __init__(self, Problem problem, Buffer weights=None):
        cdef Py_ssize_t sum_count = problem.coefficient_count + problem.parameter_count
        Hessian.__init__(self, problem, sum_count, INFINITY, weights)

    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    ):
        cdef HessianOperation operation = self.make_operation(
            HESSIAN_DIAGONAL, scores, smoothing
        )
        add_operation(data_pass, &operation, sizeof(operation))
        self.prefetched_sample_size = self.sample_size

    cdef assemble(self, double damping):
        cdef Problem problem = self.problem
        cdef Py_ssize_t c, k = problem.n_scores, size = problem.coefficient_count
        cdef double mean_weight = self.sums.start[MEAN_WEIGHT] / k
        cdef double scale = mean_weight or problem.get_typical_hessian_weight()
        cdef double floor = damping + MIN_DIAGONAL_WEIGHT * scale
        squares = problem.layout.view(self.sums.array()[SCALAR_COUNT:])
        self.damping = damping
        self.diagonal = problem.layout.pack(
            squares / problem.n_rows + floor * problem.get_column_moments()[0],
            pad_size(k),
        )
        for c in range(k):
            self.diagonal.start[size + c] = (
                self.sums.start[SCALAR_COUNT + 2 * size + c] / problem.n_rows + floor
            )

    cdef double get_diagonal(self, Py_ssize_t j) noexcept:
        return self.diagonal.start[j]


cdef class GramSums(Hessian):
    """The weighted Gram matrices. `full_cost` is that of all rows, in data passes.

    Given the per-row array `traces`, it sums one matrix for all of softmax's classes.
    """

    def __init__(
        self,
        Problem problem,
        double full_cost,
        double sample_size,
        double sequence_start,
        Buffer traces=None,
    ):
        cdef Py_ssize_t gram_size = pad_size(problem.layout.dim + 1) ** 2
        self.uses_traces = traces is not None
        gram_size *= 1 if self.uses_traces else count_pairs(problem)
        Hessian.__init__(self, problem, gram_size, sample_size, traces)
        self.full_cost, self.sequence_start = full_cost, sequence_start
        self.importance = INFINITY

    cdef prefetch_sums(
        self, DataPass* data_pass, const double* scores, Smoothing smoothing
    ):
        self.add_sampled_hessian(
            data_pass, self.make_operation(HESSIAN, scores, smoothing)
        )
        self.prefetched_sample_size, self.assembled_damping = self.sample_size, NAN

    cdef add_sampled_hessian(self, DataPass* data_pass, HessianOperation operation):
        if self.row_norms is None and 2 * self.sample_size < self.problem.n_rows:
            self.add_row_norms(data_pass)
        if self.row_norms is not None:
            operation.row_norms = self.row_norms.start
        operation.sample_size = self.sample_size
        operation.sequence_start = self.sequence_start
        operation.last_importance = (
            INFINITY if operation.has_unit_weights else self.importance
        )
        add_operation(data_pass, &operation, sizeof(operation))

    cdef add_row_norms(self, DataPass* data_pass):
        cdef Problem problem = self.problem
        cdef RowNormOperation operation
        squares = problem.get_column_moments()[0]
        inverses = (squares > 0) / squares.clip(min=1e-300)
        self.inverse_mean_squares = Layout(problem.layout.dim, 1, False).pack(inverses)
        self.row_norms = problem.executor.allocate_rows(1)
        problem.initialize(&operation, sizeof(operation), ROW_NORMS, NULL, 0)
        operation.inverse_mean_squares = self.inverse_mean_squares.start
        operation.row_norms = self.row_norms.start
        add_operation(data_pass, &operation, sizeof(operation))

    cdef update(self, const double* scores, Smoothing smoothing):
        cdef const double* sums = self.sums.start
        Hessian.update(self, scores, smoothing)
        self.inverse_sampling_rate = (
            sums[CURVED_ROWS] / sums[SAMPLED_ROWS] if sums[SAMPLED_ROWS] else 1.0
        )
        self.cost = self.full_cost * sums[SAMPLED_ROWS] / self.problem.n_rows
        self.importance = sums[IMPORTANCE] or INFINITY
        self.sequence_start += SEQUENCE_STEP


cdef class DenseHessian(GramSums):
    """The Gram matrices, assembled into one matrix over the entries of a point."""

    def __init__(self, Problem problem, *sampling):
        GramSums.__init__(self, problem, *sampling)
        self.assembled_damping = NAN
        self.matrix = Buffer(problem.parameter_count * problem.parameter_count)

    cdef double get_sampling_factor(self) noexcept:
        """Bound the factor by which sampling has scaled up a row's weight."""
        if self.inverse_sampling_rate <= 1.0:
            return 1.0
        # A probability is at least 1/4 of the mean, and the sample may have doubled.
        return 8 * self.problem.n_rows / self.sample_size

    cdef prefetch_damping(self, DataPass* data_pass, double* spare_rows):
        cdef HessianOperation operation = self.make_operation(
            HESSIAN, NULL, Smoothing(NULL, 0.0)
        )
        cdef Buffer gram = Buffer(
            SCALAR_COUNT + pad_size(self.problem.layout.dim + 1) ** 2
        )
        operation.header.sums, operation.header.sum_count = gram.start, gram.size
        operation.weights, operation.has_unit_weights = spare_rows, True
        self.damping_gram = gram
        self.add_sampled_hessian(data_pass, operation)

    cdef double get_diagonal(self, Py_ssize_t j) noexcept:
        return self.matrix.start[j * (self.problem.parameter_count + 1)]

    cdef assemble(self, double damping):
        cdef Py_ssize_t a, b, k = self.problem.n_scores
        cdef const double* gram = self.sums.start + SCALAR_COUNT
        cdef Buffer spare_rows
        cdef DataPass data_pass
        if damping == self.assembled_damping:
            return
        self.assembled_damping, self.version = damping, self.version + 1
        clear_array(self.matrix.start, self.matrix.size)
        if damping and self.damping_gram is None:
            spare_rows, data_pass.count = self.problem.executor.allocate_rows(1), 0
            self.prefetch_damping(&data_pass, spare_rows.start)
            self.problem.executor.execute(&data_pass)
        for a in range(k if damping else 0):
            self.add_gram(self.damping_gram.start + SCALAR_COUNT, a, a, damping)
        if k == 1:
            self.add_gram(gram, 0, 0, 1.0)
        for a in range(k):
            for b in range(a + 1, k):
                self.add_gram(gram, a, a, 1.0)
                self.add_gram(gram, b, b, 1.0)
                self.add_gram(gram, a, b, -1.0)
                self.add_gram(gram, b, a, -1.0)
                gram += pad_size(self.problem.layout.dim + 1) ** 2

    cdef void add_gram(
        self, const double* gram, Py_ssize_t a, Py_ssize_t b, double factor
    ) noexcept:
        """Add a multiple of a Gram matrix's upper triangle to the block (a, b)."""
        cdef Layout layout = self.problem.layout
        cdef Py_ssize_t i, j, index, d = layout.dim, pitch = pad_size(d + 1)
        cdef Py_ssize_t first = layout.get_index(b, 0)
        cdef Py_ssize_t stride = layout.get_index(b, 1) - first
        cdef double* row
        for i in range(d + 1):
            index = layout.get_index(a, i) if i < d else layout.size + a
            row = self.matrix.start + self.problem.parameter_count * index
            for j in range(min(i, d)):
                row[first + j * stride] += factor * gram[j * pitch + i]
            for j in range(i, d):
                row[first + j * stride] += factor * gram[i * pitch + j]
            row[layout.size + b] += factor * gram[i * pitch + d]


cdef ExtendedArray split_buffer(Buffer buffer) noexcept:
    """Return the halves of a buffer as high and low parts."""
    return ExtendedArray(buffer.start, buffer.start + buffer.size // 2)


cdef Py_ssize_t count_pairs(Problem problem) noexcept:
    return max(1, problem.n_scores * (problem.n_scores - 1) // 2)


@cython.final
cdef class ExtendedMatrix:
    """A Hessian in double-double arithmetic, over the intercepts and some columns.

    Row f·k + c is class c of the intercept for f = 0, else of `columns[f - 1]`.
    """

    def __init__(self, Problem problem, columns):
        cdef Py_ssize_t c, f, column, k = problem.n_scores
        self.problem, self.column_count = problem, len(columns)
        self.size = (self.column_count + 1) * k
        self.pitch = pad_size(self.size)
        self.positions = Buffer(pad_size(problem.layout.dim))
        self.positions.array()[:] = -1
        self.coordinate_memory = Buffer(self.size)
        self.coordinates = <Py_ssize_t*>self.coordinate_memory.start
        for c in range(k):
            self.coordinates[c] = problem.coefficient_count + c
        for f, column in enumerate(columns, 1):
            self.positions.start[column] = f - 1
            for c in range(k):
                self.coordinates[f * k + c] = problem.layout.get_index(c, column)
        # The terms bound the errors of rounding X and of summing the rows.
        self.resolution = hypot(
            2 * problem.data_epsilon, 0.5 * DBL_EPSILON * problem.n_rows**0.25
        )

    cdef Py_ssize_t get_row_index(self, Py_ssize_t coordinate) noexcept:
        cdef Problem problem = self.problem
        cdef Py_ssize_t f = 0
        if coordinate < problem.coefficient_count:
            f = 1 + <Py_ssize_t>self.positions.start[problem.get_column(coordinate)]
        return f * problem.n_scores + problem.get_class(coordinate)

    cdef compute_entries(self, DataPass* data_pass, const double* weights):
        """Sum the Hessian for these weights, after the pass's earlier operations."""
        cdef Problem problem = self.problem
        cdef Py_ssize_t a, b, k = problem.n_scores
        cdef Py_ssize_t gram_size = pad_size(self.column_count + 1) ** 2
        self.memory = None
        cdef Buffer sums = Buffer(2 * (SCALAR_COUNT + gram_size * count_pairs(problem)))
        cdef ExtendedArray gram = advance_array(split_buffer(sums), SCALAR_COUNT)
        cdef ExtendedGramOperation operation
        problem.initialize(
            &operation, sizeof(operation), EXTENDED_GRAM, sums.start, sums.size
        )
        operation.header.has_low_parts, operation.weights = True, weights
        operation.positions = self.positions.start
        operation.column_count = self.column_count
        add_operation(data_pass, &operation, sizeof(operation))
        problem.executor.execute(data_pass)
        self.memory = Buffer(2 * self.pitch * self.pitch)
        self.entries = split_buffer(self.memory)
        if k == 1:
            self.add_gram(gram, 0, 0)
        for a in range(k):
            for b in range(a + 1, k):
                self.add_gram(gram, a, a)
                self.add_gram(gram, b, b)
                self.add_gram(gram, a, b)
                self.add_gram(gram, b, a)
                gram = advance_array(gram, gram_size)

    cdef void add_gram(self, ExtendedArray gram, Py_ssize_t a, Py_ssize_t b) noexcept:
        """Add a Gram matrix to the block of classes a and b; negated if they differ."""
        cdef Py_ssize_t i, j, row, column, k = self.problem.n_scores
        cdef Py_ssize_t size = self.column_count + 1
        cdef Extended entry
        for i in range(size):
            row = (i + 1) % size * k + a
            for j in range(size):
                column = (j + 1) % size * k + b
                entry = get_element(gram, min(i, j) * pad_size(size) + max(i, j))
                add_to_element(
                    self.entries,
                    row * self.pitch + column,
                    entry if a == b else negate(entry),
                )


cdef class ExtendedHessian(Hessian):
    """The whole Hessian from all rows. Damping is per row, so `assemble` reads X."""

    def __init__(self, Problem problem):
        Hessian.__init__(self, problem, 0, INFINITY)
        self.matrix = ExtendedMatrix(problem, range(problem.layout.dim))

    cdef update(self, const double* scores, Smoothing smoothing):
        self.problem.initialize(
            &self.operation, sizeof(self.operation), EXTENDED_WEIGHTS, NULL, 0
        )
        self.operation.scores, self.operation.smoothing = scores, smoothing
        self.operation.weights, self.is_current = self.weights.start, False

    cdef assemble(self, double damping):
        cdef DataPass data_pass
        if self.is_current and damping == self.operation.damping:
            return
        self.operation.damping, self.is_current, data_pass.count = damping, True, 0
        add_operation(&data_pass, &self.operation, sizeof(self.operation))
        self.matrix.compute_entries(&data_pass, self.weights.start)
