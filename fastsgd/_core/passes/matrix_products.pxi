# Register-blocked products of matrices of doubles, which the caller keeps in cache.

# Twelve accumulators hide the latency of two FMA units, and fit in AVX2's 16 registers.
cdef enum:
    QUAD = 4  # The dense rows that are multiplied together.
    MAX_DOT_GROUP = 3  # Vectors that a quad is multiplied with at once.
    MAX_UPDATE_GROUP = 6  # Rows that are updated at once, two vectors of each.


# Prefetches a rectangle of memory, a few cache lines for each register block.
cdef struct Prefetcher:
    const char* row
    Py_ssize_t offset, row_bytes, row_pitch, row_count
    Py_ssize_t lines_per_block


cdef inline void advance_prefetcher(Prefetcher* prefetcher) noexcept nogil:
    cdef Py_ssize_t line_count = prefetcher.lines_per_block, offset = prefetcher.offset
    while line_count and prefetcher.row_count > 0:
        prefetch(prefetcher.row + offset)
        line_count, offset = line_count - 1, offset + CACHE_LINE
        if offset >= prefetcher.row_bytes:
            prefetcher.row += prefetcher.row_pitch
            prefetcher.row_count, offset = prefetcher.row_count - 1, 0
    prefetcher.offset = offset


cdef inline Py_ssize_t divide_up(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b


cdef inline Py_ssize_t get_group_size(
    Py_ssize_t remaining, Py_ssize_t max_size
) noexcept nogil:
    """Return the size of the next group; the last two are balanced."""
    if remaining <= max_size:
        return remaining
    return max_size if remaining >= 2 * max_size else (remaining + 1) // 2


cdef inline void add_dot_block(
    const double* quad,
    Py_ssize_t quad_pitch,
    const double* vectors,
    Py_ssize_t pitch,
    Py_ssize_t width,
    double* out,
    Py_ssize_t out_pitch,
    Py_ssize_t group_size,
) noexcept nogil:
    cdef vec[QUAD * MAX_DOT_GROUP] sums
    cdef vec[MAX_DOT_GROUP] w
    cdef vec x
    cdef double[QUAD] dots
    cdef Py_ssize_t j, r, c
    for r in range(QUAD * group_size):
        sums[r] = splat(0.0)
    for j from 0 <= j < width by LANES:
        for c in range(group_size):
            w[c] = load(vectors + c * pitch + j, LANES)
        for r in range(QUAD):
            x = keep_in_register(load(quad + r * quad_pitch + j, LANES))
            for c in range(group_size):
                sums[c * QUAD + r] = madd(x, w[c], sums[c * QUAD + r])
    for c in range(group_size):
        reduce_four_sums(sums + c * QUAD, dots, 1)
        for r in range(QUAD):
            out[r * out_pitch + c] += dots[r]


cdef void add_quad_dots(
    const double* quad,
    Py_ssize_t quad_pitch,
    const double* vectors,
    Py_ssize_t pitch,
    Py_ssize_t width,
    double* out,
    Py_ssize_t k,
    Prefetcher* prefetcher,
) noexcept nogil:
    """Add quad·vectorsᵀ to `out`, which has k columns. Rows are padded with zeros."""
    cdef Py_ssize_t size, c = 0
    cdef const double* group
    while c < k:
        size, group = get_group_size(k - c, MAX_DOT_GROUP), vectors + c * pitch
        advance_prefetcher(prefetcher)
        if size == 3:
            add_dot_block(quad, quad_pitch, group, pitch, width, out + c, k, 3)
        else:
            add_dot_block(quad, quad_pitch, group, pitch, width, out + c, k, 2)
        c += size


# out += factorsᵀ·rows, where both have `depth` rows. `rows` and `out` are padded, and
# `rows` is readable for one more vector.
cdef struct RankUpdate:
    const double* factors
    Py_ssize_t factor_pitch
    const double* rows
    Py_ssize_t row_pitch
    double* out
    Py_ssize_t out_pitch
    Py_ssize_t depth, height, width


cdef inline void update_row_group(
    const RankUpdate* update,
    Py_ssize_t first,
    Py_ssize_t group_size,
    Prefetcher* prefetcher,
) noexcept nogil:
    cdef vec[2 * MAX_UPDATE_GROUP] sums
    cdef vec left, right, factor
    cdef Py_ssize_t j, c, _
    cdef const double* factors
    cdef const double* row
    cdef double* out
    for j from 0 <= j < update.width by 2 * LANES:
        advance_prefetcher(prefetcher)
        for c in range(group_size):
            sums[2 * c] = sums[2 * c + 1] = splat(0.0)
            prefetch(update.out + (first + c) * update.out_pitch + j + 2 * LANES)
        factors, row = update.factors + first, update.rows + j
        for _ in range(update.depth):
            left, right = load(row, LANES), load(row + LANES, LANES)
            for c in range(group_size):
                factor = splat(factors[c])
                sums[2 * c] = madd(factor, left, sums[2 * c])
                sums[2 * c + 1] = madd(factor, right, sums[2 * c + 1])
            factors, row = factors + update.factor_pitch, row + update.row_pitch
        for c in range(group_size):
            out = update.out + (first + c) * update.out_pitch + j
            store(out, load(out, LANES) + sums[2 * c], LANES)
            if LANES < MAX_LANES or j + LANES < update.width:
                store(out + LANES, load(out + LANES, LANES) + sums[2 * c + 1], LANES)


cdef void apply_rank_update(
    const RankUpdate* update, Prefetcher* prefetcher
) noexcept nogil:
    """Apply an update with a `height` of 3 or more."""
    cdef Py_ssize_t size, c = 0
    while c < update.height:
        size = get_group_size(update.height - c, MAX_UPDATE_GROUP)
        if size == 6:
            update_row_group(update, c, 6, prefetcher)
        elif size == 5:
            update_row_group(update, c, 5, prefetcher)
        elif size == 4:
            update_row_group(update, c, 4, prefetcher)
        else:
            update_row_group(update, c, 3, prefetcher)
        c += size
