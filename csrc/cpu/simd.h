// Vectors of FPS_VECTOR_BYTES bytes, on the compiler's vector extensions.
//
// Everything from here on lives in a namespace named after the instruction set and calls no
// template of the standard library: the linker keeps one copy of such a function, and it could keep
// the AVX-512 one.
#pragma once

#include <type_traits>
#include <utility>

#include "../arena.h"
#include "job.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// A user's -march=native can switch AVX-512 on in the narrower builds too.
#if FPS_VECTOR_BYTES == 64 && defined(__AVX512DQ__) && defined(__AVX512BW__)
#define FPS_AVX512
#if defined(__AVX512BF16__)
#define FPS_BFLOAT16_PAIRS
#endif
#endif
#if defined(FPS_AVX512) || (FPS_VECTOR_BYTES == 32 && defined(__AVX2__))
#define FPS_PAIRS
#endif

#define FPS_INLINE inline __attribute__((always_inline))

namespace fps::FPS_ISA {

template <class T>
FPS_INLINE T min(T a, T b) {
  return b < a ? b : a;
}
// Returns `a` if either is NaN.
template <class T>
FPS_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

template <class To, class From>
FPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
struct Simd {
  using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  typedef T Vec __attribute__((vector_size(FPS_VECTOR_BYTES)));
  typedef Int IntVec __attribute__((vector_size(FPS_VECTOR_BYTES)));
};
template <class T>
using Vec = typename Simd<T>::Vec;
template <class T>
using Int = typename Simd<T>::Int;
template <class T>
using IntVec = typename Simd<T>::IntVec;

template <class T>
constexpr int kLanes = FPS_VECTOR_BYTES / sizeof(T);
template <class T>
constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
template <class T>
constexpr T kInf = T(__builtin_inf());
// Running maxima start here and not at -inf, so that a masked logit minus its shift is never NaN.
template <class T>
constexpr T kLowest = T(sizeof(T) == 4 ? -__FLT_MAX__ : -__DBL_MAX__);

template <class T>
FPS_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}
// The first `count` lanes, and zeros.
template <class T>
FPS_INLINE Vec<T> load_first(const T* from, Index count) {
#if defined(FPS_AVX512)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1 << count) - 1, from);
#endif
  Vec<T> v{};
  __builtin_memcpy(&v, from, count * sizeof(T));
  return v;
}
template <class T>
FPS_INLINE void store(T* to, Vec<T> v) {
  __builtin_memcpy(to, &v, sizeof v);
}
template <class T>
FPS_INLINE Vec<T> splat(T x) {
  return x - Vec<T>{};
}

template <class T>
FPS_INLINE Vec<T> abs(Vec<T> x) {
  return bit_cast<Vec<T>>(bit_cast<IntVec<T>>(x) & ~bit_cast<IntVec<T>>(-Vec<T>{}));
}

template <class T>
FPS_INLINE void fill(T* to, Index count, T value) {
  for (Index i = 0; i < count; ++i) to[i] = value;
}

// The first (kHalf = 0) or second halves of a and b, interleaved.
template <class T, int kHalf, int... kLane>
FPS_INLINE Vec<T> zip(Vec<T> a, Vec<T> b, std::integer_sequence<int, kLane...>) {
  constexpr int L = kLanes<T>;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kLane / 2 + kHalf * L / 2 + kLane % 2 * L)...);
#else
  return __builtin_shuffle(a, b, IntVec<T>{(kLane / 2 + kHalf * L / 2 + kLane % 2 * L)...});
#endif
}
template <class T, int kHalf>
FPS_INLINE Vec<T> zip(Vec<T> a, Vec<T> b) {
  return zip<T, kHalf>(a, b, std::make_integer_sequence<int, kLanes<T>>());
}

struct Add {
  template <class V>
  FPS_INLINE V operator()(V a, V b) const {
    return a + b;
  }
};
struct Max {
  template <class V>
  FPS_INLINE V operator()(V a, V b) const {
    return max(a, b);
  }
};

// Lane r of the result is `op` over the lanes of v[r]. Overwrites v.
template <class T, class Op>
FPS_INLINE Vec<T> reduce_each(Vec<T> (&v)[kLanes<T>], Op op) {
#pragma GCC unroll 4
  for (int half = kLanes<T> / 2; half > 0; half /= 2)
#pragma GCC unroll 8
    for (int r = 0; r < half; ++r)
      v[r] = op(zip<T, 0>(v[r], v[r + half]), zip<T, 1>(v[r], v[r + half]));
  return v[0];
}

template <class T>
FPS_INLINE T sum_lanes(Vec<T> v) {
#pragma GCC unroll 4
  for (int half = kLanes<T> / 2; half > 0; half /= 2) v = zip<T, 0>(v, v) + zip<T, 1>(v, v);
  return v[0];
}

template <class T>
FPS_INLINE T dot(const T* a, const T* b, Index count) {
  constexpr int L = kLanes<T>;
  Vec<T> even{}, odd{};
  Index i = 0;
  for (; i + 2 * L <= count; i += 2 * L)
    even += load(a + i) * load(b + i), odd += load(a + i + L) * load(b + i + L);
  if (i + L <= count) even += load(a + i) * load(b + i), i += L;
  T total = sum_lanes<T>(even + odd);
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

// Transposes one square of kLanes x kLanes.
template <class T>
FPS_INLINE void transpose(const T* from, Index from_stride, T* to, Index to_stride) {
  constexpr int L = kLanes<T>;
  Vec<T> v[L], next[L];
#pragma GCC unroll 16
  for (int r = 0; r < L; ++r) v[r] = load(from + r * from_stride);
#pragma GCC unroll 4
  for (int round = 1; round < L; round *= 2) {
#pragma GCC unroll 8
    for (int r = 0; r < L / 2; ++r) {
      next[2 * r] = zip<T, 0>(v[r], v[r + L / 2]);
      next[2 * r + 1] = zip<T, 1>(v[r], v[r + L / 2]);
    }
#pragma GCC unroll 16
    for (int r = 0; r < L; ++r) v[r] = next[r];
  }
#pragma GCC unroll 16
  for (int r = 0; r < L; ++r) store(to + r * to_stride, v[r]);
}

// 2^f for |f| <= 1/2, and exactly 1 at 0.
template <class T>
FPS_INLINE Vec<T> exp2_fraction(Vec<T> f) {
  if constexpr (sizeof(T) == 4) {
    // Minimax fit, relative error 1e-7.
    return 1.f + f * (0.693146978f +
                      f * (0.240222421f +
                           f * (0.0555073374f + f * (0.00967151281f + f * 0.00132647272f))));
  } else {
    const Vec<T> x = f * 0.6931471805599453;
    Vec<T> taylor = splat<T>(1);
#pragma GCC unroll 13
    for (int k = 13; k > 0; --k) taylor = 1. + taylor * (x * (1. / k));
    return taylor;
  }
}

// e^x for x that does not overflow. -inf gives 0 and NaN gives NaN.
template <class T>
FPS_INLINE Vec<T> exp(Vec<T> x) {
  Vec<T> t = x * T(1.4426950408889634);
#if defined(FPS_AVX512)
  if constexpr (sizeof(T) == 4) {
    const Vec<T> f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(0xffff, exp2_fraction<T>(f), t - f);
  }
#endif
  constexpr int kBias = sizeof(T) == 4 ? 127 : 1023;
  // Adding this rounds t to an integer and leaves its biased exponent in the low bits.
  constexpr T kRound = T(1.5) * T(Int<T>(1) << kMantissaBits<T>) + kBias;
  t = max(t, splat<T>(-kBias));
  const Vec<T> rounded = t + kRound;
  const auto power = bit_cast<Vec<T>>(bit_cast<IntVec<T>>(rounded) << kMantissaBits<T>);
  return exp2_fraction<T>(t - (rounded - kRound)) * power;
}

// log(1 + x) for x from 0 to half the largest number. NaN gives NaN.
template <class T>
FPS_INLINE Vec<T> log1p(Vec<T> x) {
  // 1 + x = 2^k * (1 + f), with 1 + f within a factor of sqrt(2) of 1.
  const IntVec<T> one = bit_cast<IntVec<T>>(splat<T>(1));
  const Vec<T> whole = x + T(1);
  const IntVec<T> k =
      (bit_cast<IntVec<T>>(whole * T(1.4142135623730951)) - one) >> kMantissaBits<T>;
  const Vec<T> f = k == 0 ? x : whole * bit_cast<Vec<T>>(one - (k << kMantissaBits<T>)) - T(1);
  // log(1 + f) = 2 atanh(s)
  const Vec<T> s = f / (f + T(2));
  Vec<T> series{};
#pragma GCC unroll 11
  for (int odd = sizeof(T) == 4 ? 9 : 21; odd > 0; odd -= 2) series = T(2) / odd + series * (s * s);
  return __builtin_convertvector(k, Vec<T>) * T(0.6931471805599453) + s * series;
}

// Flushes denormals to zero on this thread while it lives: a sharp softmax is full of them, and
// many CPUs take a hundred cycles over each.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlush); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlush = 0x8040;  // MXCSR.FTZ and DAZ
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlush = 1 << 24;  // FPCR.FZ
  static std::uint64_t read() {
    std::uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif
  std::uint64_t saved_;
};

}  // namespace fps::FPS_ISA
