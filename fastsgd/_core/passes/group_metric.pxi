# The metric M of a group's update, which approximates its block of the Hessian.
#
# `CoordinateBlock.metric` holds padded rows: the curvatures when M was computed, M's
# eigenvalues, and its eigenvectors unless it is diagonal. An update descends while M
# exceeds half of the block, so M outlasts small changes of the Hessian.

cdef enum:
    MAX_JACOBI_SWEEPS = 30  # Convergence is quadratic, and takes about 6.
    POWER_ITERATIONS = 8  # They reach half of the largest eigenvalue, with a margin.

# M is recomputed once a curvature has changed by this factor.
cdef double MAX_CURVATURE_DRIFT = 1.25
# Relative to the diagonal; it exceeds the rounding error of collinear columns.
cdef double METRIC_RIDGE = 1e-9
# Rows with a smaller cosine are orthogonal to within the rounding of their product.
cdef double MAX_JACOBI_COSINE = 1e-14


cdef inline void update_metric(
    Sweep* sweep, CoordinateBlock* block, ColumnType* column_type
) noexcept nogil:
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef Py_ssize_t a
    cdef double ratio
    cdef bint is_current = True
    block.is_metric_checked = True
    for a in range(block.size):
        ratio = block.metric[a] / coordinates[a].column.curvature
        is_current &= 1.0 / MAX_CURVATURE_DRIFT < ratio < MAX_CURVATURE_DRIFT
    if is_current:
        return
    for a in range(block.size):
        block.metric[a] = coordinates[a].column.curvature
    if block.has_eigenvectors:
        write_correlations(sweep, block, column_type)
        decompose_correlations(block.metric, block.size)
    else:
        bound_by_diagonal(sweep, block, column_type)


cdef void write_correlations(
    Sweep* sweep, const CoordinateBlock* block, ColumnType* column_type
) noexcept nogil:
    """Write the upper part of the block, scaled to a unit diagonal, for M's vectors."""
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef Py_ssize_t a, b, pitch = pad_size(block.size)
    cdef double* scales = block.metric + pitch
    cdef double* matrix = block.metric + 2 * pitch
    cdef double* row
    cdef double* product = sweep.zero_product
    memset(matrix, 0, block.size * pitch * sizeof(double))
    for a in range(block.size):
        scales[a] = 1.0 / sqrt(block.metric[a])
        matrix[a * pitch + a] = 1.0 + METRIC_RIDGE
    for a in range(block.size - 1):
        row, b = matrix + a * pitch, a + 1
        add_column(&sweep.hessian, &coordinates[a], scales[a], product)
        read_product(
            sweep, block.start + b, block.size - b, product, row + b, column_type
        )
        for b in range(a + 1, block.size):
            row[b] *= scales[b]
            sweep.statistics.entry_count += coordinates[b].column.size
        clear_product(sweep, coordinates[a].column)


cdef void clear_product(Sweep* sweep, const Column* column) noexcept nogil:
    """Clear the entries of `zero_product` that adding this column has written."""
    cdef Py_ssize_t i
    if sweep.hessian.storage != SPARSE_COLUMNS:
        memset(sweep.zero_product, 0, sweep.hessian.product_size * sizeof(double))
        return
    for i in range(column.size):
        sweep.zero_product[column.rows[i]] = 0.0
    sweep.zero_product[sweep.hessian.mean_index] = 0.0


cdef void decompose_correlations(double* metric, Py_ssize_t size) noexcept nogil:
    """Find M's eigenvectors by one-sided Jacobi rotations of its Cholesky factor.

    Small eigenvalues are accurate however the columns are scaled (Demmel and Veselić,
    "Jacobi's method is more accurate than QR", SIAM J. Matrix Anal. Appl. 13(4), 1992).
    """
    cdef Py_ssize_t a, b, _, pitch = pad_size(size)
    cdef double* eigenvalues = metric + pitch
    cdef double* factor = metric + 2 * pitch
    cdef double* row
    cdef double inverse
    cdef bint has_rotated
    for a in range(size):
        row = factor + a * pitch
        # A pivot is at least the ridge, unless centring has cancelled the column.
        row[a] = max(row[a], METRIC_RIDGE)
        inverse = 1.0 / sqrt(row[a])
        for b in range(a, size):
            row[b] = clamp(row[b] * inverse, -1.0, 1.0) if b > a else sqrt(row[a])
        for b in range(a + 1, size):
            add_multiple(factor + b * pitch, -row[b], row, 0, pitch)
        for b in range(size):
            row[b] = row[b] * sqrt(metric[b]) if b >= a else 0.0
    for _ in range(MAX_JACOBI_SWEEPS):
        has_rotated = False
        # Pairs at one distance rarely share a row, so their latencies overlap.
        for b in range(1, size):
            for a in range(size - b):
                row = factor + a * pitch
                has_rotated |= orthogonalize_rows(row, row + b * pitch, pitch)
        if not has_rotated:
            break
    for a in range(size):
        row = factor + a * pitch
        eigenvalues[a] = compute_dot(row, row, pitch)
        inverse = 1.0 / sqrt(eigenvalues[a])
        for b in range(size):
            row[b] *= inverse


cdef inline bint orthogonalize_rows(
    double* first, double* second, Py_ssize_t size
) noexcept nogil:
    """Rotate two rows until they are orthogonal; return False if they already are."""
    cdef double first_square = compute_dot(first, first, size)
    cdef double second_square = compute_dot(second, second, size)
    cdef double product = compute_dot(first, second, size)
    cdef Py_ssize_t j
    cdef vec a, b
    if not abs(product) > MAX_JACOBI_COSINE * sqrt(first_square) * sqrt(second_square):
        return False
    cdef double cotangent = (second_square - first_square) / (2 * product)
    cdef double tangent = 1.0 / (abs(cotangent) + sqrt(1.0 + cotangent * cotangent))
    tangent = tangent if cotangent > 0.0 else -tangent
    cdef vec cosine = splat(1.0 / sqrt(1.0 + tangent * tangent))
    for j from 0 <= j < size by LANES:
        a, b = load(first + j, LANES), load(second + j, LANES)
        store(first + j, cosine * madd(splat(-tangent), b, a), LANES)
        store(second + j, cosine * madd(splat(tangent), a, b), LANES)
    return True


cdef void bound_by_diagonal(
    Sweep* sweep, const CoordinateBlock* block, ColumnType* column_type
) noexcept nogil:
    """Set M to the diagonal, times the largest eigenvalue of the correlations."""
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef double* vector = block.metric + pad_size(block.size)
    cdef double square, norm = 1.0
    cdef Py_ssize_t a, _
    for a in range(block.size):
        vector[a] = generate_start_entry(a)
    for _ in range(POWER_ITERATIONS):
        square = 0.0
        for a in range(block.size):
            vector[a] /= norm * sqrt(block.metric[a])
            add_column(&sweep.hessian, &coordinates[a], vector[a], sweep.zero_product)
        read_product(
            sweep, block.start, block.size, sweep.zero_product, vector, column_type
        )
        for a in range(block.size):
            vector[a] /= sqrt(block.metric[a])
            square += vector[a] * vector[a]
            sweep.statistics.entry_count += 2 * coordinates[a].column.size
        norm = sqrt(square) or 1.0
        memset(sweep.zero_product, 0, sweep.hessian.product_size * sizeof(double))
    for a in range(block.size):
        vector[a] = max(norm, 1.0) * block.metric[a]
