# Products with the columns of the Hessian of coordinate descent (coordinates.pxd).
# The row type selects the storage: DenseF64 stands for a column of a Gram matrix.

ctypedef fused ColumnType:
    DenseF64
    DenseF32
    Csr32F32


cdef enum:
    MAX_DENSE_WIDTH = 4  # Dense columns that share the loads and stores of `product`.


cdef void rescale_column(
    const HessianView* hessian, Column* column, const double* factors
) noexcept nogil:
    """Multiply the rows of a column of X by `factors`; set its mean and curvature."""
    cdef float* values = <float*>column.values
    cdef const int* indices = column.rows
    cdef const double* row_scales = hessian.row_scales
    cdef vec x, sums = splat(0.0), squares = splat(0.0)
    cdef vec other_sums = sums, other_squares = squares
    cdef double[SPARSE_UNROLL] terms, products
    cdef double total = 0.0, square = 0.0
    cdef Py_ssize_t i, t
    if hessian.storage == DENSE_COLUMNS:
        for i from 0 <= i < column.size by LANES:
            x = load_floats(values + i, LANES) * load(factors + i, LANES)
            store_floats(values + i, x)
            x = load_floats(values + i, LANES)
            sums, other_sums = other_sums, madd(x, load(row_scales + i, LANES), sums)
            squares, other_squares = other_squares, madd(x, x, squares)
        total = reduce_sum(sums + other_sums)
        square = reduce_sum(squares + other_squares)
    else:
        for i from 0 <= i < column.size by SPARSE_UNROLL:
            for t in range(SPARSE_UNROLL):
                values[i + t] = <float>(values[i + t] * factors[indices[i + t]])
                terms[t] = values[i + t] * row_scales[indices[i + t]]
                products[t] = <double>values[i + t] * values[i + t]
            total += (terms[0] + terms[1]) + (terms[2] + terms[3])
            square += (products[0] + products[1]) + (products[2] + products[3])
    total *= hessian.has_intercept
    column.mean = column.scale * total
    cdef double unit = hessian.weight_sum * column.scale * column.scale
    column.curvature = floor_curvature(unit * (square - total * total), unit * square)


cdef inline void multiply_dense_columns(
    const Coordinate* coordinates, Py_ssize_t width, const double* product, double* out
) noexcept nogil:
    cdef vec[2 * MAX_DENSE_WIDTH] sums
    cdef (const float*)[MAX_DENSE_WIDTH] values
    # Enough accumulators to hide the latency of a multiply-add.
    cdef Py_ssize_t i, a, t, depth = 2 if width == MAX_DENSE_WIDTH else 4
    cdef vec x, entries
    for a in range(width):
        values[a] = <const float*>coordinates[a].column.values
    for a in range(width * depth):
        sums[a] = splat(0.0)
    for i from 0 <= i < coordinates.column.size by depth * LANES:
        for t in range(depth):
            x = load(product + i + t * LANES, LANES)
            for a in range(width):
                entries = load_floats(values[a] + i + t * LANES, LANES)
                sums[t * width + a] = madd(entries, x, sums[t * width + a])
    for a in range(width):
        for t in range(1, depth):
            sums[a] += sums[t * width + a]
        out[a] = reduce_sum(sums[a])


cdef inline void add_dense_columns(
    const Coordinate* coordinates,
    Py_ssize_t width,
    const double* steps,
    double* product,
) noexcept nogil:
    cdef vec[MAX_DENSE_WIDTH] factors
    cdef (const float*)[MAX_DENSE_WIDTH] values
    cdef Py_ssize_t i, a, t, size = coordinates.column.size
    cdef vec x
    for a in range(width):
        values[a] = <const float*>coordinates[a].column.values
        factors[a] = splat(steps[a] * coordinates[a].column.scale)
    for i from 0 <= i < size by 2 * LANES:
        for t in range(2):
            x = load(product + i + t * LANES, LANES)
            for a in range(width):
                x = madd(factors[a], load_floats(values[a] + i + t * LANES, LANES), x)
            store(product + i + t * LANES, x, LANES)


cdef inline double multiply_sparse_column(
    const Column* column, const double* product
) noexcept nogil:
    cdef const float* values = <const float*>column.values
    cdef double[SPARSE_UNROLL] sums
    cdef Py_ssize_t i, t
    for t in range(SPARSE_UNROLL):
        sums[t] = 0.0
    for i from 0 <= i < column.size by SPARSE_UNROLL:
        for t in range(SPARSE_UNROLL):
            sums[t] = madd_scalar(values[i + t], product[column.rows[i + t]], sums[t])
    return (sums[0] + sums[1]) + (sums[2] + sums[3])


cdef inline void add_sparse_column(
    const Column* column, double step, double* product
) noexcept nogil:
    cdef const float* values = <const float*>column.values
    cdef const int* indices = column.rows
    cdef double factor = step * column.scale
    cdef double* entry
    cdef Py_ssize_t i, t
    for i from 0 <= i < column.size by SPARSE_UNROLL:
        for t in range(SPARSE_UNROLL):
            entry = product + indices[i + t]
            entry[0] = madd_scalar(factor, values[i + t], entry[0])


cdef inline void read_product(
    const Sweep* sweep,
    Py_ssize_t start,
    Py_ssize_t count,
    const double* product,
    double* out,
    ColumnType* _column_type,
) noexcept nogil:
    """Write the entries of H·d for `count` coordinates from `start`."""
    cdef const Coordinate* coordinates = sweep.coordinates + start
    cdef const Column* column
    cdef Py_ssize_t a, first = 0
    if ColumnType is DenseF32:
        while first + MAX_DENSE_WIDTH <= count:
            multiply_dense_columns(
                coordinates + first, MAX_DENSE_WIDTH, product, out + first
            )
            first += MAX_DENSE_WIDTH
    for a in range(count):
        column = coordinates[a].column
        if ColumnType is DenseF64:
            out[a] = product[start + a]
        else:
            if ColumnType is Csr32F32:
                out[a] = multiply_sparse_column(column, product)
            elif a >= first:
                multiply_dense_columns(coordinates + a, 1, product, out + a)
            out[a] = sweep.hessian.weight_sum * (
                column.scale * out[a] - column.mean * product[sweep.hessian.mean_index]
            )


cdef inline void update_product(
    const HessianView* hessian,
    const Coordinate* coordinates,
    Py_ssize_t count,
    const double* steps,
    double* product,
    ColumnType* _column_type,
) noexcept nogil:
    """Update `product` for these steps in `count` coordinates."""
    cdef const Column* column
    cdef Py_ssize_t a, first = 0
    if ColumnType is DenseF32:
        while first + MAX_DENSE_WIDTH <= count:
            add_dense_columns(
                coordinates + first, MAX_DENSE_WIDTH, steps + first, product
            )
            first += MAX_DENSE_WIDTH
    for a in range(count):
        column = coordinates[a].column
        if ColumnType is DenseF64:
            add_multiple(product, steps[a], <double*>column.values, 0, column.size)
        else:
            if ColumnType is Csr32F32:
                add_sparse_column(column, steps[a], product)
            elif a >= first:
                add_dense_columns(coordinates + a, 1, steps + a, product)
            product[hessian.mean_index] += steps[a] * column.mean


cdef void add_column(
    const HessianView* hessian,
    const Coordinate* coordinate,
    double step,
    double* product,
) noexcept nogil:
    """`update_product` for one coordinate, in any storage."""
    if hessian.storage == GRAM_COLUMNS:
        update_product(hessian, coordinate, 1, &step, product, <DenseF64*>NULL)
    elif hessian.storage == DENSE_COLUMNS:
        update_product(hessian, coordinate, 1, &step, product, <DenseF32*>NULL)
    else:
        update_product(hessian, coordinate, 1, &step, product, <Csr32F32*>NULL)


cdef void multiply_elements(
    double* out, const double* a, const double* b, Py_ssize_t size
) noexcept nogil:
    cdef Py_ssize_t j
    for j from 0 <= j < size by LANES:
        store(out + j, load(a + j, LANES) * load(b + j, LANES), LANES)
