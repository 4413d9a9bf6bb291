// One embedding at a time: reading it, its norm, and the backward of its normalization.
#pragma once

#include "formats.h"

namespace fps::FPS_ISA {

FPS_INLINE float from_bfloat16(std::uint16_t bits) {
  return bit_cast<float>(std::uint32_t(bits) << 16);
}

// Branch-free, so that it vectorizes, and right with denormals flushed.
FPS_INLINE float from_float16(std::uint16_t bits) {
  const std::uint32_t sign = std::uint32_t(bits & 0x8000) << 16;
  const std::int32_t magnitude = bits & 0x7fff;
  const std::uint32_t normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  const std::uint32_t denormal = bit_cast<std::uint32_t>(float(magnitude) * 0x1p-24f);
  const std::uint32_t is_denormal = -std::uint32_t(magnitude < 0x400);
  return bit_cast<float>(sign | (denormal & is_denormal) | (normal & ~is_denormal));
}

template <class Stored, class T, class Convert>
FPS_INLINE void convert_row(const Matrix& x, Index row, Index d, T* __restrict to,
                            Convert convert) {
  const Stored* from = static_cast<const Stored*>(x.data) + row * x.row_stride;
  // Rows are mostly read in order, with too much work between them for the hardware to see it.
  const std::uintptr_t ahead = std::uintptr_t(from) + 8 * x.row_stride * sizeof(Stored);
  for (Index at = 0; at < min<Index>(d * sizeof(Stored), 512); at += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + at));
  if (x.col_stride == 1)
    for (Index k = 0; k < d; ++k) to[k] = convert(from[k]);
  else
    for (Index k = 0; k < d; ++k) to[k] = convert(from[k * x.col_stride]);
}

// Row `row` of x as contiguous T: in place if it is that already, else in `spare`.
template <class T>
const T* read_row(const Matrix& x, Index row, Index d, T* spare) {
  if (Plain<T>::stores(x.dtype) && x.col_stride == 1)
    return static_cast<const T*>(x.data) + row * x.row_stride;
  const auto cast = [](auto value) { return T(value); };
  switch (x.dtype) {
    case DType::kFloat16:
      convert_row<std::uint16_t>(x, row, d, spare, [](auto v) { return from_float16(v); });
      break;
    case DType::kBFloat16:
      convert_row<std::uint16_t>(x, row, d, spare, [](auto v) { return from_bfloat16(v); });
      break;
    case DType::kFloat32:
      convert_row<float>(x, row, d, spare, cast);
      break;
    case DType::kFloat64:
      convert_row<double>(x, row, d, spare, cast);
      break;
  }
  return spare;
}

// Slow, for a sum of products that may have left fp32's range.
template <class T>
FPS_INLINE double wide_dot(const T* a, const T* b, Index d) {
  double total = 0;
  for (Index k = 0; k < d; ++k) total += double(a[k]) * b[k];
  return total;
}

// The unit row is x * inverse. `radial` is inverse again where the unit row's length is held at 1,
// and 0 where it is not: without normalization, and below eps.
template <class T>
struct Norm {
  T inverse, radial;
};

template <class T>
FPS_INLINE Norm<T> measure(const T* x, Index d, double eps) {
  double squares = dot(x, x, d);
  if (squares == 0 || squares == kInf<double>) squares = wide_dot(x, x, d);
  const double norm = __builtin_sqrt(squares);
  if (norm < eps) return {T(norm == 0 ? 1 : 1 / eps), 0};
  return {T(1 / norm), T(1 / norm)};
}

template <class T>
FPS_INLINE Norm<T> measure(const Job& job, const T* x) {
  return job.normalize ? measure(x, job.d, job.norm_eps) : Norm<T>{1, 0};
}

// The largest power of two up to x. Multiplying by it rounds nothing.
template <class T>
FPS_INLINE T leading_power(T x) {
  return bit_cast<T>(bit_cast<Int<T>>(x) >> kMantissaBits<T> << kMantissaBits<T>);
}

// to += coefficient * (x / norm), in an order that keeps each step in range.
template <class T>
FPS_INLINE void add_unit_row(T* to, T coefficient, const T* x, Norm<T> norm, Index d) {
  for (Index k = 0; k < d; ++k) to[k] += coefficient * (x[k] * norm.inverse);
}

// Rounds to nearest even.
FPS_INLINE std::uint16_t to_bfloat16(float x) {
  const std::uint32_t bits = bit_cast<std::uint32_t>(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 1 << 22) >> 16;
}

// One row of a gradient: T, or bf16 if `narrow`. Nothing is written if `data` is null.
struct GradientRow {
  void* data;
  bool narrow;
  Index row;
};

// `pull * factor` is the gradient at the unit row, over scale and the norm. Writes the gradient at
// x to `out`, which may be `pull` itself, and returns the row's part of the scale's gradient.
// Without normalization, x is needed only for that part, and may be null.
template <class T>
FPS_INLINE T finish_row(const T* x, const T* pull, T factor, T radial, T scale, Index d,
                        GradientRow out) {
  const T along = x ? dot(x, pull, d) * factor : 0;
  const T pull_scale = scale * factor, unit_scale = scale * along * radial;
  const auto write = [&](auto* to, auto convert) {
    for (Index k = 0; k < d; ++k)
      to[k] = convert(pull[k] * pull_scale - (x ? x[k] * radial * unit_scale : 0));
  };
  if (out.narrow)
    write(static_cast<std::uint16_t*>(out.data) + out.row * d, [](T g) { return to_bfloat16(g); });
  else if (out.data)
    write(static_cast<T*>(out.data) + out.row * d, [](T g) { return g; });
  return along;
}

}  // namespace fps::FPS_ISA
