# The weighted moments of each column.

# A class with less than this fraction of a row's mean curvature is sampled, in one row
# per period. A confident row has mostly such classes.
cdef double MINOR_TERM_FRACTION = 0.5

cdef enum:
    MINOR_TERM_PERIOD = 7  # A prime, which periodic rows are unlikely to share.


cdef struct ColumnScan:
    const DatasetView* data_view
    Py_ssize_t start, stop
    const double* shift
    # If given, k per row. Each class then has moments of its own, laid out as the
    # coefficients are, and weighted by the diagonal of each row's Hessian.
    const double* hessian_weights
    double* sums
    double* squares
    # How many sparse rows store each column; with Hessian weights, each class's weight.
    double* totals


cdef inline double compute_hessian_trace(
    const double* hessian_weights, Py_ssize_t k
) noexcept nogil:
    """Return the trace of a row's Hessian in its scores."""
    cdef Py_ssize_t c
    cdef double square = 0.0
    if k == 1:
        return hessian_weights[0]
    for c in range(k):
        square += hessian_weights[c] * hessian_weights[c]
    return max(0.0, 1.0 - square) if square else 0.0


cdef inline void add_moment_chunk(
    vec x, double weight, double* sums, double* squares
) noexcept nogil:
    cdef vec term = splat(weight) * x
    store(sums, load(sums, LANES) + term, LANES)
    store(squares, madd(term, x, load(squares, LANES)), LANES)


cdef inline void add_row_moments(
    ColumnScan* task, Row* row, double weight, Py_ssize_t c, Py_ssize_t k
) noexcept nogil:
    cdef Py_ssize_t j, index, last = get_last_chunk_start(row.size)
    cdef const double* shift = task.shift
    cdef double value
    cdef vec x
    if Row in Dense:
        c *= pad_size(row.size)
    cdef double* sums = task.sums + c
    cdef double* squares = task.squares + c
    if Row in Dense:
        for j from 0 <= j < last by LANES:
            prefetch_ahead(row, j)
            x = load_shifted_chunk(row, j, LANES, shift)
            add_moment_chunk(x, weight, sums + j, squares + j)
        x = load_shifted_chunk(row, last, row.size - last, shift)
        add_moment_chunk(x, weight, sums + last, squares + last)
    else:
        for j in range(row.size):
            index, value = row.indices[j] * k, get_entry(row, j, shift)
            if shift or task.hessian_weights:  # Otherwise no mean is needed.
                sums[index] += weight * value
            squares[index] += weight * value * value
            if not task.hessian_weights:
                task.totals[index] += 1.0


cdef void scan_columns(ColumnScan* task, Row* _row_type) noexcept nogil:
    cdef Row row
    cdef Py_ssize_t i, c, k = task.data_view.n_scores if task.hessian_weights else 1
    cdef double weight, row_weight, curvature, min_curvature = 0.0
    cdef bint is_sampled
    for i in range(task.start, task.stop):
        row_weight = weight = get_relative_weight(task.data_view, i)
        get_row(&task.data_view.matrix, i, &row)
        if k > 1:
            min_curvature = compute_hessian_trace(task.hessian_weights + i * k, k)
            min_curvature *= MINOR_TERM_FRACTION / k
        for c in range(k if row_weight else 0):
            if task.hessian_weights:
                curvature = task.hessian_weights[i * k + c]
                curvature *= 1.0 - curvature if k > 1 else 1.0
                if curvature < min_curvature:
                    is_sampled = (i + c) % MINOR_TERM_PERIOD == 0
                    curvature *= MINOR_TERM_PERIOD * is_sampled
                weight = row_weight * curvature
                task.totals[c] += weight
            if weight:
                add_row_moments(task, &row, weight, c, k)


def compute_column_squares(Dataset dataset, blocks):
    """Return Σ s·x² for each column, with s of mean 1."""
    cdef Py_ssize_t d = dataset.view.matrix.dim
    cdef Buffer sums = Buffer(pad_size(d)), squares = Buffer(pad_size(d))
    cdef Buffer stored_counts = Buffer(d)
    cdef ColumnScan task = ColumnScan(
        &dataset.view, 0, 0, NULL, NULL, sums.start, squares.start, stored_counts.start
    )
    for task.start, task.stop in blocks:
        with nogil:
            dispatch_task(&task, task.data_view.matrix.storage)
    return squares.array()[:d]
