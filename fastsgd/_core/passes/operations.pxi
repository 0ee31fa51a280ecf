# Evaluate one operation on one block of rows.


cdef Py_ssize_t get_scratch_size(Py_ssize_t k) noexcept nogil:
    """Return the length of `Block.scratch`, Gram matrices aside."""
    return 2 * get_tile_buffer_size(k) + 2 * MAX_LANES * k


cdef void sum_tiles(
    const Operation* operation,
    const Block* block,
    TileTerms terms,
    Point point,
    Point point_low,
    double* sums,
    bint needs_gradient,
) noexcept nogil:
    cdef RiskPass task = make_risk_pass(block.data_view, block.scratch)
    task.start, task.stop, task.shift = block.start, block.stop, operation.shift
    task.point, task.point_low = point, point_low
    task.operation, task.sums, task.terms = operation, sums, terms
    task.is_extended, task.low_offset = operation.is_extended, operation.sum_count // 2
    if needs_gradient:
        sums += SCALAR_COUNT
        task.gradient = Point(sums, sums + operation.coefficient_count)
    dispatch_task(&task, block.data_view.matrix.storage)


cdef void sum_column_moments(
    const Operation* operation, const Block* block, const double* weights, double* sums
) noexcept nogil:
    """Add each column's sum of squares, its sum, and `ColumnScan.totals`."""
    cdef Py_ssize_t pitch = pad_size(block.data_view.matrix.dim)
    if weights:
        pitch = operation.coefficient_count
    cdef ColumnScan task = ColumnScan(
        block.data_view,
        block.start,
        block.stop,
        operation.shift,
        weights,
        sums + pitch,
        sums,
        sums + 2 * pitch,
    )
    dispatch_task(&task, block.data_view.matrix.storage)


cdef void move_scores(
    const LineSearchOperation* search, const Block* block
) noexcept nogil:
    cdef Py_ssize_t i, count, k = block.data_view.n_scores
    cdef vec z, step
    for i from block.start * k <= i < block.stop * k by LANES:
        count = count_lanes(i, block.stop * k)
        z, step = load(search.scores + i, count), load(search.trial_scores + i, count)
        step -= splat(0.0) if search.is_difference else z
        store(search.scores_out + i, madd(splat(search.step_length), step, z), count)


cdef void evaluate_block(
    const Operation* operation, const Block* block, double* sums
) noexcept nogil:
    """Add a block's part to `sums`, which start at 0."""
    cdef const AnyOperation* typed = <const AnyOperation*>operation
    cdef OperationKind kind = operation.kind
    cdef bint is_scalar = block.data_view.n_scores == 1
    cdef Point absent = Point(NULL, NULL)
    cdef TileTerms terms
    cdef RowNormScan norm_scan
    cdef SignScan sign_scan
    cdef DatasetView batch_view
    cdef Block batch_block
    if kind == RISK:
        terms = sum_scalar_terms if is_scalar else select_softmax_terms(&typed.risk)
        sum_tiles(
            operation,
            block,
            terms,
            typed.risk.point,
            typed.risk.point_low,
            sums,
            typed.risk.needs_gradient,
        )
    elif kind == LINE_SEARCH and typed.line_search.scores_out:
        move_scores(&typed.line_search, block)
    elif kind == LINE_SEARCH:
        terms = sum_scalar_line_terms if is_scalar else sum_softmax_line_terms
        sum_tiles(operation, block, terms, absent, absent, sums, False)
    elif kind == COLUMN_MOMENTS:
        sum_column_moments(operation, block, NULL, sums)
    elif kind == SIGN_COUNTS:
        sign_scan = SignScan(operation, block, sums)
        dispatch_task(&sign_scan, block.data_view.matrix.storage)
    elif kind == ROW_NORMS:
        norm_scan = RowNormScan(&typed.row_norms, block)
        dispatch_task(&norm_scan, block.data_view.matrix.storage)
    elif kind == HESSIAN:
        sum_hessian(&typed.hessian, block[0], sums)
    elif kind == HESSIAN_DIAGONAL:
        write_hessian_weights(&typed.hessian, block, sums)
        sum_column_moments(operation, block, typed.hessian.weights, sums + SCALAR_COUNT)
    elif kind == HESSIAN_PRODUCT:
        sum_tiles(
            operation,
            block,
            apply_row_hessians,
            typed.product.vector,
            absent,
            sums,
            True,
        )
    elif kind == EXTENDED_WEIGHTS:
        write_extended_weights(&typed.extended_weights, block)
    elif kind == EXTENDED_GRAM:
        sum_extended_grams(&typed.extended_gram, block, sums)
    elif kind == DIRECTION:
        sum_tiles(
            operation,
            block,
            sum_direction_terms,
            typed.direction.direction,
            absent,
            sums,
            False,
        )
    elif kind == MAX_SCORE:
        sums[0] = find_max_score(&typed.max_score, block)
    elif kind == GRADIENT_BATCH:
        batch_view, batch_block = block.data_view[0], block[0]
        batch_view.n_scores = typed.batch.point_count
        batch_block.data_view = &batch_view
        sum_tiles(
            operation, &batch_block, write_batch_derivatives, absent, absent, sums, True
        )
