# One sweep of block coordinate descent on the Newton subproblem (coordinates.pxd).

cdef enum:
    MAX_SECULAR_ITERATIONS = 50  # Newton's method converges monotonically, in about 3.

# After a relative change this small, the next would be below rounding.
cdef double SECULAR_TOLERANCE = 1e-8


cdef inline void record_update(
    SweepStatistics* statistics,
    const CoordinateBlock* block,
    double gain,
    double violation,
    double norm,
) noexcept nogil:
    statistics.gain += gain
    statistics.norm_penalty += block.threshold * norm
    statistics.max_gain = max(statistics.max_gain, gain)
    if block.threshold or block.quadratic:
        statistics.max_relative_violation = max(
            statistics.max_relative_violation, violation / block.threshold
        )
        statistics.quadratic_gap += 0.5 * violation * violation / block.quadratic


cdef inline void compute_derivatives(
    Sweep* sweep,
    const CoordinateBlock* block,
    Py_ssize_t size,
    double* out,
    ColumnType* column_type,
) noexcept nogil:
    """Write the derivatives along a block of this size, without its norm's."""
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef Py_ssize_t a
    read_product(sweep, block.start, size, sweep.product, out, column_type)
    for a in range(size):
        out[a] += coordinates[a].gradient + block.quadratic * sweep.x[block.start + a]
        sweep.statistics.entry_count += coordinates[a].column.size


cdef inline bint update_coordinate(
    Sweep* sweep, const CoordinateBlock* block, ColumnType* column_type
) noexcept nogil:
    """Minimise along one coordinate, and return whether to keep it in the sweeps."""
    cdef const Coordinate* coordinate = &sweep.coordinates[block.start]
    cdef double x = sweep.x[block.start], threshold = block.threshold
    cdef double derivative, slack = INFINITY
    cdef double curvature = coordinate.column.curvature + block.quadratic
    cdef double inverse = 1.0 / curvature
    compute_derivatives(sweep, block, 1, &derivative, column_type)
    cdef double value = clamp(
        0.0,
        x - (derivative + threshold) * inverse,
        x - (derivative - threshold) * inverse,
    )
    value = clamp(value, coordinate.lower, coordinate.upper)
    cdef double step = value - x
    if step:
        sweep.x[block.start] = value
        update_product(&sweep.hessian, coordinate, 1, &step, sweep.product, column_type)
        record_update(
            &sweep.statistics,
            block,
            0.5 * curvature * step * step,
            curvature * abs(step),
            abs(value),
        )
        return True
    if x < coordinate.upper:
        slack = derivative + (threshold if x >= 0.0 else -threshold)
    if x > coordinate.lower:
        slack = min(slack, (threshold if x <= 0.0 else -threshold) - derivative)
    return 0.5 * slack * slack * inverse < sweep.shrinking_gain or slack <= 0.0


cdef double solve_secular_equation(
    const double* numerators,
    const double* eigenvalues,
    Py_ssize_t size,
    double threshold,
    double norm,
) noexcept nogil:
    """Return the norm with Σ (numerator / (eigenvalue·norm + threshold))² = 1.

    The sum's inverse square root is concave in the norm, which starts as a guess.
    """
    cdef Py_ssize_t j, _
    cdef vec eigenvalue, inverse, term, squares, slopes
    cdef double square, change
    for _ in range(MAX_SECULAR_ITERATIONS):
        squares = slopes = splat(0.0)
        for j from 0 <= j < size by LANES:
            eigenvalue = load(eigenvalues + j, LANES)
            inverse = splat(1.0) / madd(eigenvalue, splat(norm), splat(threshold))
            term = load(numerators + j, LANES) * inverse
            squares = madd(term, term, squares)
            slopes = madd(term * term, eigenvalue * inverse, slopes)
        square = reduce_sum(squares)
        change = square * (sqrt(square) - 1.0) / reduce_sum(slopes)
        norm = max(0.0, norm + change)
        if not abs(change) > SECULAR_TOLERANCE * norm:
            break
    return norm


cdef double compute_group_step(
    const Sweep* sweep, const CoordinateBlock* block, double norm, double* step
) noexcept nogil:
    """Minimise in the group's metric, and return the gain.

    `step` holds the derivatives at first. `norm` is that of the group's coefficients.
    """
    cdef Py_ssize_t a, size = block.size, pitch = pad_size(size)
    cdef const double* vectors = block.metric + 2 * pitch
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef double* x = step + pitch
    # These four are in the basis of the eigenvectors.
    cdef double* rotated_x = step + 2 * pitch
    cdef double* rotated_step = step + 3 * pitch
    cdef double* eigenvalues = step + 4 * pitch
    cdef double* numerators = step + 5 * pitch
    cdef double gain = 0.0, shrinkage = 0.0
    cdef bint is_rotated = block.has_eigenvectors
    memset(x, 0, (GROUP_SCRATCH_ROWS - 1) * pitch * sizeof(double))
    memcpy(x, sweep.x + block.start, size * sizeof(double))
    for a in range(size):
        rotated_x[a], rotated_step[a] = x[a], step[a]
        if is_rotated:
            rotated_x[a] = compute_dot(vectors + a * pitch, x, pitch)
            rotated_step[a] = compute_dot(vectors + a * pitch, step, pitch)
        eigenvalues[a] = sweep.metric_factor * block.metric[pitch + a] + block.quadratic
        numerators[a] = eigenvalues[a] * rotated_x[a] - rotated_step[a]
        # A member's bounds are 0 or infinite, and a bound makes the metric diagonal.
        numerators[a] = clamp(numerators[a], coordinates[a].lower, coordinates[a].upper)
    if compute_dot(numerators, numerators, pitch) <= block.threshold * block.threshold:
        shrinkage = INFINITY
    elif block.threshold:
        shrinkage = block.threshold / solve_secular_equation(
            numerators, eigenvalues, size, block.threshold, norm
        )
    memset(step, 0, pitch * sizeof(double))
    for a in range(size):
        if shrinkage == INFINITY or not (is_rotated or numerators[a]):
            rotated_step[a], step[a] = -rotated_x[a], -x[a]
        else:
            rotated_step[a] += shrinkage * rotated_x[a]
            rotated_step[a] /= -(eigenvalues[a] + shrinkage)
            if is_rotated:
                add_multiple(step, rotated_step[a], vectors + a * pitch, 0, pitch)
            else:
                step[a] = rotated_step[a]
        gain += 0.5 * eigenvalues[a] * rotated_step[a] * rotated_step[a]
    return gain


cdef bint update_group(
    Sweep* sweep, CoordinateBlock* block, ColumnType* column_type
) noexcept nogil:
    """Update one group, and return whether to keep it in the sweeps."""
    cdef const Coordinate* coordinates = sweep.coordinates + block.start
    cdef double* x = sweep.x + block.start
    cdef double* step = sweep.scratch
    cdef double norm = 0.0, violation = 0.0, trace = 0.0, value
    cdef Py_ssize_t a
    memset(step, 0, pad_size(block.size) * sizeof(double))
    compute_derivatives(sweep, block, block.size, step, column_type)
    for a in range(block.size):
        norm += x[a] * x[a]
        trace += coordinates[a].column.curvature
    norm = sqrt(norm)
    cdef double shrinkage = block.threshold / norm if norm else 0.0
    for a in range(block.size):
        value = -(step[a] + shrinkage * x[a])
        if x[a] == 0.0:
            value = clamp(value, coordinates[a].lower, coordinates[a].upper)
        violation += value * value
    violation = sqrt(violation) - (0.0 if norm else block.threshold)
    if violation <= 0.0:
        return (
            norm > 0.0
            or 0.5 * violation * violation * block.size < sweep.shrinking_gain * trace
        )
    if not block.is_metric_checked:
        update_metric(sweep, block, column_type)
    record_update(
        &sweep.statistics,
        block,
        compute_group_step(sweep, block, norm, step),
        violation,
        norm,
    )
    for a in range(block.size):
        value = clamp(x[a] + step[a], coordinates[a].lower, coordinates[a].upper)
        step[a], x[a] = value - x[a], value
    update_product(
        &sweep.hessian, coordinates, block.size, step, sweep.product, column_type
    )
    return True


cdef void update_blocks(Sweep* sweep, ColumnType* column_type) noexcept nogil:
    cdef Py_ssize_t* order = sweep.order
    cdef Py_ssize_t index
    cdef CoordinateBlock* block
    cdef bint is_kept
    while (
        sweep.position < sweep.stop and sweep.statistics.entry_count < sweep.entry_limit
    ):
        index = order[sweep.position]
        block = &sweep.blocks[index]
        if block.size == 1:
            is_kept = update_coordinate(sweep, block, column_type)
        else:
            is_kept = update_group(sweep, block, column_type)
        if is_kept:
            order[sweep.position] = order[sweep.kept_stop]
            order[sweep.kept_stop] = index
            sweep.kept_stop += 1
        sweep.position += 1


cdef void run_sweep(Sweep* sweep) noexcept nogil:
    if sweep.hessian.storage == GRAM_COLUMNS:
        update_blocks(sweep, <DenseF64*>NULL)
    elif sweep.hessian.storage == DENSE_COLUMNS:
        update_blocks(sweep, <DenseF32*>NULL)
    else:
        update_blocks(sweep, <Csr32F32*>NULL)


cdef CoordinateKernels coordinate_kernels = CoordinateKernels(
    run_sweep,
    add_column,
    rescale_column,
    multiply_elements,
    copy_columns,
    write_hessian_weights,
)
