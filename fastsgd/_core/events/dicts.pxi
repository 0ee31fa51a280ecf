# Hash events that are dicts.
#
# In the limited API, a type check or a change of a reference count is a function call.
# So the common items are read through borrowed references, and run no Python code.

cdef enum:
    MAX_SHORT_EVENT_SIZE = 256  # Bounds the memory that is kept between calls.


cdef struct CachedKey:
    PyObject* key  # An owned reference, so that no other object reuses the address.
    uint32_t hash


# The last key at each position. Consecutive events usually share their key objects.
cdef CachedKey[MAX_SHORT_EVENT_SIZE] cached_keys
# `hash_dict` overwrites this row if nothing else refers to it, as `zip` does a tuple.
cdef HashedRows reusable_row = HashedRows.__new__(HashedRows)
reusable_row.allocate(0, 1, MAX_SHORT_EVENT_SIZE)


cdef inline void cache_key(
    CachedKey* cached, PyObject* key, uint32_t key_hash
) noexcept:
    Py_XINCREF(key)
    Py_XDECREF(cached.key)
    cached[0] = CachedKey(key, key_hash)


cdef inline int convert_dict_item(
    PyObject* key, PyObject* value, CachedKey* cached, Py_ssize_t row, Feature* out
) except -1:
    cdef uint32_t key_hash
    if key != cached.key:
        if has_type(key, &PyUnicode_Type) and hash_string(key, 0, &key_hash):
            cache_key(cached, key, key_hash)
    if key == cached.key and convert_builtin_value(value, cached.hash, out):
        return 0
    return convert_other_item(key, value, cached, row, out)


cdef int convert_other_item(
    PyObject* key, PyObject* value, CachedKey* cached, Py_ssize_t row, Feature* out
) except -1:
    # A conversion can run code that removes the item from its dict.
    owned_key, owned_value = <object>key, <object>value
    cdef uint32_t key_hash = cached.hash
    if key != cached.key:
        hash_key(owned_key, &key_hash)
        if has_type(key, &PyLong_Type):
            cache_key(cached, key, key_hash)
    return convert_item(owned_key, key_hash, owned_value, row, out)


cdef int raise_event_changed() except -1:
    raise RuntimeError("X changed while it was hashed; pass a copy.")


cdef int append_dict(
    HashedRows rows, dict event, Py_ssize_t size, Py_ssize_t row
) except -1:
    """Append `event`, for which `size` values are allocated."""
    cdef Feature[MAX_SHORT_EVENT_SIZE] short_features
    cdef Feature* features = short_features
    cdef Py_ssize_t count = 0, position = 0
    cdef PyObject* key
    cdef PyObject* value
    cdef CachedKey* cached
    if size > MAX_SHORT_EVENT_SIZE:
        features = allocate_features(size)
    try:
        while PyDict_Next(event, &position, &key, &value):
            # A value's __float__ or another thread can add or remove keys.
            if count == size:
                raise_event_changed()
            cached = &cached_keys[<size_t>count % MAX_SHORT_EVENT_SIZE]
            convert_dict_item(key, value, cached, row, &features[count])
            count += 1
        if count != size:
            raise_event_changed()
        return rows.append_row(features, count)
    finally:
        if size > MAX_SHORT_EVENT_SIZE:
            PyMem_Free(features)


def hash_dict(dict event not None, int hash_bits, /):
    """Return the row of one event."""
    cdef Py_ssize_t size = len(event)
    cdef HashedRows rows
    if size <= MAX_SHORT_EVENT_SIZE and Py_REFCNT(<PyObject*>reusable_row) == 1:
        rows = reusable_row
        rows.view.n_rows, rows.view.dim = 0, 1 << hash_bits
    else:
        rows = HashedRows.__new__(HashedRows)
        rows.allocate(hash_bits, 1, size)
    append_dict(rows, event, size, NO_ROW)
    return rows


def hash_dicts(tuple events not None, int hash_bits):
    """Return a row for each event."""
    cdef HashedRows rows = HashedRows.__new__(HashedRows)
    cdef list sizes = list(map(len, events))
    cdef Py_ssize_t row
    rows.allocate(hash_bits, len(events), sum(sizes))
    for row in range(len(events)):
        append_dict(rows, events[row], sizes[row], row)
        PyErr_CheckSignals()
    return rows
