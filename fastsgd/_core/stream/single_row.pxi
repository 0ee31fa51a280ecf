# The fast path for one row's arguments, which avoids the general validation.
#
# In the limited API, Cython's type tests are function calls, so these compare pointers.

from cpython.float cimport PyFloat_AsDouble
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject


cdef tuple NUMPY_SCALAR_TYPES = (
    np.float64, np.int64, np.bool_, np.float32, np.int32, np.uint8, np.int8
)
cdef void* ARRAY_TYPE = <void*>np.ndarray


cdef inline void* get_type(value) noexcept:
    return (<PyObject*>value).ob_type


cdef bint borrow_single_row(X, Py_ssize_t dim, MatrixView* matrix) noexcept:
    """Borrow X if it is one hashed row, or one dense row that needs no copy."""
    if get_type(X) == ARRAY_TYPE:
        return borrow_dense_row(<cnp.ndarray>X, dim, matrix)
    if not isinstance(X, Matrix):
        return False
    matrix[0] = (<Matrix>X).view
    return matrix.storage == data.CSR32_F64 and matrix.n_rows == 1 and matrix.dim == dim


cdef inline bint borrow_dense_row(
    cnp.ndarray X, Py_ssize_t dim, MatrixView* matrix
) noexcept:
    cdef int type_number = cnp.PyArray_TYPE(X), ndim = cnp.PyArray_NDIM(X)
    cdef cnp.npy_intp* shape = cnp.PyArray_DIMS(X)
    if not cnp.PyArray_ISCARRAY_RO(X):
        return False
    if not (ndim == 1 or ndim == 2 and shape[0] == 1) or shape[ndim - 1] != dim:
        return False
    matrix.storage = data.DENSE_F32 if type_number == cnp.NPY_FLOAT else data.DENSE_F64
    matrix.n_rows, matrix.dim, matrix.values = 1, dim, cnp.PyArray_DATA(X)
    return type_number == cnp.NPY_FLOAT or type_number == cnp.NPY_DOUBLE


cdef inline double convert_scalar(value) noexcept:
    """Return a scalar or the only element of a vector; otherwise return infinity."""
    cdef int overflow
    cdef double number
    if get_type(value) == <void*>float:
        return PyFloat_AsDouble(value)
    if get_type(value) == <void*>bool or get_type(value) == <void*>int:
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        return INFINITY if overflow else number
    return convert_numpy_scalar(value)


cdef double convert_numpy_scalar(value) noexcept:
    if get_type(value) == ARRAY_TYPE and cnp.PyArray_NDIM(value) == 1:
        if cnp.PyArray_DIMS(value)[0] != 1:
            return INFINITY
        value = value[0]
    return value if type(value) in NUMPY_SCALAR_TYPES else INFINITY


cdef bint is_single_row_finite(const MatrixView* matrix) noexcept nogil:
    cdef DenseF32 floats = DenseF32(<const float*>matrix.values, matrix.dim)
    cdef DenseF64 doubles = DenseF64(<const double*>matrix.values, matrix.dim)
    if matrix.storage == data.DENSE_F32:
        return is_finite(compute_squared_norm(&floats))
    if matrix.storage == data.DENSE_F64:
        return is_finite(compute_squared_norm(&doubles))
    return True  # Hashing has validated the values.


cdef inline int count_score_axes(X, Py_ssize_t k) noexcept:
    """Return the number of axes of the scores of the single row X."""
    cdef bint is_matrix = (
        get_type(X) == ARRAY_TYPE and cnp.PyArray_NDIM(<cnp.ndarray>X) == 2
    )
    return is_matrix + (k > 1)


cdef cnp.ndarray allocate_row_scores(X, cnp.npy_intp k):
    cdef cnp.npy_intp[2] shape = [1, k]
    cdef int ndim = count_score_axes(X, k)
    return cnp.PyArray_EMPTY(ndim, &shape[2 - ndim], cnp.NPY_DOUBLE, 0)
