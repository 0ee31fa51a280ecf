# Convert a key and its value to a feature, or to an error that names the key.

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(PyObject* text, Py_ssize_t* size)
    PyTypeObject PyBool_Type, PyFloat_Type, PyLong_Type, PyUnicode_Type
    Py_ssize_t Py_REFCNT(PyObject* value)
    double PyFloat_AsDouble(PyObject* value)
    long long PyLong_AsLongLongAndOverflow(PyObject* value, int* overflow)


cdef struct Feature:
    uint32_t hash
    double value  # 0 if the value is missing


cdef enum:
    NO_ROW = -1  # The row index of a single event, which errors omit.


cdef inline Feature make_text_feature(
    uint32_t key_hash, const char* text, size_t size, size_t readable_size
) noexcept nogil:
    if size < 8 <= readable_size:  # The common case, without a call.
        return Feature(finish_hash(key_hash, load_word(<uint8_t*>text), size), 1.0)
    return Feature(hash_bytes(text, size, readable_size, key_hash), 1.0)


cdef inline Feature make_numeric_feature(
    uint32_t key_hash, double value
) noexcept nogil:
    # pandas stores a missing value as NaN.
    return Feature(key_hash, 0.0 if isnan(value) else value)


cdef inline bint has_type(PyObject* value, PyTypeObject* expected_type) noexcept:
    return value.ob_type == expected_type


cdef inline bint hash_string(PyObject* text, uint32_t seed, uint32_t* out) noexcept:
    """Return False if `text` cannot be encoded. A `try` would cost more than a hash."""
    cdef Py_ssize_t size
    cdef const char* data = PyUnicode_AsUTF8AndSize(text, &size)
    if not data:
        PyErr_Clear()
        return False
    if size < 8:
        out[0] = finish_hash(seed, load_padded_tail(<uint8_t*>data, size), size)
    else:
        out[0] = hash_bytes(data, size, size + 1, seed)
    return True


cdef inline int hash_key(key, uint32_t* out) except -1:
    text = convert_key(key)
    if not hash_string(<PyObject*>text, 0, out):
        raise ValueError(
            f"X has the key {key!r}, which has no UTF-8 encoding; "
            "remove its surrogate code points."
        )
    return 0


cdef convert_key(key):
    if isinstance(key, str):
        return key
    if isinstance(key, (int, np.integer)):
        return str(int(key))
    raise TypeError(
        f"X has the key {reprlib.repr(key)} of type {type(key).__name__}; "
        "use strings or integers as keys and column names."
    )


cdef inline bint convert_builtin_value(
    PyObject* value, uint32_t key_hash, Feature* out
) noexcept:
    """Convert a valid value of a common type, or return False. Runs no Python code."""
    cdef int overflow = 0
    cdef double number = 0.0
    if has_type(value, &PyUnicode_Type):
        return convert_string(value, key_hash, out)
    if has_type(value, &PyFloat_Type):
        number = PyFloat_AsDouble(value)
    elif has_type(value, &PyLong_Type) or has_type(value, &PyBool_Type):
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
    elif value != <PyObject*>None:
        return False
    out[0] = make_numeric_feature(key_hash, number)
    return not (overflow or isinf(number))


cdef inline bint convert_string(
    PyObject* text, uint32_t key_hash, Feature* out
) noexcept:
    out.value = 1.0
    return hash_string(text, key_hash, &out.hash)


cdef int convert_item(
    key, uint32_t key_hash, value, Py_ssize_t row, Feature* out
) except -1:
    cdef size_t size
    if convert_builtin_value(<PyObject*>value, key_hash, out):
        return 0
    if isinstance(value, str):
        if not convert_string(<PyObject*>value, key_hash, out):
            raise ValueError(
                f"{describe_item(key, value, row)}, which has no UTF-8 encoding; "
                "remove its surrogate code points, or pass bytes."
            )
    elif isinstance(value, bytes):
        size = len(<bytes>value)
        out[0] = make_text_feature(key_hash, <const char*>value, size, size + 1)
    else:
        out[0] = make_numeric_feature(key_hash, convert_number(key, value, row))
    if isinf(out.value):
        raise_not_finite(key, value, row)
    return 0


cdef double convert_number(key, value, Py_ssize_t row) except? -1.0:
    if not isinstance(value, (int, float)):
        # By name, since importing pandas or decimal is slow.
        type_name = type(value).__name__
        if type_name in ("NAType", "NaTType"):
            return 0.0
        # NumPy registers a duration as an integer, whatever its unit.
        if isinstance(value, np.timedelta64) or not (
            isinstance(value, (np.bool_, Real)) or type_name == "Decimal"
        ):
            raise TypeError(
                f"{describe_item(key, value, row)}, and a {type_name} cannot be a "
                "feature; convert it to a string or a number, or give each of its "
                "parts its own key."
            )
    try:
        return float(value)
    except (OverflowError, ValueError):
        raise_not_finite(key, value, row)


cdef int raise_not_finite(key, value, Py_ssize_t row) except -1:
    raise ValueError(
        f"{describe_item(key, value, row)}, which is not finite as a float; "
        "clip it, or pass None for a missing value."
    ) from None


cdef str describe_item(key, value, Py_ssize_t row):
    location = "" if row == NO_ROW else f" in row {row}"
    return f"X has {reprlib.repr(value)} for the key {key!r}{location}"
