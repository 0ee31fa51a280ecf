# Copy columns of X for coordinate descent: shifted, scaled and rounded to float32.

cdef enum:
    COPY_TILE_ROWS = 16  # They fill one cache line of a dense column.

# Only a row of negligible weight can exceed this multiple of its column's scale.
cdef double MAX_COPIED_VALUE = 1e30


cdef inline float round_entry(double value) noexcept nogil:
    return <float>clamp(value, -MAX_COPIED_VALUE, MAX_COPIED_VALUE)


cdef void write_columns(ColumnCopy* task, Row* _row_type) noexcept nogil:
    cdef const DatasetView* data_view = task.block.data_view
    cdef const MatrixView* matrix = &data_view.matrix
    cdef int* missing_counts = task.missing_counts
    cdef Py_ssize_t i, j, t, first, index, stop = task.block.stop
    cdef double shift, factor
    cdef Column* column
    cdef Row row
    if Row in Dense:
        for first from task.block.start <= first < stop by COPY_TILE_ROWS:
            get_row(matrix, first, &row)
            for t in range(task.selected_count):
                j = task.selected[t]
                column = &task.columns[j]
                shift, factor = task.shift[j] if task.shift else 0.0, 1.0 / column.scale
                for i in range(first, min(first + COPY_TILE_ROWS, stop)):
                    (<float*>column.values)[i] = round_entry(
                        (row.values[(i - first) * row.size + j] - shift) * factor
                    )
    else:
        # One loop over all rows' entries, since most belong to other columns.
        i = task.block.start
        get_row(matrix, i, &row)
        first = get_row_start(matrix, i, &row)
        for t in range(get_row_start(matrix, stop, &row) - first):
            j = row.indices[t]
            if not missing_counts[j]:
                continue
            while get_row_start(matrix, i + 1, &row) <= first + t:
                i += 1
            if get_relative_weight(data_view, i):  # As in the columns' stored counts.
                column = &task.columns[j]
                index = column.size - missing_counts[j]
                missing_counts[j] -= 1
                column.rows[index] = <int>i
                (<float*>column.values)[index] = round_entry(
                    get_entry(&row, t, task.shift) / column.scale
                )


cdef void copy_columns(ColumnCopy* task) noexcept nogil:
    dispatch_task(task, task.block.data_view.matrix.storage)
