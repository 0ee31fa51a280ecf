cimport cython

from fastsgd._core.coordinates cimport Coordinate, CoordinateBlock
from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.coordinate_backend cimport CoordinateBackend
from fastsgd._core.solver.penalty cimport Penalty


@cython.final
cdef class CandidateSet:
    cdef CoordinateBackend backend
    cdef Penalty penalty
    cdef Buffer scores, scored_groups, memory, metrics, metric_offsets
    cdef Py_ssize_t count, block_count
    cdef Py_ssize_t padded_count  # The length of the vectors over the candidates.
    cdef Py_ssize_t max_block_size
    cdef Py_ssize_t* indices  # Each coordinate's entry in a point.
    cdef Py_ssize_t* groups  # Each block's group, or -1 if its penalty is separable.
    cdef Coordinate* coordinates
    cdef CoordinateBlock* blocks
    cdef const double* gradient

    cdef allocate_metrics(self)
    cdef select_groups(
        self, const double* base, const double* gradient, double multiplier
    )
    cdef Py_ssize_t score_groups(self, const double* base, double multiplier) noexcept
    cdef double compute_score(
        self, const double* base, double multiplier, Py_ssize_t group
    ) noexcept
    cdef double choose_min_score(self, Py_ssize_t scored_count) except? -1
    cdef reserve_memory(self, Py_ssize_t count)
    cdef void add_group(self, Py_ssize_t group) noexcept
    cdef void set_multiplier(self, double multiplier) noexcept nogil
    cdef void clear_metrics(self) noexcept nogil
    cdef double compute_change(
        self, const double* iterate, const double* step
    ) noexcept nogil

    cdef inline Py_ssize_t get_member_count(self, Py_ssize_t group) noexcept:
        if not self.penalty.group_count:
            return 1
        return self.penalty.group_starts[group + 1] - self.penalty.group_starts[group]

    cdef inline Py_ssize_t get_member(self, Py_ssize_t group, Py_ssize_t a) noexcept:
        if not self.penalty.group_count:
            return group
        return self.penalty.group_members[self.penalty.group_starts[group] + a]
