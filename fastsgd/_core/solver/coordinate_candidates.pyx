"""The coefficients that coordinate descent may move in one Newton subproblem.

They are the support, and the groups that violate the KKT conditions or nearly do. The
next Newton iteration finds any other that the step has made violate them. Without
groups in the penalty, each coefficient counts as a group.
"""

import numpy as np

cimport cython
from libc.math cimport INFINITY, fabs, sqrt

from fastsgd._core.arrays cimport clamp
from fastsgd._core.layout cimport Buffer
from fastsgd._core.solver.penalty cimport L1_BALL, SeparableTerms
from fastsgd._core.solver.problem cimport Problem
from fastsgd._core.vector cimport pad_size


cdef enum:
    # A larger group's eigenvectors cost more than the sweeps that they save.
    MAX_DECOMPOSED_SIZE = 64
    # Where the solution is sparse, the candidates add at most this multiple of the
    # support, or this many coefficients. They trade sweeps against Newton iterations.
    SUPPORT_GROWTH = 3
    MIN_NEW_COEFFICIENTS = 400


# A group at 0 is a candidate above this fraction of its threshold. A step along a path
# of 100 points rarely moves a gradient by more than the rest.
cdef double CANDIDATE_FRACTION = 0.9


@cython.final
cdef class CandidateSet:
    def __init__(self, CoordinateBackend backend):
        self.backend, self.penalty = backend, backend.problem.penalty
        self.scores = Buffer(self.penalty.group_count or self.penalty.size)
        self.scored_groups = Buffer(self.scores.size)
        self.allocate_metrics()

    cdef allocate_metrics(self):
        """Reserve each group's metric; pages are mapped only once it leaves 0."""
        cdef Py_ssize_t g, size, total = 0
        self.metric_offsets, self.max_block_size = Buffer(self.penalty.group_count), 1
        for g in range(self.penalty.group_count):
            size = self.get_member_count(g)
            self.max_block_size = max(self.max_block_size, size)
            (<Py_ssize_t*>self.metric_offsets.start)[g] = total
            if size > 1:
                total += pad_size(size) * (2 + size * (size <= MAX_DECOMPOSED_SIZE))
        self.metrics = Buffer(total)

    cdef select_groups(
        self, const double* base, const double* gradient, double multiplier
    ):
        """Choose the candidates at `base`, and load their columns."""
        cdef Py_ssize_t* groups = <Py_ssize_t*>self.scored_groups.start
        cdef const double* scores = self.scores.start
        cdef Py_ssize_t a, count = 0
        self.gradient = gradient
        cdef Py_ssize_t scored_count = self.score_groups(base, multiplier)
        cdef double min_score = self.choose_min_score(scored_count)
        for a in range(scored_count):
            count += self.get_member_count(groups[a]) * (scores[a] >= min_score)
        self.reserve_memory(count)
        for a in range(scored_count):
            if scores[a] >= min_score:
                self.add_group(groups[a])
        self.backend.load_columns(self.indices, count, gradient, self.coordinates)

    cdef Py_ssize_t score_groups(self, const double* base, double multiplier) noexcept:
        """List the groups that have a positive score, and return their number."""
        cdef Penalty penalty = self.penalty
        cdef Problem problem = self.backend.problem
        cdef const double* gradient = self.gradient
        cdef Py_ssize_t g, count = 0
        cdef bint is_feasible = penalty.contains(base)
        cdef double score, min_slope = -1.0  # Up to this, no coefficient at 0 scores.
        if is_feasible and not (penalty.constraint or penalty.group_count):
            min_slope = CANDIDATE_FRACTION * penalty.l1 * penalty.min_weight
        for g in range(self.scores.size):
            if fabs(gradient[g]) <= min_slope and not base[g]:
                continue
            if penalty.constraint and not is_feasible:  # All but the padding.
                score = problem.get_column(self.get_member(g, 0)) < problem.layout.dim
                score *= INFINITY
            else:
                score = self.compute_score(base, multiplier, g)
            self.scores.start[count] = score
            (<Py_ssize_t*>self.scored_groups.start)[count] = g
            count += score > 0.0
        return count

    cdef inline double compute_score(
        self, const double* base, double multiplier, Py_ssize_t group
    ) noexcept:
        """Return a number that is positive for a candidate, infinite in the support."""
        cdef Py_ssize_t a, j, size = self.get_member_count(group)
        cdef double slope, lower, upper, square = 0.0
        cdef SeparableTerms terms = self.penalty.get_coefficient_terms(
            multiplier, self.get_member(group, 0)
        )
        for a in range(size):
            j = self.get_member(group, a)
            lower, upper = self.penalty.get_lower(j), self.penalty.get_upper(j)
            if base[j] or lower > 0.0 or upper < 0.0:
                return INFINITY
            slope = terms.linear + terms.center_weight * self.penalty.get_center(j)
            slope = clamp(
                slope - self.gradient[j],
                -INFINITY if lower else 0.0,
                INFINITY if upper else 0.0,
            )
            square += slope * slope
        if self.penalty.group_count:
            terms.threshold = self.penalty.l1 * self.penalty.group_weights[group]
        if size == 1:
            return fabs(slope) - CANDIDATE_FRACTION * terms.threshold
        return (sqrt(square) - CANDIDATE_FRACTION * terms.threshold) / sqrt(size)

    cdef double choose_min_score(self, Py_ssize_t scored_count) except? -1:
        """Return the score that a group must reach, to limit the support's growth."""
        cdef Penalty penalty = self.penalty
        cdef Py_ssize_t a, support_size = 0
        cdef Py_ssize_t limit = MIN_NEW_COEFFICIENTS * self.scores.size // penalty.size
        for a in range(scored_count):
            support_size += self.scores.start[a] == INFINITY
        limit = support_size + max(1, limit, SUPPORT_GROWTH * support_size)
        if limit >= scored_count or not (
            penalty.l1 or penalty.is_bounded or penalty.constraint == L1_BALL
        ):
            return 0.0
        return np.partition(self.scores.array()[:scored_count], -limit)[-limit]

    cdef reserve_memory(self, Py_ssize_t count):
        cdef Py_ssize_t size = 2 + (sizeof(Coordinate) + sizeof(CoordinateBlock)) // 8
        if self.memory is None or self.memory.size < size * count:
            self.memory = Buffer(size * (count + count // 2))
        self.indices = <Py_ssize_t*>self.memory.start
        self.groups = self.indices + count
        self.coordinates = <Coordinate*>(self.groups + count)
        self.blocks = <CoordinateBlock*>(self.coordinates + count)
        self.count = self.block_count = 0
        self.padded_count = pad_size(count)

    cdef inline void add_group(self, Py_ssize_t group) noexcept:
        """Append one block, or one for each member if the penalty is separable."""
        cdef Py_ssize_t a, j, size = self.get_member_count(group)
        cdef bint is_separable = (
            not self.penalty.group_count or self.penalty.is_separable_group(group)
        )
        cdef CoordinateBlock* block = NULL
        cdef Coordinate* coordinate
        for a in range(size):
            if is_separable or a == 0:
                block = &self.blocks[self.block_count]
                block[0] = CoordinateBlock(
                    self.count, 0, 0.0, 0.0, NULL, False, size <= MAX_DECOMPOSED_SIZE
                )
                self.groups[self.block_count] = -1 if is_separable else group
                self.block_count += 1
            j = self.indices[self.count] = self.get_member(group, a)
            coordinate = &self.coordinates[self.count]
            coordinate.lower = self.penalty.get_lower(j)
            coordinate.upper = self.penalty.get_upper(j)
            # The update with bounds has a closed form only in a diagonal metric.
            if coordinate.lower > -INFINITY or coordinate.upper < INFINITY:
                block.has_eigenvectors = False
            block.size += 1
            self.count += 1
        if not is_separable:
            block.metric = self.metrics.start
            block.metric += (<Py_ssize_t*>self.metric_offsets.start)[group]

    cdef void set_multiplier(self, double multiplier) noexcept nogil:
        """Write the terms of the Lagrangian's penalty."""
        cdef Py_ssize_t a, b, j
        cdef CoordinateBlock* block
        cdef SeparableTerms terms
        for b in range(self.block_count):
            block = &self.blocks[b]
            j = self.indices[block.start]
            terms = self.penalty.get_coefficient_terms(multiplier, j)
            block.quadratic, block.threshold = terms.quadratic, terms.threshold
            if self.groups[b] >= 0:
                block.threshold = self.penalty.group_weights[self.groups[b]]
                block.threshold *= self.penalty.l1
            for a in range(block.start, block.start + block.size):
                j = self.indices[a]
                self.coordinates[a].gradient = self.gradient[j] - (
                    terms.linear + terms.center_weight * self.penalty.get_center(j)
                )

    cdef void clear_metrics(self) noexcept nogil:
        """Have the next sweep compute the groups' metrics again."""
        cdef Py_ssize_t b
        for b in range(self.block_count):
            if self.blocks[b].size > 1:
                self.blocks[b].metric[0], self.blocks[b].is_metric_checked = 0.0, False

    cdef double compute_change(
        self, const double* iterate, const double* step
    ) noexcept nogil:
        """Return the model's change. A vector is coefficients, then a `product`."""
        cdef Py_ssize_t a, b, offset = self.padded_count
        cdef const CoordinateBlock* block
        cdef double end, norms, start_square, end_square, square_change
        cdef double change = 0.5 * self.backend.compute_curvature(step, step, offset)
        change += self.backend.compute_curvature(step, iterate, offset)
        for b in range(self.block_count):
            block = &self.blocks[b]
            start_square = end_square = square_change = 0.0
            for a in range(block.start, block.start + block.size):
                end = iterate[a] + step[a]
                change += self.coordinates[a].gradient * step[a]
                start_square += iterate[a] * iterate[a]
                end_square += end * end
                square_change += step[a] * (iterate[a] + end)
            if not square_change:
                continue
            # The norm's change is a quotient, since a difference would cancel.
            if block.size == 1:
                norms = fabs(iterate[block.start]) + fabs(end)
            else:
                norms = sqrt(start_square) + sqrt(end_square)
            change += square_change * (0.5 * block.quadratic + block.threshold / norms)
        return change
