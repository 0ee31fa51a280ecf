# Read a column in place through the Arrow C data interface, which fixes these structs.

cdef struct ArrowSchema:
    const char* format
    const char* name
    const char* metadata
    int64_t flags, n_children
    ArrowSchema** children
    ArrowSchema* dictionary
    void (*release)(ArrowSchema*) noexcept nogil
    void* private_data


cdef struct ArrowArray:
    int64_t length, null_count, offset, n_buffers, n_children
    const void** buffers
    ArrowArray** children
    ArrowArray* dictionary
    void (*release)(ArrowArray*) noexcept nogil
    void* private_data


cdef struct ArrowArrayStream:
    int (*get_schema)(ArrowArrayStream*, ArrowSchema*) noexcept nogil
    int (*get_next)(ArrowArrayStream*, ArrowArray*) noexcept nogil
    const char* (*get_last_error)(ArrowArrayStream*) noexcept nogil
    void (*release)(ArrowArrayStream*) noexcept nogil
    void* private_data


cdef struct StringView:
    int32_t size
    char[4] prefix  # The start of the whole string, if that is inline.
    int32_t buffer_index, offset


cdef enum:
    MAX_INLINE_SIZE = 12
    PREFETCH_DISTANCE = 1024  # In bytes; 64 views, which outlast a memory access.
    FIRST_DATA_BUFFER = 2  # After the validity bitmap, and the offsets or views.


cdef enum ArrowType:
    NO_TYPE
    INT8
    UINT8
    INT16
    UINT16
    INT32
    UINT32
    INT64
    UINT64
    BOOLEAN
    FLOAT32
    FLOAT64
    STRING
    LARGE_STRING
    STRING_VIEW


cdef dict ARROW_TYPES = {
    b"c": INT8, b"C": UINT8, b"s": INT16, b"S": UINT16,
    b"i": INT32, b"I": UINT32, b"l": INT64, b"L": UINT64,
    b"b": BOOLEAN, b"f": FLOAT32, b"g": FLOAT64,
    b"u": STRING, b"U": LARGE_STRING, b"vu": STRING_VIEW,
    b"z": STRING, b"Z": LARGE_STRING, b"vz": STRING_VIEW,
}


cdef bint is_extension_type(const ArrowSchema* schema) except -1:
    """Return whether the format describes only the storage, as for a pandas Period."""
    cdef const char* position = schema.metadata
    cdef int32_t i, pair_count = 0, size
    if position:
        memcpy(&pair_count, position, sizeof(int32_t))
        position += sizeof(int32_t)
    for i in range(2 * pair_count):  # Keys and values alternate.
        memcpy(&size, position, sizeof(int32_t))
        position += sizeof(int32_t)
        if i % 2 == 0 and position[:size] == b"ARROW:extension:name":
            return True
        position += size
    return False


cdef ArrowType get_arrow_type(const ArrowSchema* schema) except *:
    if is_extension_type(schema):
        return NO_TYPE
    return ARROW_TYPES.get(<bytes>schema.format, NO_TYPE)


cdef inline bint get_bit(const void* bitmap, int64_t i) noexcept nogil:
    return (<const uint8_t*>bitmap)[i >> 3] >> (i & 7) & 1


cdef inline bint is_null(const ArrowArray* array, int64_t i) noexcept nogil:
    return array.buffers[0] and not get_bit(array.buffers[0], array.offset + i)


cdef inline int64_t read_integer(
    const ArrowArray* array, ArrowType arrow_type, int64_t i
) noexcept nogil:
    cdef const void* data = array.buffers[1]
    i += array.offset
    if arrow_type == INT8:
        return (<const int8_t*>data)[i]
    if arrow_type == UINT8:
        return (<const uint8_t*>data)[i]
    if arrow_type == INT16:
        return (<const int16_t*>data)[i]
    if arrow_type == UINT16:
        return (<const uint16_t*>data)[i]
    if arrow_type == INT32:
        return (<const int32_t*>data)[i]
    if arrow_type == UINT32:
        return (<const uint32_t*>data)[i]
    return (<const int64_t*>data)[i]


cdef inline double read_number(
    const ArrowArray* array, ArrowType arrow_type, int64_t i
) noexcept nogil:
    cdef const void* data = array.buffers[1]
    if arrow_type == FLOAT64:
        return (<const double*>data)[array.offset + i]
    if arrow_type == FLOAT32:
        return (<const float*>data)[array.offset + i]
    if arrow_type == BOOLEAN:
        return get_bit(data, array.offset + i)
    if arrow_type == UINT64:
        return <uint64_t>read_integer(array, arrow_type, i)
    return read_integer(array, arrow_type, i)


cdef struct Text:
    const char* data
    int64_t size, readable_size  # The size is out of range in a malformed array.


cdef inline Text locate_string(
    const ArrowArray* array, ArrowType offset_type, int64_t i
) noexcept nogil:
    cdef const char* data = <const char*>array.buffers[FIRST_DATA_BUFFER]
    cdef int64_t start = read_integer(array, offset_type, i)
    cdef int64_t stop = read_integer(array, offset_type, i + 1)
    cdef int64_t data_size = read_integer(array, offset_type, array.length)
    if not 0 <= start <= stop <= data_size:
        return Text(NULL, -1, 0)
    return Text(data + start, stop - start, data_size - start)


cdef inline Text locate_string_view(const ArrowArray* array, int64_t i) noexcept nogil:
    cdef const StringView* view = <const StringView*>array.buffers[1] + array.offset + i
    cdef int64_t index = view.buffer_index, later_count = array.length - i - 1
    if view.size <= MAX_INLINE_SIZE:  # The array's later views are readable too.
        return Text(
            <const char*>view + sizeof(int32_t),
            view.size,
            MAX_INLINE_SIZE + later_count * sizeof(StringView),
        )
    if not 0 <= index < array.n_buffers - FIRST_DATA_BUFFER - 1 or view.offset < 0:
        return Text(NULL, -1, 0)
    return Text(
        <const char*>array.buffers[FIRST_DATA_BUFFER + index] + view.offset,
        view.size,
        # The last buffer holds the sizes of the data buffers.
        (<const int64_t*>array.buffers[array.n_buffers - 1])[index] - view.offset,
    )


# The next functions write `count` features, `stride` apart, and return how many precede
# the first invalid one. `array` is a copy, which the stores to `out` cannot alias.

cdef Py_ssize_t read_strings(
    ArrowArray array,
    ArrowType value_type,
    uint32_t key_hash,
    int64_t start,
    Py_ssize_t count,
    Feature* out,
    Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef Text text
    for i in range(start, start + count):
        if is_null(&array, i):
            out[0] = Feature(0, 0.0)
        else:
            if value_type == STRING_VIEW:
                text = locate_string_view(&array, i)
            elif value_type == LARGE_STRING:
                text = locate_string(&array, INT64, i)
            else:
                text = locate_string(&array, INT32, i)
            if not 0 <= text.size <= text.readable_size:
                return i - start
            # The processor does not prefetch for so many columns at once.
            prefetch(<void*>(<size_t>text.data + PREFETCH_DISTANCE))
            out[0] = make_text_feature(
                key_hash, text.data, text.size, text.readable_size
            )
        out += stride
    return count


cdef Py_ssize_t read_numbers(
    ArrowArray array,
    ArrowType value_type,
    uint32_t key_hash,
    int64_t start,
    Py_ssize_t count,
    Feature* out,
    Py_ssize_t stride,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef double value
    for i in range(start, start + count):
        value = 0.0 if is_null(&array, i) else read_number(&array, value_type, i)
        out[0] = make_numeric_feature(key_hash, value)
        if isinf(value):
            return i - start
        out += stride
    return count


cdef Py_ssize_t read_values(
    const ArrowArray* array,
    ArrowType value_type,
    uint32_t key_hash,
    int64_t start,
    Py_ssize_t count,
    Feature* out,
    Py_ssize_t stride,
) noexcept nogil:
    if value_type >= STRING:
        return read_strings(array[0], value_type, key_hash, start, count, out, stride)
    return read_numbers(array[0], value_type, key_hash, start, count, out, stride)


@cython.final
cdef class ArrowChunk:
    """Owns one array of a column."""

    cdef ArrowArray array
    cdef uint32_t* category_hashes  # Those of a dictionary's strings, or NULL.

    def __dealloc__(self):
        PyMem_Free(self.category_hashes)
        if self.array.release:
            self.array.release(&self.array)


@cython.final
cdef class ArrowColumn(Column):
    """A column with `__arrow_c_stream__` or `__arrow_c_array__`.

    Raises NotImplementedError unless it holds strings, booleans or native numbers.
    """

    cdef ArrowType index_type, value_type  # Only a dictionary has an index type.
    cdef list chunks  # Those that remain, last first.
    cdef ArrowChunk chunk
    cdef int64_t position  # In `chunk`.

    def __cinit__(self, key, source):
        self.chunks, self.chunk = [], ArrowChunk()
        if hasattr(source, "__arrow_c_stream__"):
            self.import_stream(source.__arrow_c_stream__())
        else:
            self.import_array(source.__arrow_c_array__())
        self.chunks.reverse()

    cdef int import_array(self, capsules) except -1:
        schema, capsule = capsules
        self.set_types(<ArrowSchema*>PyCapsule_GetPointer(schema, "arrow_schema"))
        self.take_chunk(<ArrowArray*>PyCapsule_GetPointer(capsule, "arrow_array"))
        return 0

    cdef int import_stream(self, capsule) except -1:
        cdef ArrowArrayStream* stream = <ArrowArrayStream*>PyCapsule_GetPointer(
            capsule, "arrow_array_stream"
        )
        cdef ArrowSchema schema
        cdef ArrowArray array
        if stream.get_schema(stream, &schema):
            raise NotImplementedError
        try:
            self.set_types(&schema)
        finally:
            schema.release(&schema)
        while stream.get_next(stream, &array) == 0:
            if not array.release:  # The end of the stream.
                return 0
            self.take_chunk(&array)
        raise NotImplementedError

    cdef int set_types(self, const ArrowSchema* schema) except -1:
        if schema.dictionary:
            self.index_type, schema = get_arrow_type(schema), schema.dictionary
            if not INT8 <= self.index_type <= UINT64 or schema.dictionary:
                raise NotImplementedError
        self.value_type = get_arrow_type(schema)
        if self.value_type == NO_TYPE:
            raise NotImplementedError
        return 0

    cdef int take_chunk(self, ArrowArray* array) except -1:
        cdef ArrowChunk chunk = ArrowChunk()
        chunk.array = array[0]
        array.release = NULL  # Marks the source as moved.
        self.chunks.append(chunk)
        self.size += chunk.array.length
        if self.index_type != NO_TYPE and self.value_type >= STRING:
            self.hash_categories(chunk)
        return 0

    cdef int hash_categories(self, ArrowChunk chunk) except -1:
        """Hash each string once, unless that is slower or one is null or malformed."""
        cdef const ArrowArray* dictionary = chunk.array.dictionary
        cdef Feature feature
        cdef int64_t i
        cdef bint is_valid = True
        if dictionary.length > chunk.array.length:
            return 0
        cdef uint32_t* hashes = <uint32_t*>allocate_bytes(
            dictionary.length * sizeof(uint32_t)
        )
        with nogil:
            for i in range(dictionary.length):
                if is_null(dictionary, i) or not self.read_category(
                    dictionary, i, &feature
                ):
                    is_valid = False
                    break
                hashes[i] = feature.hash
        if is_valid:
            chunk.category_hashes = hashes
        else:
            PyMem_Free(hashes)
        return 0

    cdef int read_features(
        self, Py_ssize_t start, Py_ssize_t stop, Feature* out, Py_ssize_t stride
    ) except -1 nogil:
        cdef Py_ssize_t count
        while start < stop:
            if self.position == self.chunk.array.length:
                with gil:
                    self.chunk, self.position = self.chunks.pop(), 0
            count = min(stop - start, self.chunk.array.length - self.position)
            self.read_chunk(start, count, out, stride)
            self.position += count
            start += count
            out += count * stride
        return 0

    cdef int read_chunk(
        self, Py_ssize_t row, Py_ssize_t count, Feature* out, Py_ssize_t stride
    ) except -1 nogil:
        cdef const ArrowArray* array = &self.chunk.array
        cdef Py_ssize_t valid_count
        if self.index_type == NO_TYPE:
            valid_count = read_values(
                array, self.value_type, self.key_hash, self.position, count, out, stride
            )
        else:
            valid_count = self.read_categories(array[0], count, out, stride)
        if valid_count == count:
            return 0
        with gil:
            row += valid_count
            if self.value_type < STRING and isinf(out[valid_count * stride].value):
                raise_not_finite(self.key, out[valid_count * stride].value, row)
            raise ValueError(
                f"X has an Arrow offset or index out of range for the key "
                f"{self.key!r} in row {row}; rebuild that column."
            )

    cdef Py_ssize_t read_categories(
        self, ArrowArray array, Py_ssize_t count, Feature* out, Py_ssize_t stride
    ) noexcept nogil:
        """Like `read_values`, for a dictionary column."""
        cdef const uint32_t* hashes = self.chunk.category_hashes
        cdef uint64_t index, category_count = array.dictionary.length
        cdef int64_t i, start = self.position
        for i in range(start, start + count):
            out[0] = Feature(0, 0.0)
            if not is_null(&array, i):
                index = read_integer(&array, self.index_type, i)
                if index >= category_count:
                    return i - start
                if hashes:
                    out[0] = Feature(hashes[index], 1.0)
                elif not self.read_category(array.dictionary, index, out):
                    return i - start
            out += stride
        return count

    cdef bint read_category(
        self, const ArrowArray* dictionary, int64_t index, Feature* out
    ) noexcept nogil:
        return read_values(dictionary, self.value_type, self.key_hash, index, 1, out, 1)
