"""The active-set method of extended_active_set.pyx, for a penalty with groups.

A group is either fixed at 0, or its norm is smooth. The model on the free entries is
then not quadratic, so Newton's method with a line search minimises it.
"""

from libc.float cimport DBL_EPSILON
from libc.math cimport INFINITY, fabs, hypot

from fastsgd._core.arrays cimport clamp
from fastsgd._core.extended cimport (
    Extended,
    add_extended,
    add_to_element,
    extend_scalar,
    get_element,
    multiply_extended,
    round_scalar,
    set_element,
)
from fastsgd._core.layout cimport Buffer
from fastsgd._core.sets cimport Bracket, update_bracket
from fastsgd._core.solver.extended_active_set cimport ExtendedActiveSetSolver
from fastsgd._core.solver.hessian cimport ExtendedHessian
from fastsgd._core.solver.penalty cimport SeparableTerms


cdef enum:
    MAX_STEPS = 50  # between releases, so that rounding cannot prolong a solve
    # Of one group in one solve. Beside a huge column, a release takes a tiny step,
    # which the release of another group can undo.
    MAX_GROUP_RELEASES = 20


# A step below this fraction of each norm leaves an error of its square, a rounding.
cdef double CONVERGED_STEP_RATIO = 1e-8
# Below this fraction, the quadratic model of a norm is accurate enough for a full step.
cdef double FULL_STEP_RATIO = 0.01
# A group that a step would reverse is fixed at 0 once its norm falls to this fraction.
cdef double COLLAPSED_NORM_RATIO = 1e-4
# The curvature along a step is a difference, whose rounding a longer step magnifies.
cdef double MAX_STEP_LENGTH = 1e6


cdef struct Group:
    const Py_ssize_t* rows  # The members, as indices of the matrix's rows.
    Py_ssize_t size
    double threshold, norm
    # The Newton direction's part along the group's coefficients, and the rest's norm.
    double radial_step, tangential_step
    int release_count


cdef class ExtendedGroupSolver(ExtendedActiveSetSolver):
    cdef Buffer group_memory
    cdef Group* groups  # Those whose term is not separable, for the current l1.
    cdef Py_ssize_t group_count
    cdef Group** row_groups  # NULL for a separable entry.
    cdef Py_ssize_t* member_rows
    cdef Py_ssize_t step_count  # since the last release

    def __init__(self, ExtendedHessian hessian):
        ExtendedActiveSetSolver.__init__(self, hessian)
        cdef Py_ssize_t a, row_count = self.matrix.size
        self.group_memory = Buffer((2 + sizeof(Group) // 8) * row_count)
        self.member_rows = <Py_ssize_t*>self.group_memory.start
        self.row_groups = <Group**>(self.group_memory.start + row_count)
        self.groups = <Group*>(self.group_memory.start + 2 * row_count)
        cdef const Py_ssize_t* members = self.penalty.group_members
        for a in range(self.penalty.group_starts[self.penalty.group_count]):
            self.member_rows[a] = self.matrix.get_row_index(members[a])

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint _refine
    ) except? -1:
        self.list_groups()
        return ExtendedActiveSetSolver.minimize(self, base, gradient, accuracy, _refine)

    cdef void list_groups(self) noexcept:
        cdef const Py_ssize_t* starts = self.penalty.group_starts
        cdef Group* group
        cdef Py_ssize_t g, i
        self.group_count = 0
        for g in range(self.penalty.group_count):
            group = NULL
            if not self.penalty.is_separable_group(g):
                group = self.groups + self.group_count
                group.rows = self.member_rows + starts[g]
                group.size = starts[g + 1] - starts[g]
                group.threshold = self.penalty.l1 * self.penalty.group_weights[g]
                self.group_count += 1
            for i in self.member_rows[starts[g]:starts[g + 1]]:
                self.row_groups[i] = group

    cdef double compute_norm(self, const Group* group) noexcept nogil:
        cdef double norm = 0.0
        cdef Py_ssize_t i
        for i in group.rows[:group.size]:
            norm = hypot(norm, self.point.high[i])
        return norm

    cdef void update_norms(self) noexcept nogil:
        """Compute each norm at `point`, and fix the groups that are 0."""
        cdef Group* group
        cdef Py_ssize_t g, i
        for g in range(self.group_count):
            group = self.groups + g
            group.norm = self.compute_norm(group)
            for i in group.rows[:group.size]:
                self.entries[i].is_free &= group.norm > 0.0

    cdef SeparableTerms get_terms(self, Py_ssize_t i) noexcept nogil:
        cdef SeparableTerms terms = ExtendedActiveSetSolver.get_terms(self, i)
        if self.row_groups[i]:  # A member cannot leave a group of zeros by itself.
            terms.threshold = 0.0 if self.row_groups[i].norm else INFINITY
        return terms

    cdef double compute_penalty_derivative(self, Py_ssize_t i) noexcept nogil:
        cdef const Group* group = self.row_groups[i]
        cdef double slope = ExtendedActiveSetSolver.compute_penalty_derivative(self, i)
        if group and group.norm:
            slope += group.threshold * (self.point.high[i] / group.norm)
        return slope

    cdef double compute_l1_change(self, Py_ssize_t i) noexcept nogil:
        """Attribute the change of a group's term to its first member."""
        cdef const Group* group = self.row_groups[i]
        cdef double start, end, start_norm = 0.0, end_norm = 0.0, square_change = 0.0
        if not group:
            return ExtendedActiveSetSolver.compute_l1_change(self, i)
        if i != group.rows[0]:
            return 0.0
        for i in group.rows[:group.size]:
            start, end = self.base.high[self.matrix.coordinates[i]], self.point.high[i]
            start_norm, end_norm = hypot(start_norm, start), hypot(end_norm, end)
            square_change += round_scalar(self.get_step(i)) * (start + end)
        return group.threshold * square_change / ((start_norm + end_norm) or 1.0)

    cdef void add_penalty_hessian(self) noexcept nogil:
        """Add threshold·(I - u·uᵀ)/norm for each group with the unit vector u."""
        cdef const Group* group
        cdef double entry
        cdef Py_ssize_t a, b
        ExtendedActiveSetSolver.add_penalty_hessian(self)
        for a in range(self.factor.size):
            group = self.row_groups[self.free[a]]
            for b in range(a, self.factor.size if group else a):
                if self.row_groups[self.free[b]] != group:
                    continue
                entry = -self.point.high[self.free[a]] / group.norm
                entry *= self.point.high[self.free[b]] / group.norm
                if a == b:  # The margin keeps the rounded matrix semidefinite.
                    entry += 1.0 + 4 * group.size * DBL_EPSILON
                entry *= group.threshold / group.norm
                add_to_element(self.factor.get_row(a), b, extend_scalar(entry))

    cdef void solve_direction(self) noexcept nogil:
        self.update_norms()
        ExtendedActiveSetSolver.solve_direction(self)

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        cdef Py_ssize_t g
        for g in range(self.group_count):
            self.groups[g].release_count = 0
        self.step_count = 0
        self.update_norms()
        return ExtendedActiveSetSolver.solve_for_multiplier(self, multiplier)

    cdef bint take_step(self) noexcept nogil:
        cdef double length = 1.0, step_ratio = self.decompose_direction()
        if step_ratio > FULL_STEP_RATIO:
            length = self.find_step_length()
        cdef bint is_blocked = self.move_free_entries(self.direction, length)
        cdef Group* group
        cdef Py_ssize_t g, i
        for g in range(self.group_count):
            group = self.groups + g
            if group.norm + group.radial_step <= 0.0 and (
                self.compute_norm(group) < COLLAPSED_NORM_RATIO * group.norm
            ):
                is_blocked = True
                for i in group.rows[:group.size]:
                    set_element(self.point, i, extend_scalar(0.0))
        self.update_norms()
        if is_blocked:
            return True
        self.step_count += 1
        if step_ratio > CONVERGED_STEP_RATIO and self.step_count < MAX_STEPS:
            return True
        is_blocked = self.move_along_null_vectors()
        self.update_norms()
        return is_blocked

    cdef double decompose_direction(self) noexcept nogil:
        """Set each group's two steps, and return the largest step over its norm."""
        cdef Group* group
        cdef double step, ratio = 0.0
        cdef Py_ssize_t a, g
        for g in range(self.group_count):
            group = self.groups + g
            group.radial_step = group.tangential_step = 0.0
        for a in range(self.factor.size):
            group = self.row_groups[self.free[a]]
            if group:
                step = self.direction.high[a]
                group.radial_step += step * (self.point.high[self.free[a]] / group.norm)
        for a in range(self.factor.size):
            group = self.row_groups[self.free[a]]
            if group:
                step = group.radial_step * (self.point.high[self.free[a]] / group.norm)
                step = self.direction.high[a] - step
                group.tangential_step = hypot(group.tangential_step, step)
                step = max(group.tangential_step, fabs(group.radial_step))
                ratio = max(ratio, step / group.norm)
        return ratio

    cdef double find_step_length(self) noexcept nogil:
        """Minimise the model along `direction`, by bisection on its derivative."""
        cdef Bracket bracket = Bracket(0.0, MAX_STEP_LENGTH, 0)
        cdef Extended term, product = extend_scalar(0.0)
        cdef Group* group
        cdef double derivative, radial, tangential, slope, length = 0.0, trial = 1.0
        cdef Py_ssize_t a, g
        for a in range(self.factor.size):
            term = self.compute_derivative(self.free[a])
            term = multiply_extended(term, get_element(self.direction, a))
            product = add_extended(product, term)
        # Along a Newton direction, the curvature is the negated derivative.
        cdef double initial_derivative = round_scalar(product)
        cdef double curvature = -initial_derivative
        for g in range(self.group_count):
            group = self.groups + g
            if group.norm:
                curvature -= group.threshold * group.tangential_step**2 / group.norm
        while trial != length:
            length = trial
            derivative = initial_derivative + length * max(curvature, 0.0)
            for g in range(self.group_count):
                group = self.groups + g
                radial = group.norm + length * group.radial_step
                tangential = length * group.tangential_step
                slope = radial * group.radial_step + tangential * group.tangential_step
                slope = slope and slope / hypot(radial, tangential)
                derivative += group.threshold * (slope - group.radial_step)
            trial = update_bracket(&bracket, length, -derivative, INFINITY)
        return length

    cdef bint release_constraints(self) noexcept nogil:
        cdef bint is_released = ExtendedActiveSetSolver.release_constraints(self)
        cdef Group* group
        cdef Py_ssize_t g
        for g in range(self.group_count):
            group = self.groups + g
            if group.norm == 0.0 and group.release_count < MAX_GROUP_RELEASES:
                is_released |= self.release_group(group)
        self.update_norms()
        self.step_count = 0
        return is_released

    cdef double compute_descent(self, Py_ssize_t i) noexcept nogil:
        """Return the negated derivative of a member at 0, projected on its cone."""
        cdef double derivative = round_scalar(self.compute_derivative(i))
        return clamp(-derivative, self.entries[i].lower, self.entries[i].upper)

    cdef bint release_group(self, Group* group) noexcept nogil:
        """Minimise along the steepest descent, and return whether the group left 0."""
        cdef double* unit = self.direction.high
        cdef const double* row
        cdef double norm = 0.0, curvature = self.get_terms(group.rows[0]).quadratic
        cdef Py_ssize_t i, j
        for i in group.rows[:group.size]:
            unit[i] = self.compute_descent(i)
            norm = hypot(norm, unit[i])
        if not norm > group.threshold * (1.0 + 4 * group.size * DBL_EPSILON):
            return False
        for i in group.rows[:group.size]:
            unit[i] /= norm
        for i in group.rows[:group.size]:
            row = self.matrix.entries.high + i * self.matrix.pitch
            for j in group.rows[:group.size]:
                curvature += unit[i] * row[j] * unit[j]
            curvature += DBL_EPSILON * row[i] * unit[i] ** 2  # The sum's rounding.
        cdef double length = (norm - group.threshold) / curvature
        if not 0.0 < length < INFINITY:
            return False
        for i in group.rows[:group.size]:
            set_element(self.point, i, extend_scalar(length * unit[i]))
            self.add_hessian_row(i, get_element(self.point, i))
            self.entries[i].is_free = unit[i] != 0.0
        group.release_count += 1
        return True
