# Collect features into CSR rows whose indices are sorted and distinct.

cdef enum:
    # Rank sort is quadratic but has no branches; qsort is faster on longer rows.
    MAX_RANK_SORT_SIZE = 256
    RANK_LANES = 4  # A loop of this many int32 values compiles to one instruction.
    RANK_GROUP_SIZE = 3 * RANK_LANES  # The ranks that stay in registers.


cdef cnp.ndarray allocate_vector(cnp.npy_intp size, int type_number):
    return cnp.PyArray_EMPTY(1, &size, type_number, 0)


cdef void* allocate_bytes(size_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size)
    if not memory:
        raise MemoryError
    return memory


cdef Feature* allocate_features(Py_ssize_t count) except NULL:
    return <Feature*>allocate_bytes(count * sizeof(Feature))


cdef int compare_features(const void* left, const void* right) noexcept nogil:
    cdef const Feature* a = <const Feature*>left
    cdef const Feature* b = <const Feature*>right
    if a.hash != b.hash:
        return 1 if a.hash > b.hash else -1
    return (a.value > b.value) - (a.value < b.value)


cdef inline void increment_ranks(
    int32_t* ranks, const int32_t* columns, int32_t other_column
) noexcept nogil:
    cdef Py_ssize_t lane
    for lane in range(RANK_LANES):
        ranks[lane] += other_column < columns[lane]


cdef inline void compute_ranks(
    const int32_t* columns, Py_ssize_t count, int32_t* ranks
) noexcept nogil:
    """Count the smaller columns for each one. Both arrays are padded by a group."""
    cdef int32_t[RANK_LANES] first, second, third
    cdef Py_ssize_t i, start
    for start from 0 <= start < count by RANK_GROUP_SIZE:
        for i in range(RANK_LANES):
            first[i] = second[i] = third[i] = 0
        for i in range(count):
            increment_ranks(first, columns + start, columns[i])
            increment_ranks(second, columns + start + RANK_LANES, columns[i])
            increment_ranks(third, columns + start + 2 * RANK_LANES, columns[i])
        memcpy(ranks + start, first, sizeof(first))
        memcpy(ranks + start + RANK_LANES, second, sizeof(second))
        memcpy(ranks + start + 2 * RANK_LANES, third, sizeof(third))


cdef Py_ssize_t sort_by_rank(
    const Feature* features,
    Py_ssize_t count,
    uint32_t mask,
    int32_t* indices,
    double* values,
) noexcept nogil:
    """Write the non-zero features in order, and return their number.

    Return -1 if two of them share a column.
    """
    cdef int32_t[MAX_RANK_SORT_SIZE + RANK_GROUP_SIZE] columns, ranks
    cdef double[MAX_RANK_SORT_SIZE] unsorted_values
    cdef Py_ssize_t i, size = 0, rank_sum = 0
    for i in range(count):
        columns[size] = features[i].hash & mask
        unsorted_values[size] = features[i].value
        size += fabs(features[i].value) > 0.0
    memset(&columns[size], 0, RANK_GROUP_SIZE * sizeof(int32_t))
    compute_ranks(columns, size, ranks)
    for i in range(size):
        indices[ranks[i]], values[ranks[i]] = columns[i], unsorted_values[i]
        rank_sum += ranks[i]
    return size if rank_sum == size * (size - 1) // 2 else -1


cdef Py_ssize_t merge_collisions(
    Feature* features, Py_ssize_t count, uint32_t mask, int32_t* indices, double* values
) except -1 nogil:
    """Write each column's non-zero sum in order, and return their number."""
    cdef Py_ssize_t i, size = 0
    cdef double total = 0.0
    for i in range(count):
        features[size] = Feature(features[i].hash & mask, features[i].value)
        size += features[size].value != 0.0
    count, size = size, 0
    # Sorting by value too makes the rounding of a sum independent of the key order.
    qsort(features, count, sizeof(Feature), compare_features)
    for i in range(count):
        total += features[i].value
        if i + 1 < count and features[i + 1].hash == features[i].hash:
            continue
        if isinf(total):
            with gil:
                raise ValueError(
                    f"X has values such as {features[i].value} whose sum in the hashed "
                    f"column {features[i].hash} overflows; rescale them."
                )
        indices[size], values[size] = features[i].hash, total
        size += total != 0.0
        total = 0.0
    return size


@cython.final
cdef class HashedRows(Matrix):
    """A CSR matrix of 2**hash_bits columns, built by `hash_dicts` or `hash_columns`."""

    cdef cnp.ndarray memory  # The values, the indices and indptr, in that order.

    cdef int allocate(
        self, int hash_bits, Py_ssize_t row_count, Py_ssize_t capacity
    ) except -1:
        if capacity > INT32_MAX:
            raise ValueError(
                f"X has {capacity:,} values, and one call hashes at most "
                f"{INT32_MAX:,}; pass fewer rows at a time."
            )
        # NumPy requests huge pages, which saves most of the page faults.
        self.memory = allocate_vector(3 * capacity + row_count + 1, cnp.NPY_INT32)
        self.view.storage, self.view.dim = CSR32_F64, 1 << hash_bits
        self.view.values = cnp.PyArray_DATA(self.memory)
        self.view.indices = <double*>self.view.values + capacity
        self.view.indptr = <int32_t*>self.view.indices + capacity
        (<int32_t*>self.view.indptr)[0] = 0
        return 0

    cdef int append_row(self, Feature* features, Py_ssize_t count) except -1 nogil:
        """Append one row, using `features` as scratch space."""
        cdef int32_t* indptr = <int32_t*>self.view.indptr + self.view.n_rows
        cdef int32_t* indices = <int32_t*>self.view.indices + indptr[0]
        cdef double* values = <double*>self.view.values + indptr[0]
        cdef uint32_t mask = self.view.dim - 1
        cdef Py_ssize_t size = -1
        if count <= MAX_RANK_SORT_SIZE:
            size = sort_by_rank(features, count, mask, indices, values)
        if size < 0:
            size = merge_collisions(features, count, mask, indices, values)
        indptr[1] = indptr[0] + size
        self.view.n_rows += 1
        return 0

    @property
    def shape(self):
        return self.view.n_rows, self.view.dim

    @property
    def values(self):
        shape = (self.get_value_count(),)
        return borrow_array(self, <void*>self.view.values, shape)

    @property
    def indices(self):
        shape = (self.get_value_count(),)
        return borrow_array(self, <void*>self.view.indices, shape, cnp.NPY_INT32)

    @property
    def indptr(self):
        shape = (self.view.n_rows + 1,)
        return borrow_array(self, <void*>self.view.indptr, shape, cnp.NPY_INT32)

    cdef Py_ssize_t get_value_count(self) noexcept:
        return (<const int32_t*>self.view.indptr)[self.view.n_rows]
