"""The vector type, and elementary functions on it."""

from libc.stdint cimport int64_t, uint64_t


cdef extern from "vector.h" nogil:
    # Declared as a double so that Cython allows arithmetic. Never compare two.
    ctypedef double vec
    enum: LANES

    ctypedef struct lane_offsets:
        pass

    vec splat(double x)
    double get_lane(vec v, Py_ssize_t i)
    vec get_lane_indices()
    void prefetch(const void* p)
    vec keep_in_register(vec v)
    vec load(const double* p, Py_ssize_t count)
    vec load_floats(const float* p, Py_ssize_t count)
    void store(double* p, vec v, Py_ssize_t count)
    void store_floats(float* p, vec v)
    lane_offsets make_offsets(const int64_t* indices, Py_ssize_t stride)
    vec gather(const double* p, lane_offsets offsets)
    void scatter_add(double* p, lane_offsets offsets, vec v)
    vec load_indices(const int64_t* indices)
    vec select_less(vec a, vec b, vec yes, vec no)
    bint any_less(vec a, vec b)
    vec vec_min(vec a, vec b)
    vec vec_max(vec a, vec b)
    vec vec_sqrt(vec a)
    vec madd(vec a, vec b, vec c)
    vec product_error(vec a, vec b, vec product)
    double madd_scalar(double a, double b, double c)
    double reduce_sum(vec v)
    void reduce_four_sums(const vec* v, double* out, Py_ssize_t stride)
    vec vec_abs(vec v)
    vec multiply_by_sign(vec v, vec sign)
    vec from_exponent_field(vec v)
    vec to_exponent_field(vec v)
    uint64_t multiply_high(uint64_t bits, uint64_t n)


cdef enum:
    MAX_LANES = 8  # Arrays are padded to this, so one layout suits every build.


cdef inline Py_ssize_t pad_size(Py_ssize_t size) noexcept nogil:
    return (size + MAX_LANES - 1) // MAX_LANES * MAX_LANES


cdef inline Py_ssize_t count_lanes(Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return min(stop - start, <Py_ssize_t>LANES)


cdef inline vec clip(vec v, vec lower, vec upper) noexcept nogil:
    # In this order a NaN in v survives, so divergence is not clipped away.
    return vec_min(upper, vec_max(lower, v))


cdef inline vec soft_threshold(vec v, vec threshold) noexcept nogil:
    return v - clip(v, -threshold, threshold)


cdef inline vec positive_part(vec v) noexcept nogil:
    return vec_max(splat(0.0), v)


cdef inline vec evaluate_affine(vec x, double constant, double slope) noexcept nogil:
    return madd(x, splat(slope), splat(constant))


cdef inline vec exp_plus(vec x, vec addend) noexcept nogil:
    """Return exp(x) + addend; exp is 0 below -708.8 and infinite above 709.4."""
    # Adding 2^52 rounds to an integer, and 1023 is the exponent's bias.
    cdef double rounding_shift = 4503599627370496.0 + 1023.0
    x = clip(x, splat(-709.0), splat(710.0))
    cdef vec field = evaluate_affine(x, rounding_shift, 1.4426950408889634)
    cdef vec r = madd(field - splat(rounding_shift), splat(-0.6931471805599453), x)
    # Taylor's series in Estrin's order: narrow rows wait on this latency.
    cdef vec r2 = r * r
    cdef vec r4 = r2 * r2
    cdef vec low = madd(evaluate_affine(r, 1 / 2.0, 1 / 6.0), r2, r + splat(1.0))
    cdef vec middle = madd(
        evaluate_affine(r, 1 / 720.0, 1 / 5040.0),
        r2,
        evaluate_affine(r, 1 / 24.0, 1 / 120.0),
    )
    cdef vec high = madd(
        madd(
            r2,
            splat(1 / 479001600.0),
            evaluate_affine(r, 1 / 3628800.0, 1 / 39916800.0),
        ),
        r2,
        evaluate_affine(r, 1 / 40320.0, 1 / 362880.0),
    )
    cdef vec series = madd(high, r4 * r4, madd(middle, r4, low))
    return madd(series, from_exponent_field(field), addend)


cdef inline vec exp(vec x) noexcept nogil:
    return exp_plus(x, splat(0.0))


cdef inline vec log_from_parts(vec e, vec f) noexcept nogil:
    """Return e·ln(2) + 2·artanh(f), for |f| <= 0.172."""
    cdef vec square = f * f
    cdef vec series = splat(2 / 21.0)
    cdef int term
    for term in range(17, 0, -4):  # Two terms at a time halve the latency.
        series = madd(
            series,
            square * square,
            evaluate_affine(square, 2.0 / term, 2.0 / (term + 2)),
        )
    return madd(e, splat(0.6931471805599453), series * f)


cdef inline vec log(vec x) noexcept nogil:
    """Return ln(x) for positive finite x; about -709 for 0."""
    # x = 2^e m with m in [sqrt(1/2), sqrt(2)), and ln(m) = 2 artanh(f).
    cdef vec field = to_exponent_field(x * splat(1.4142135623730951))
    cdef vec power = vec_max(from_exponent_field(field), splat(2.2250738585072014e-308))
    cdef vec e = field - splat(4503599627370496.0 + 1023.0)
    return log_from_parts(e, (x - power) / (x + power))


cdef inline vec log1p_of_fraction(vec x) noexcept nogil:
    """Return ln(1 + x) for x in [0, 1], with one division."""
    cdef vec e = select_less(x, splat(0.41421356237309503), splat(0.0), splat(1.0))
    return log_from_parts(e, (x - e) / (x + (e + splat(2.0))))


cdef inline vec log1p(vec x) noexcept nogil:
    cdef vec rounded = x + splat(1.0)
    return log(rounded) + (x - (rounded - splat(1.0))) / rounded
