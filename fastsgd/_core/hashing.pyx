"""Hash events into canonical CSR rows. docs/events.md specifies the hash."""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_CheckSignals, PyErr_Clear
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.math cimport fabs, isinf, isnan
from libc.stdint cimport (
    INT32_MAX,
    int8_t,
    int16_t,
    int32_t,
    int64_t,
    uint8_t,
    uint16_t,
    uint32_t,
    uint64_t,
)
from libc.stdlib cimport qsort
from libc.string cimport memcpy, memset

from fastsgd._core.data cimport CSR32_F64, Matrix
from fastsgd._core.layout cimport borrow_array
from fastsgd._core.vector cimport prefetch

import reprlib
from numbers import Real

import numpy as np

cnp.import_array()

include "events/murmur.pxi"
include "events/features.pxi"
include "events/rows.pxi"
include "events/dicts.pxi"
include "events/columns.pxi"
include "events/arrow.pxi"
