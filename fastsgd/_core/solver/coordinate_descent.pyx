"""Accelerated block coordinate descent for the Newton subproblem.

Sweeps skip the blocks that are firmly at a zero or a bound, and check those at the end
(shrinking). The order is cyclic while that converges fast, and random otherwise, since
columns with a common factor make every fixed order slow.

Yuan, Ho and Lin, "An improved GLMNET for l1-regularized logistic regression", Journal
of Machine Learning Research 13, 2012.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY, fabs
from libc.stdint cimport int64_t

from fastsgd._core.arrays cimport clamp, clear_array, copy_array
from fastsgd._core.coordinates cimport (
    GROUP_SCRATCH_ROWS,
    MAX_UNINTERRUPTED_ENTRIES,
    Coordinate,
    Sweep,
    SweepStatistics,
)
from fastsgd._core.layout cimport Buffer
from fastsgd._core.sampling cimport generate_index
from fastsgd._core.solver.coordinate_acceleration cimport (
    MAX_HISTORY,
    SubspaceAccelerator,
)
from fastsgd._core.solver.coordinate_backend cimport CoordinateBackend
from fastsgd._core.solver.coordinate_candidates cimport CandidateSet
from fastsgd._core.solver.penalty cimport BALL
from fastsgd._core.solver.subproblem cimport NewtonModel
from fastsgd._core.vector cimport pad_size


cdef enum:
    MAX_SWEEPS = 300  # Beyond this, a new Hessian and new candidates gain more.
    # The remaining thresholds are heuristics that trade sweeps against other work.
    MAX_CYCLIC_SWEEPS = 10  # After a longer solve, the order stays random.
    SHORT_HISTORY = 2
    # A sweep must read this many entries per entry of a vector, for a short history and
    # for the longest, to outweigh the cost of acceleration.
    SHORT_HISTORY_WORK = 3
    LONG_HISTORY_WORK = 40


# A Newton step leaves a fraction of its gain that is about its gain over the objective.
# The last sweep may gain this multiple of that fraction, within the two limits.
cdef double FORCING_FACTOR = 0.1
cdef double MIN_FORCING, MAX_FORCING
MIN_FORCING, MAX_FORCING = 1e-8, 0.03
# A sweep meets the violations before it removes them, and leaves about this fraction.
cdef double REMAINING_VIOLATION = 0.5
# The search for a multiplier needs solutions that vary consistently with it.
cdef double CONSTRAINED_FORCING = 1e-6
# Relative to the objective, the gains that rounding the gradient and the model explain.
cdef double NOISE_GAIN = 1e-31
cdef double MIN_MEASURABLE_GAIN = 1e-17
# A sweep that gains less of what the groups' metrics predict has overshot.
cdef double MIN_GAIN_RATIO = 0.1


@cython.final
cdef class CoordinateDescent(NewtonModel):
    """`forcing_term` is the fraction of `gap_tolerance` that the solution aims for."""

    cdef CoordinateBackend backend
    cdef CandidateSet candidates
    cdef SubspaceAccelerator accelerator
    cdef Buffer solution_memory, group_scratch, zero_product, order
    cdef const double* base
    cdef Sweep sweep
    cdef Py_ssize_t active_count  # The blocks at the start of the order.
    cdef Py_ssize_t unchecked_entries  # Read since the last check for signals.
    cdef bint is_shuffled
    cdef int64_t draw_count
    cdef double norm_penalty  # in the last sweep of the active blocks
    cdef double l2, l1  # for which `forcing_term` was tightened
    # The last multiplier of this subproblem, and the constraint's value for it.
    cdef double last_multiplier, last_extent

    def __init__(self, CoordinateBackend backend):
        cdef Py_ssize_t size = backend.problem.parameter_count
        self.backend, self.hessian = backend, backend.hessian
        self.candidates = CandidateSet(backend)
        self.accelerator = SubspaceAccelerator(self.candidates)
        self.solution_memory, self.forcing_term = Buffer(size), 1.0
        self.initialize(backend.problem.penalty, size, self.solution_memory.start)
        self.order = Buffer(size)
        self.group_scratch = Buffer(
            GROUP_SCRATCH_ROWS * pad_size(self.candidates.max_block_size)
        )
        if self.penalty.group_count:
            self.zero_product = Buffer(max(size, backend.view.product_size))

    cdef double minimize(
        self, const double* base, const double* gradient, double accuracy, bint _refine
    ) except? -1:
        self.base = base
        self.last_multiplier = INFINITY
        if self.l2 != self.penalty.l2 or self.l1 != self.penalty.l1:
            self.l2, self.l1, self.forcing_term = self.penalty.l2, self.penalty.l1, 1.0
        copy_array(self.solution, base, self.size)
        self.candidates.select_groups(base, gradient, self.multiplier)
        self.accelerator.reserve_memory()
        self.prepare_sweep()
        # The gap is of first order in the multiplier's error, and the model of second.
        accuracy = max(accuracy, 1e-3 * self.gap_tolerance**2 / self.objective)
        with nogil:
            self.solve(accuracy)
            return self.finish_solution()

    cdef void prepare_sweep(self) noexcept:
        cdef Sweep* sweep = &self.sweep
        cdef Py_ssize_t b
        sweep.hessian, sweep.metric_factor = self.backend.view, 1.0
        sweep.coordinates = self.candidates.coordinates
        sweep.blocks = self.candidates.blocks
        sweep.order = <Py_ssize_t*>self.order.start
        sweep.x, sweep.scratch = self.accelerator.iterate, self.group_scratch.start
        sweep.product = sweep.x + self.accelerator.product_offset
        if self.zero_product is not None:
            sweep.zero_product = self.zero_product.start
        for b in range(self.candidates.block_count):
            sweep.order[b] = b

    cdef void write_base(self, double* vector) noexcept nogil:
        cdef Py_ssize_t a, offset = self.accelerator.product_offset
        cdef Py_ssize_t product_size = self.backend.view.product_size
        clear_array(vector, offset)
        for a in range(self.candidates.count):
            vector[a] = self.base[self.candidates.indices[a]]
        copy_array(vector + offset, self.backend.initial_product, product_size)

    cdef void load_solution(self) noexcept nogil:
        """Move the iterate to `solution`, clipped to the bounds.

        The product is recomputed, since a poor multiplier leaves rounding errors in it.
        """
        cdef const Coordinate* coordinate
        cdef Py_ssize_t a
        cdef double value
        self.write_base(self.sweep.x)
        for a in range(self.candidates.count):
            coordinate = &self.candidates.coordinates[a]
            value = self.solution[self.candidates.indices[a]]
            self.accelerator.move_coordinate(
                self.sweep.x, a, clamp(value, coordinate.lower, coordinate.upper)
            )

    cdef double finish_solution(self) noexcept nogil:
        """Add the intercepts' steps to `solution`, and return the model's decrease."""
        cdef double* reverse_step = self.accelerator.step
        if self.penalty.constraint:  # The search may have blended two solutions.
            self.load_solution()
            self.candidates.set_multiplier(0.0)
        self.write_base(reverse_step)
        self.accelerator.add_vector(reverse_step, -1.0, self.sweep.x)
        self.backend.add_intercept_steps(
            reverse_step, self.sweep.product, self.solution + self.penalty.size
        )
        return (
            self.backend.intercept_gain + self.accelerator.compute_change(reverse_step)
        )

    cdef int solve_for_multiplier(self, double multiplier) except -1 nogil:
        cdef Py_ssize_t a
        self.candidates.set_multiplier(multiplier)
        self.load_solution()
        self.run_sweeps()
        for a in range(self.candidates.count):
            self.solution[self.candidates.indices[a]] = self.sweep.x[a]
        if self.penalty.constraint:
            self.estimate_sensitivity(multiplier)
        return 0

    cdef int run_sweeps(self) except -1 nogil:
        """Sweep until the stopping rule holds."""
        cdef const SweepStatistics* statistics = &self.sweep.statistics
        cdef Py_ssize_t sweep_count, max_history = SHORT_HISTORY
        cdef double total_gain = 0.0
        cdef bint has_overshot
        self.active_count = self.candidates.block_count
        self.accelerator.history_size = 0
        self.sweep.shrinking_gain = 0.0
        for sweep_count in range(1, MAX_SWEEPS + 1):
            self.is_shuffled |= sweep_count > MAX_CYCLIC_SWEEPS
            if self.is_shuffled:
                self.shuffle_blocks()
            self.accelerator.begin_sweep(max_history)
            self.sweep_blocks(0, self.active_count)
            self.accelerator.end_sweep()
            has_overshot = self.correct_metrics()
            total_gain += statistics.gain
            self.norm_penalty = statistics.norm_penalty
            max_history = self.choose_history_size()
            self.sweep.shrinking_gain = statistics.max_gain
            if sweep_count == MAX_SWEEPS:
                break
            if not has_overshot and self.is_accurate(total_gain):
                self.sweep_blocks(self.active_count, self.candidates.block_count)
                if self.is_accurate(total_gain):
                    break
            elif max_history > 1:
                total_gain += self.accelerator.extrapolate_iterates()
        return 0

    cdef int sweep_blocks(self, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
        """Update a range of the order, and end the active blocks after those kept."""
        cdef Sweep* sweep = &self.sweep
        sweep.statistics = SweepStatistics(0.0, 0.0, 0.0, 0.0, 0.0, 0)
        sweep.position, sweep.kept_stop, sweep.stop = start, start, stop
        sweep.entry_limit = MAX_UNINTERRUPTED_ENTRIES - self.unchecked_entries
        while True:
            self.backend.kernels.run_sweep(sweep)
            if sweep.statistics.entry_count < sweep.entry_limit:
                break
            sweep.entry_limit = sweep.statistics.entry_count + MAX_UNINTERRUPTED_ENTRIES
            with gil:
                PyErr_CheckSignals()
        self.unchecked_entries = (
            MAX_UNINTERRUPTED_ENTRIES - sweep.entry_limit + sweep.statistics.entry_count
        )
        self.unchecked_entries += self.accelerator.vector_size
        self.active_count = sweep.kept_stop
        return 0

    cdef void shuffle_blocks(self) noexcept nogil:
        cdef Py_ssize_t* order = self.sweep.order
        cdef Py_ssize_t b, partner
        for b in range(1, self.active_count):
            partner = generate_index(b + 1, 0, self.draw_count + b)
            order[b], order[partner] = order[partner], order[b]
        self.draw_count += self.active_count

    cdef bint correct_metrics(self) noexcept nogil:
        """Enlarge the groups' metrics if the sweep has overshot; return whether so."""
        cdef double predicted_gain = self.sweep.statistics.gain
        if self.candidates.block_count == self.candidates.count:
            return False
        if predicted_gain <= MIN_MEASURABLE_GAIN * self.objective or (
            self.accelerator.compute_change(self.accelerator.history[0])
            >= MIN_GAIN_RATIO * predicted_gain
        ):
            return False
        self.candidates.clear_metrics()
        self.sweep.metric_factor *= 1.5
        return True

    cdef Py_ssize_t choose_history_size(self) noexcept nogil:
        """Return how many steps to keep; 1 turns acceleration off."""
        cdef double work = self.sweep.statistics.entry_count
        work /= self.accelerator.vector_size
        if work >= LONG_HISTORY_WORK or self.is_shuffled:
            return MAX_HISTORY
        return SHORT_HISTORY if work >= SHORT_HISTORY_WORK else 1

    cdef bint is_accurate(self, double total_gain) noexcept nogil:
        """Return whether the last sweep has changed little enough to stop."""
        cdef const SweepStatistics* statistics = &self.sweep.statistics
        cdef double forcing = clamp(
            FORCING_FACTOR * total_gain / self.objective, MIN_FORCING, MAX_FORCING
        )
        if self.penalty.constraint:
            forcing = CONSTRAINED_FORCING
        if not statistics.gain > max(forcing * total_gain, NOISE_GAIN * self.objective):
            return True
        # Scaling the dual point to within the thresholds costs a first-order term.
        cdef double violation = REMAINING_VIOLATION * statistics.max_relative_violation
        cdef double gap = statistics.gain + min(
            violation * (self.norm_penalty + violation * self.objective),
            statistics.quadratic_gap,
        )
        return (
            gap <= self.forcing_term * self.gap_tolerance
            and statistics.gain <= MAX_FORCING * total_gain
            and not self.penalty.constraint
        )

    cdef void estimate_sensitivity(self, double multiplier) noexcept nogil:
        """Use the secant through the last two solutions, or else the diagonal."""
        cdef const double* x = self.solution
        cdef double extent = self.penalty.evaluate_constraint(x)
        cdef double secant = (self.last_extent - extent) / (
            multiplier - self.last_multiplier
        )
        cdef double quadratic = self.penalty.get_terms(multiplier).quadratic
        cdef const Coordinate* coordinate
        cdef Py_ssize_t a, j
        self.last_multiplier, self.last_extent = multiplier, extent
        self.constraint_sensitivity, self.gradient_size = 0.0, 1e-300
        for a in range(self.candidates.count):
            j, coordinate = self.candidates.indices[a], &self.candidates.coordinates[a]
            self.gradient_size = max(
                self.gradient_size,
                fabs(self.candidates.gradient[j])
                + coordinate.column.curvature * fabs(x[j] - self.base[j]),
            )
            if coordinate.lower < x[j] < coordinate.upper and x[j]:
                self.constraint_sensitivity += self.penalty.get_normal(x, j) ** 2 / (
                    coordinate.column.curvature + quadratic
                )
        if 0.0 < secant < INFINITY:
            self.constraint_sensitivity = (
                secant * extent if self.penalty.constraint == BALL else secant
            )
