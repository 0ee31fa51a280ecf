# Centre a row for the filter, and keep each column's unit at its largest magnitude.

# The validation gate. A value is outside it beyond GATE + INITIAL_GATE / n² times the
# largest of its column's n earlier values. In a least-squares fit, such a row would
# outweigh hundreds of others for ever.
cdef double GATE = 16.0
cdef double INITIAL_GATE = 1e4
# Each value outside the gate widens it, so a lasting change by 10⁶ costs 8 rows.
cdef double GATE_GROWTH = 4.0
# VALUE_COUNT is stored in one byte. Its excess over MAX_VALUE_COUNT is the number of
# times that the gate has grown since the unit last changed.
cdef double MAX_VALUE_COUNT = 100.0
cdef double MAX_WIDENED_COUNT = 127.0  # The gate is then open.


cdef bint reserve_entries(Filter* state, Py_ssize_t size) noexcept nogil:
    """Return False if there is no memory for this many entries."""
    cdef Entries* entries = &state.entries
    if size <= entries.capacity:
        return True
    size = pad_size(2 * size)
    cdef size_t estimate_size = state.n_scores * sizeof(Estimates) // LANES
    cdef char* memory = <char*>calloc(size + LANES, 4 * sizeof(double) + estimate_size)
    if not memory:
        return False
    free(entries.memory)
    entries.capacity, entries.memory = size, memory
    entries.columns = <int64_t*>(memory + -<size_t>memory % sizeof(vec))
    entries.flagged_starts = entries.columns + size
    entries.raw_values = <double*>entries.flagged_starts + size
    entries.values = entries.raw_values + size
    entries.estimates = <Estimates*>(entries.values + size)
    memcpy(
        entries.columns,
        entries.permanent_columns,
        entries.permanent_count * sizeof(int64_t),
    )
    return True


cdef inline bint gather_entries(Filter* state, Row* row) noexcept nogil:
    """Write the centred row, or return False if there is no memory for it."""
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t i, j, slot, size = entries.permanent_count
    if not reserve_entries(state, size + row.size + LANES):
        return False
    cdef double* values = entries.raw_values
    cdef int64_t* columns = entries.columns
    cdef bint has_centers = size > 1
    values[size - 1] = state.fit_intercept
    if Row in Dense and size > row.size:
        for i in range(row.size):
            values[i] = row.values[i] - entries.centers[i]
    else:
        for i in range(size - 1):
            values[i] = -entries.centers[i]
        for i in range(row.size):
            if Row in Dense:
                j = i
            else:
                j = row.indices[i]
            slot = <Py_ssize_t>get_record(state, j)[SLOT] if has_centers else 0
            if slot:
                values[slot - 1] += row.values[i]
            else:
                columns[size], values[size] = j, row.values[i]
                size += row.values[i] != 0
    entries.size = size
    for i in range(size, size + LANES - 1):
        columns[i], values[i] = state.dim, 0.0
    return True


cdef inline vec gather_units(const Filter* state, lane_offsets records) noexcept nogil:
    cdef vec unit = gather(state.records + UNIT, records)
    return select_less(splat(0.0), unit, unit, splat(1.0))


cdef bint normalize_entries(Filter* state) noexcept nogil:
    """Write the normalized values, and return whether a column needs `update_units`."""
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t i, flagged_count = 0
    cdef lane_offsets records
    cdef vec raw, value, count, two = splat(2.0), min_count = splat(MAX_VALUE_COUNT)
    for i from 0 <= i < entries.size by LANES:
        records = make_offsets(entries.columns + i, state.record_size)
        count = gather(state.records + VALUE_COUNT, records)
        raw = load(entries.raw_values + i, LANES)
        value = raw * gather_units(state, records)
        store(entries.values + i, value, LANES)
        min_count = vec_min(min_count, count)
        entries.flagged_starts[flagged_count] = i
        flagged_count += any_less(
            select_less(count, two, splat(0.0), splat(1.0)),
            vec_abs(select_less(count, two, raw, value)),
        )
    entries.has_uncounted_value = any_less(min_count, splat(MAX_VALUE_COUNT))
    entries.flagged_count = flagged_count
    return flagged_count > 0


cdef inline Py_ssize_t get_flagged_entry(
    const Entries* entries, size_t index
) noexcept nogil:
    return entries.flagged_starts[index // LANES] + index % LANES


cdef void count_values(Filter* state) noexcept nogil:
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t i, size = entries.size if entries.has_uncounted_value else 0
    cdef lane_offsets records
    cdef vec count, magnitude, increment, zero = splat(0.0)
    for i from 0 <= i < size by LANES:
        records = make_offsets(entries.columns + i, state.record_size)
        count = gather(state.records + VALUE_COUNT, records)
        magnitude = vec_abs(load(entries.raw_values + i, LANES))
        increment = select_less(count, splat(MAX_VALUE_COUNT), splat(1.0), zero)
        increment = select_less(magnitude, splat(MIN_NORMAL), zero, increment)
        scatter_add(state.records + VALUE_COUNT, records, increment)


cdef void reset_column(Filter* state, Py_ssize_t j, double unit) noexcept nogil:
    cdef FilterStatistics* statistics = &state.statistics
    cdef double* record = get_record(state, j)
    cdef Py_ssize_t c
    # A column that first occurs at step t is in about 1/t of the inherited rows.
    cdef double precision = statistics.inherited_precision / (statistics.steps + 1.0)
    if not record[UNIT] and not record[SLOT]:
        state.touched_columns[state.touched_count] = j
        state.touched_count += 1
    record[UNIT], record[VALUE_COUNT] = unit, 0.0
    for c in range(state.n_scores):
        memset(get_block(state, j, c), 0, BLOCK_SIZE * sizeof(double))
        get_block(state, j, c)[PRECISION] = precision
        if state.covariance:
            reset_covariance(state, j, c, precision)


cdef void shrink_unit(Filter* state, Py_ssize_t j, double ratio) noexcept nogil:
    """Divide a column's unit by `ratio`, which also strengthens its prior."""
    cdef double* block
    cdef Py_ssize_t c, e
    cdef double* record = get_record(state, j)
    record[UNIT] /= ratio
    record[VALUE_COUNT] = min(record[VALUE_COUNT], MAX_VALUE_COUNT)
    for c in range(state.n_scores):
        block = get_block(state, j, c)
        block[PRECISION] /= ratio * ratio
        for e in range(EXPERT_COUNT):
            block[EXPERTS + e] *= ratio if state.covariance else 1.0 / ratio
        if state.covariance:
            state.applied_l2[c * state.width + j] /= ratio * ratio
            scale_covariance(state, j, c, ratio)
            synchronize_prior(state, j, c)


cdef double compute_gate(double count) noexcept nogil:
    if not 0.0 < count < MAX_WIDENED_COUNT:
        return INFINITY
    return (GATE + INITIAL_GATE / (count * count)) * GATE_GROWTH ** max(
        0.0, count - MAX_VALUE_COUNT
    )


cdef bint apply_gate(Filter* state) noexcept nogil:
    """Return whether the row is inside the gate; if it is not, widen the gate."""
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t index, i
    cdef double* count
    cdef double gate
    cdef bint is_inside = True
    for index in range(entries.flagged_count * LANES):
        i = get_flagged_entry(entries, index)
        count = get_record(state, entries.columns[i]) + VALUE_COUNT
        if fabs(entries.raw_values[i]) * MIN_NORMAL > 1.0:
            is_inside = False
        elif fabs(entries.values[i]) > GATE:
            gate = compute_gate(count[0])
            if fabs(entries.values[i]) > gate:
                is_inside, count[0] = False, max(count[0], MAX_VALUE_COUNT)
                while compute_gate(count[0]) < 2.0 * gate:
                    count[0] += 1.0
    return is_inside


cdef bint update_units(Filter* state) noexcept nogil:
    """Fit the units to the row, and return whether it has to be scored again."""
    cdef Entries* entries = &state.entries
    cdef Py_ssize_t index, i, j
    cdef const double* record
    cdef double magnitude, ratio
    # Otherwise a new indicator, the commonest case, keeps its unit and its prior.
    cdef bint reset_has_effect = (
        state.covariance != NULL or state.statistics.inherited_precision > 0.0
    )
    cdef bint has_changed = False
    for index in range(entries.flagged_count * LANES):
        i = get_flagged_entry(entries, index)
        j, magnitude = entries.columns[i], fabs(entries.raw_values[i])
        record = get_record(state, j)
        ratio = magnitude * record[UNIT]
        if magnitude < MIN_NORMAL or j == state.dim:
            continue
        # A first value is tested against the gate of the second. The last case is a
        # change of scale too large to convert the column's state.
        if (
            not record[UNIT]
            or record[VALUE_COUNT] == 1.0 and ratio * INITIAL_GATE < 1.0
            or ratio > INITIAL_GATE + GATE
        ):
            has_changed |= reset_has_effect or record[UNIT] != 0.0 or magnitude != 1.0
            reset_column(state, j, 1.0 / magnitude)
        elif ratio > 1.0:
            has_changed = True
            shrink_unit(state, j, ratio)
    return has_changed
