# `GradientBatchOperation`: the gradients at several sparse points, in one reading of X.
# The points take the place of classes in the product with the rows.

cdef enum:
    GATHER_SIZE = 256  # The values of a dense row that are copied at a time.


cdef struct BatchTile:
    const GradientBatchOperation* batch
    const MatrixView* matrix
    Py_ssize_t first, size
    double* scores
    double* scratch


cdef inline void score_dense_row(
    BatchTile* task, Dense* row, double* scores
) noexcept nogil:
    """Multiply it as a sparse row, over the points' columns."""
    cdef const GradientBatchOperation* batch = task.batch
    cdef const double* shift = batch.header.shift
    cdef Py_ssize_t j, c, start, k = batch.point_count
    cdef double[GATHER_SIZE] values
    cdef Csr64F64 gathered
    memset(scores, 0, k * sizeof(double))
    for start from 0 <= start < batch.column_count by GATHER_SIZE:
        gathered.values, gathered.indices = &values[0], batch.columns + start
        gathered.size = min(batch.column_count - start, <Py_ssize_t>GATHER_SIZE)
        for j in range(gathered.size):
            values[j] = row.values[gathered.indices[j]]
            if shift:
                values[j] -= shift[gathered.indices[j]]
        compute_row_products(
            &gathered, NULL, batch.points.coefficients, k, task.scratch
        )
        for c in range(k):
            scores[c] += task.scratch[c]


cdef void score_batch_tile(BatchTile* task, Row* _row_type) noexcept nogil:
    cdef const GradientBatchOperation* batch = task.batch
    cdef Py_ssize_t i, k = batch.point_count
    cdef double* scores
    cdef Row row
    for i in range(task.size):
        get_row(task.matrix, task.first + i, &row)
        scores = task.scores + i * k
        if Row in Dense:
            score_dense_row(task, &row, scores)
        else:
            compute_row_products(
                &row, batch.header.shift, batch.points.coefficients, k, scores
            )


cdef void write_batch_derivatives(
    const RiskPass* task,
    Py_ssize_t first,
    Py_ssize_t size,
    double* z,
    double* derivatives,
) noexcept nogil:
    cdef const GradientBatchOperation* batch = <GradientBatchOperation*>task.operation
    cdef const DatasetView* data_view = task.data_view
    cdef BatchTile tile = BatchTile(
        batch, &data_view.matrix, first, size, z, derivatives
    )
    cdef Py_ssize_t i, c, count, k = batch.point_count
    cdef vec weight, score, u
    dispatch_task(&tile, data_view.matrix.storage)
    for i in range(size):
        weight = splat(get_normalized_weight(data_view, first + i))
        for c from 0 <= c < k by LANES:
            count = count_lanes(c, k)
            score = load(z + i * k + c, LANES) + load(batch.points.intercept + c, LANES)
            u = compute_derivative(
                batch.header.loss, score, splat(data_view.targets[first + i]), weight
            )
            u = select_less(splat(0.0), weight, u, splat(0.0))
            if count == LANES:
                store(derivatives + i * k + c, u, LANES)
            else:
                store(derivatives + i * k + c, u, count)
