# Products with a tile of consecutive rows, which stays in cache between them.
# Dense rows go four at a time, so that they share each load of the coefficients.
# With many score columns, blocks of them are first packed as shifted doubles.


cdef enum:
    MAX_TILE_ROWS = 128
    TILE_VALUES = 2048  # 16 kB of doubles, so that a tile stays in the L1 cache.
    # Two tiles of longer rows overflow the L2 cache. The hardware prefetches them well.
    MAX_PREFETCHED_ROW_BYTES = 16384
    MIN_PACKED_SCORES = 3  # With fewer score columns, packing costs more than it saves.
    # A block amortises the reductions and the stores of a register block.
    BLOCK_ROWS = 32
    BLOCK_COLUMNS = 256
    UPDATE_COLUMNS = TILE_VALUES // BLOCK_ROWS  # Packed at once, if transposed.
    PACKED_VECTORS = TILE_VALUES // LANES + 1


cdef struct Tile:
    const MatrixView* matrix
    const double* shift
    Py_ssize_t first, size
    # The next tile's values are prefetched evenly through this tile's arithmetic.
    const char* prefetch_address
    Py_ssize_t prefetch_stride


cdef inline Py_ssize_t get_tile_row_count(
    const MatrixView* matrix, Row* row, Py_ssize_t k
) noexcept nogil:
    cdef Py_ssize_t value_count = get_row_start(matrix, matrix.n_rows, row)
    cdef Py_ssize_t row_count = TILE_VALUES * matrix.n_rows // (value_count + 1)
    cdef Py_ssize_t unit = 8
    if Row in Dense:
        if k >= MIN_PACKED_SCORES:
            unit = BLOCK_ROWS
        elif matrix.dim * sizeof(row.values[0]) > MAX_PREFETCHED_ROW_BYTES:
            unit = max(<Py_ssize_t>QUAD, <Py_ssize_t>LANES)
    return max(unit, min(row_count & -unit, <Py_ssize_t>MAX_TILE_ROWS))


cdef inline Py_ssize_t count_chunk_lines(Dense* row) noexcept nogil:
    """Return the cache lines that one vector from each row of a quad amounts to."""
    return divide_up(QUAD * LANES * sizeof(row.values[0]), CACHE_LINE)


cdef inline void start_prefetch(
    Tile* tile, Py_ssize_t next_row, Py_ssize_t product_count, Row* _row_type
) noexcept nogil:
    """Spread the prefetch of the tile at `next_row` over `product_count` products."""
    cdef Row row
    cdef Py_ssize_t quad_bytes, prefetch_count
    if Row in Dense:
        get_row(tile.matrix, next_row, &row)
        quad_bytes = QUAD * row.size * sizeof(row.values[0])
        prefetch_count = get_last_chunk_start(row.size) // LANES + 1
        prefetch_count *= product_count * count_chunk_lines(&row)
        tile.prefetch_address = <const char*>row.values
        tile.prefetch_stride = (quad_bytes - 1) // prefetch_count + 1
        if quad_bytes > QUAD * MAX_PREFETCHED_ROW_BYTES:
            tile.prefetch_stride = 0


cdef inline void continue_prefetch(
    const char** prefetch_address, Py_ssize_t prefetch_stride, Dense* row
) noexcept nogil:
    cdef Py_ssize_t _
    for _ in range(count_chunk_lines(row)):
        prefetch(prefetch_address[0])
        prefetch_address[0] += prefetch_stride


cdef inline void get_quad_rows(Tile* tile, Py_ssize_t i, Dense* rows) noexcept nogil:
    # Past the tile's end, its last row is repeated.
    cdef Py_ssize_t r
    for r in range(QUAD):
        get_row(tile.matrix, tile.first + min(i + r, tile.size - 1), rows + r)


cdef inline void multiply_quad_chunk(
    Dense* rows,
    const double* shift,
    Py_ssize_t j,
    Py_ssize_t count,
    double* w,
    vec* terms,
    Py_ssize_t k,
    bint is_transposed,
) noexcept nogil:
    """Add x·w to `terms`, or if transposed, add `terms` times x to w."""
    cdef vec[QUAD] x
    cdef vec column
    cdef Py_ssize_t r, c, pitch = pad_size(rows[0].size)
    for r in range(QUAD):
        x[r] = load_shifted_chunk(rows + r, j, count, shift)
    for c in range(k):
        column = load(w + c * pitch + j, LANES)
        if is_transposed:
            for r in range(QUAD):
                column = madd(terms[c * QUAD + r], x[r], column)
            store(w + c * pitch + j, column, LANES)
        else:
            for r in range(QUAD):
                terms[c * QUAD + r] = madd(x[r], column, terms[c * QUAD + r])


cdef inline void multiply_quad(
    Tile* tile,
    Dense* rows,
    double* w,
    double* row_values,
    Py_ssize_t k,
    bint is_transposed,
) noexcept nogil:
    cdef vec[2 * QUAD] terms  # Partial sums, or if transposed, the rows' factors.
    cdef Py_ssize_t r, c, j, size = rows[0].size, last = get_last_chunk_start(size)
    cdef const double* shift = tile.shift
    cdef const char* prefetch_address = tile.prefetch_address
    cdef Py_ssize_t prefetch_stride = tile.prefetch_stride
    for c in range(k):
        for r in range(QUAD):
            terms[c * QUAD + r] = splat(row_values[r * k + c] if is_transposed else 0.0)
    for j from 0 <= j < last by LANES:
        continue_prefetch(&prefetch_address, prefetch_stride, rows)
        multiply_quad_chunk(rows, shift, j, LANES, w, terms, k, is_transposed)
    continue_prefetch(&prefetch_address, prefetch_stride, rows)
    multiply_quad_chunk(rows, shift, last, size - last, w, terms, k, is_transposed)
    tile.prefetch_address = prefetch_address
    if not is_transposed:
        for c in range(k):
            reduce_four_sums(terms + c * QUAD, row_values + c, k)


cdef inline void pack_rows(
    Tile* tile,
    Dense* row,
    Py_ssize_t first,
    Py_ssize_t row_count,
    Py_ssize_t column,
    Py_ssize_t width,
    double* packed,
) noexcept nogil:
    """Copy shifted values, with a padded pitch. Past the tile, its last row repeats."""
    cdef const double* shift = tile.shift + column if tile.shift else NULL
    cdef Py_ssize_t i, j, last = get_last_chunk_start(width), pitch = pad_size(width)
    for i in range(first, first + row_count):
        get_row(tile.matrix, tile.first + min(i, tile.size - 1), row)
        row.values += column
        for j from 0 <= j < last by LANES:
            store(packed + j, load_shifted_chunk(row, j, LANES, shift), LANES)
        store(packed + last, load_shifted_chunk(row, last, width - last, shift), LANES)
        for j from last + LANES <= j < pitch by LANES:
            store(packed + j, splat(0.0), LANES)
        packed += pitch


cdef inline Prefetcher plan_prefetch(
    Tile* tile, Dense* row, Py_ssize_t i, Py_ssize_t column, Py_ssize_t block_count
) noexcept nogil:
    """Spread the block after that at row i and `column` over `block_count` steps."""
    cdef Py_ssize_t dim = tile.matrix.dim, value_bytes = sizeof(row.values[0])
    cdef Prefetcher prefetcher
    i, column = i + tile.first, column + BLOCK_COLUMNS
    if column >= dim:
        i, column = i + BLOCK_ROWS, 0
    get_row(tile.matrix, i, row)
    prefetcher.row, prefetcher.offset = <const char*>(row.values + column), 0
    prefetcher.row_count = min(<Py_ssize_t>BLOCK_ROWS, tile.matrix.n_rows - i)
    prefetcher.row_pitch = dim * value_bytes
    prefetcher.row_bytes = min(<Py_ssize_t>BLOCK_COLUMNS, dim - column) * value_bytes
    if dim <= BLOCK_COLUMNS:  # The rows are adjacent.
        prefetcher.row_bytes *= prefetcher.row_count
        prefetcher.row_count = min(prefetcher.row_count, 1)
    prefetcher.lines_per_block = divide_up(
        prefetcher.row_count * divide_up(prefetcher.row_bytes, CACHE_LINE), block_count
    )
    return prefetcher


cdef void multiply_packed_tile(
    Tile* tile,
    Dense* _row_type,
    double* w,
    double* row_values,
    Py_ssize_t k,
    bint is_transposed,
) noexcept nogil:
    cdef vec[PACKED_VECTORS] buffer
    cdef double* packed = <double*>buffer
    cdef Py_ssize_t i, j, t, depth, width, block_count
    cdef Py_ssize_t dim = tile.matrix.dim, pitch = pad_size(dim)
    cdef Dense row
    cdef Prefetcher prefetcher
    cdef RankUpdate update = RankUpdate(NULL, k, packed, 0, NULL, pitch, 0, k, 0)
    if not is_transposed:
        memset(row_values, 0, divide_up(tile.size, QUAD) * QUAD * k * sizeof(double))
    for i from 0 <= i < tile.size by BLOCK_ROWS:
        depth = min(<Py_ssize_t>BLOCK_ROWS, tile.size - i)
        update.factors, update.depth = row_values + i * k, depth
        for j from 0 <= j < dim by BLOCK_COLUMNS:
            width = min(<Py_ssize_t>BLOCK_COLUMNS, dim - j)
            block_count = (
                divide_up(width, 2 * LANES) * divide_up(k, MAX_UPDATE_GROUP)
                if is_transposed
                else divide_up(depth, QUAD) * divide_up(k, MAX_DOT_GROUP)
            )
            prefetcher = plan_prefetch(tile, &row, i, j, block_count)
            if is_transposed:
                for t from j <= t < j + width by UPDATE_COLUMNS:
                    update.width = min(<Py_ssize_t>UPDATE_COLUMNS, dim - t)
                    update.out, update.row_pitch = w + t, pad_size(update.width)
                    pack_rows(tile, &row, i, depth, t, update.width, packed)
                    apply_rank_update(&update, &prefetcher)
                continue
            for t from i <= t < i + depth by QUAD:
                pack_rows(tile, &row, t, QUAD, j, width, packed)
                add_quad_dots(
                    packed,
                    pad_size(width),
                    w + j,
                    pitch,
                    width,
                    row_values + t * k,
                    k,
                    &prefetcher,
                )


cdef inline void multiply_tile(
    Tile* tile,
    Row* _row_type,
    double* w,
    double* row_values,
    Py_ssize_t k,
    bint is_transposed,
) noexcept nogil:
    """Write each row's k products with w, or add each row times its k factors to w.

    `row_values` holds whole quads, and factors past the tile's end are 0.
    """
    cdef Row[QUAD] rows
    cdef Py_ssize_t i
    if Row in Dense:
        if k >= MIN_PACKED_SCORES:
            multiply_packed_tile(tile, &rows[0], w, row_values, k, is_transposed)
            return
        for i from 0 <= i < tile.size by QUAD:
            get_quad_rows(tile, i, &rows[0])
            if k == 1:
                multiply_quad(tile, &rows[0], w, row_values + i, 1, is_transposed)
            else:
                multiply_quad(tile, &rows[0], w, row_values + 2 * i, 2, is_transposed)
    elif tile.shift:
        multiply_sparse_tile(
            tile, &rows[0], tile.shift, w, row_values, k, is_transposed
        )
    else:
        multiply_sparse_tile(tile, &rows[0], NULL, w, row_values, k, is_transposed)


cdef inline void multiply_sparse_tile(
    Tile* tile,
    Row* row,
    const double* shift,
    double* w,
    double* row_values,
    Py_ssize_t k,
    bint is_transposed,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(tile.size):
        get_row(tile.matrix, tile.first + i, row)
        if not is_transposed:
            compute_row_products(row, shift, w, k, row_values + i * k)
        elif k > 1 or row_values[i] != 0.0:
            add_row(row, shift, row_values + i * k, k, w)
