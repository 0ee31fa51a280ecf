from fastsgd._core.solver.newton cimport Newton


cdef class DetachedNewton(Newton):
    cdef double* point
    cdef double* sums  # As a `RiskOperation` at `point` would give them.
    cdef bint has_point, uses_rows

    cdef bint solve_detached(self) except -1
    cdef bint certify_point(self, double* point, const double* sums) except -1
    cdef return_to_rows(self)
