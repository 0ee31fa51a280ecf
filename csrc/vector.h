/* A vector of doubles as wide as the instruction set being compiled for.
 * The compiler's vector extension supplies + - * /; the rest is here. */
#ifndef FASTSGD_VECTOR_H
#define FASTSGD_VECTOR_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 8
#define X86(op) _mm512_##op
#elif defined(__AVX2__)
#define LANES 4
#define X86(op) _mm256_##op
#elif defined(__SSE2__)
#define LANES 2
#define X86(op) _mm_##op
#else
#define LANES 2
#endif

#if LANES > 2
#include <immintrin.h>
#elif defined(X86)
#include <emmintrin.h> /* The whole header would double a small module's compile time. */
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define PRIMITIVE static inline __attribute__((always_inline))
#define KNOWN(condition) (__builtin_constant_p(condition) && (condition))

typedef double vec __attribute__((vector_size(8 * LANES)));
typedef double unaligned_vec __attribute__((vector_size(8 * LANES), aligned(8)));
typedef uint64_t vec_bits __attribute__((vector_size(8 * LANES)));

PRIMITIVE vec splat(double x) { return x - (vec){0}; }
PRIMITIVE double get_lane(vec v, ptrdiff_t i) { return v[i]; }
PRIMITIVE vec get_lane_indices(void) {
    static const double numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
    return *(const unaligned_vec *)numbers;
}
PRIMITIVE void prefetch(const void *p) { __builtin_prefetch(p); }

/* Stops the compiler from repeating a load in each instruction that uses the value. */
PRIMITIVE vec keep_in_register(vec v) {
#if LANES > 2
    __asm__("" : "+v"(v));
#endif
    return v;
}

#if LANES > 2
/* The intrinsics for this add a move to clear lanes that the load already clears. */
PRIMITIVE vec load_one(const double *p) {
    vec v;
    __asm__("vmovsd %1, %x0" : "=v"(v) : "m"(*p));
    return v;
}
#endif

/* Loads and stores touch only the first `count` elements; other lanes load as 0. */
#if LANES == 8
#define FIRST(count) ((__mmask8)((1u << (count)) - 1))
PRIMITIVE vec load(const double *p, ptrdiff_t count) {
    if (KNOWN(count == 1)) return load_one(p);
    if (KNOWN(count == LANES)) return *(const unaligned_vec *)p;
    return _mm512_maskz_loadu_pd(FIRST(count), p);
}
PRIMITIVE vec load_floats(const float *p, ptrdiff_t count) {
    return _mm512_cvtps_pd(KNOWN(count == LANES) ? _mm256_loadu_ps(p)
                                                 : _mm256_maskz_loadu_ps(FIRST(count), p));
}
PRIMITIVE void store_partial(double *p, vec v, ptrdiff_t count) {
    _mm512_mask_storeu_pd(p, FIRST(count), v);
}
#elif LANES == 4
#define FIRST(count) ((__m256i)((__v4di){0, 1, 2, 3} < (long long)(count)))
PRIMITIVE vec load(const double *p, ptrdiff_t count) {
    if (KNOWN(count == 1)) return load_one(p);
    if (KNOWN(count == LANES)) return *(const unaligned_vec *)p;
    return _mm256_maskload_pd(p, FIRST(count));
}
PRIMITIVE vec load_floats(const float *p, ptrdiff_t count) {
    __m128i first = (__m128i)((__v4si){0, 1, 2, 3} < (int)count);
    return _mm256_cvtps_pd(KNOWN(count == LANES) ? _mm_loadu_ps(p)
                                                 : _mm_maskload_ps(p, first));
}
PRIMITIVE void store_partial(double *p, vec v, ptrdiff_t count) {
    _mm256_maskstore_pd(p, FIRST(count), v);
}
#else
PRIMITIVE vec load(const double *p, ptrdiff_t count) {
    if (count == LANES) return *(const unaligned_vec *)p;
    return (vec){p[0], 0};
}
PRIMITIVE vec load_floats(const float *p, ptrdiff_t count) {
    return (vec){p[0], count == LANES ? p[1] : 0};
}
PRIMITIVE void store_partial(double *p, vec v, ptrdiff_t count) {
    p[0] = v[0];
    if (count == LANES) p[1] = v[1];
}
#endif

PRIMITIVE void store(double *p, vec v, ptrdiff_t count) {
    if (KNOWN(count == LANES)) *(unaligned_vec *)p = v;
    else if (KNOWN(count == 1)) *p = v[0];
    else store_partial(p, v, count);
}

/* Round every lane to float. */
PRIMITIVE void store_floats(float *p, vec v) {
    typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
    *(floats *)p = __builtin_convertvector(v, floats);
}

/* Element indices[lane] * stride of an array, for each lane. Scalar loads are faster
 * than the gather instructions on most processors. */
typedef struct { ptrdiff_t at[LANES]; } lane_offsets;
#define FOR_EACH_LANE _Pragma("GCC unroll 8") for (int lane = 0; lane < LANES; lane++)

PRIMITIVE lane_offsets make_offsets(const int64_t *indices, ptrdiff_t stride) {
    lane_offsets offsets;
    FOR_EACH_LANE offsets.at[lane] = indices[lane] * stride;
    return offsets;
}
PRIMITIVE vec gather(const double *p, lane_offsets o) {
    return (vec){p[o.at[0]], p[o.at[1]],
#if LANES > 2
                 p[o.at[2]], p[o.at[3]],
#endif
#if LANES > 4
                 p[o.at[4]], p[o.at[5]], p[o.at[6]], p[o.at[7]],
#endif
    };
}
/* Lanes may share an offset. */
PRIMITIVE void scatter_add(double *p, lane_offsets offsets, vec v) {
    FOR_EACH_LANE p[offsets.at[lane]] += v[lane];
}
/* Convert indices in [0, 2^52) to doubles. */
PRIMITIVE vec load_indices(const int64_t *indices) {
    vec_bits bits;
    __builtin_memcpy(&bits, indices, sizeof bits);
    return (vec)(bits | (vec_bits)splat(0x1p52)) - splat(0x1p52);
}

/* a < b ? yes : no */
PRIMITIVE vec select_less(vec a, vec b, vec yes, vec no) {
#if LANES == 8
    return _mm512_mask_blend_pd(_mm512_cmp_pd_mask(a, b, _CMP_LT_OQ), no, yes);
#else
    vec_bits less = (vec_bits)(a < b);
    return (vec)((less & (vec_bits)yes) | (~less & (vec_bits)no));
#endif
}

PRIMITIVE int any_less(vec a, vec b) {
#if LANES == 8
    return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ) != 0;
#elif defined(X86)
    return X86(movemask_pd)((vec)(a < b)) != 0;
#else
    return a[0] < b[0] || a[1] < b[1];
#endif
}

/* vec_min and vec_max return b when either argument is NaN. */
#if defined(X86)
PRIMITIVE vec vec_min(vec a, vec b) { return X86(min_pd)(a, b); }
PRIMITIVE vec vec_max(vec a, vec b) { return X86(max_pd)(a, b); }
PRIMITIVE vec vec_sqrt(vec a) { return X86(sqrt_pd)(a); }
#else
PRIMITIVE vec vec_min(vec a, vec b) { return select_less(a, b, a, b); }
PRIMITIVE vec vec_max(vec a, vec b) { return select_less(b, a, a, b); }
PRIMITIVE vec vec_sqrt(vec a) { return (vec){sqrt(a[0]), sqrt(a[1])}; }
#endif

/* a * b + c, fused where the instruction set can. */
PRIMITIVE vec madd(vec a, vec b, vec c) {
#if defined(__FMA__) && LANES > 2
    return X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
    return (vec)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#else
    return a * b + c;
#endif
}

/* a * b - product exactly, where product is a * b rounded. */
PRIMITIVE vec product_error(vec a, vec b, vec product) {
#if defined(__FMA__) && LANES > 2 || defined(__aarch64__)
    return madd(a, b, -product);
#else
    /* Dekker's algorithm: halves of 26 bits have exact products. */
    vec a_scaled = a * splat(0x1p27 + 1), b_scaled = b * splat(0x1p27 + 1);
    vec a_high = a_scaled - (a_scaled - a), a_low = a - a_high;
    vec b_high = b_scaled - (b_scaled - b), b_low = b - b_high;
    return a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low;
#endif
}

PRIMITIVE double madd_scalar(double a, double b, double c) {
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_fma(a, b, c);
#else
    return a * b + c;
#endif
}

PRIMITIVE double reduce_sum(vec v) {
#if LANES == 8
    return _mm512_reduce_add_pd(v);
#elif LANES == 4
    __m128d half = _mm256_castpd256_pd128(v) + _mm256_extractf128_pd(v, 1);
    return half[0] + half[1];
#else
    return v[0] + v[1];
#endif
}

/* out[i * stride] = reduce_sum(v[i]) for i < 4, up to rounding, with shared shuffles. */
PRIMITIVE void reduce_four_sums(const vec *v, double *out, ptrdiff_t stride) {
#if LANES == 2
    for (int i = 0; i < 4; i++) out[i * stride] = reduce_sum(v[i]);
#else
    __m256d parts[4];
    for (int i = 0; i < 4; i++) {
#if LANES == 8
        parts[i] = _mm512_castpd512_pd256(v[i]) + _mm512_extractf64x4_pd(v[i], 1);
#else
        parts[i] = v[i];
#endif
    }
    __m256d first = _mm256_hadd_pd(parts[0], parts[1]);
    __m256d second = _mm256_hadd_pd(parts[2], parts[3]);
    __m256d sums = _mm256_permute2f128_pd(first, second, 0x21) +
                   _mm256_blend_pd(first, second, 0xC);
    for (int i = 0; i < 4; i++) out[i * stride] = sums[i];
#endif
}

#define SIGN_BIT (UINT64_C(1) << 63)
PRIMITIVE vec vec_abs(vec v) { return (vec)((vec_bits)v & ~SIGN_BIT); }
/* v, negated where `sign` is negative. */
PRIMITIVE vec multiply_by_sign(vec v, vec sign) {
    return (vec)((vec_bits)v ^ ((vec_bits)sign & SIGN_BIT));
}

/* Move between a double's exponent field and the low bits of 2^52 + field. */
PRIMITIVE vec from_exponent_field(vec v) { return (vec)((vec_bits)v << 52); }
PRIMITIVE vec to_exponent_field(vec v) {
    return (vec)((vec_bits)v >> 52 | (vec_bits)splat(0x1p52));
}

/* The high half of a 128-bit product: maps 64 random bits into [0, n). */
PRIMITIVE uint64_t multiply_high(uint64_t bits, uint64_t n) {
    return (uint64_t)((unsigned __int128)bits * n >> 64);
}

#endif
