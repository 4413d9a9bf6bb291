// The one matrix product behind all three passes, and the two formats it multiplies in.
#pragma once

#include "simd.h"

namespace fps::FPS_ISA {

// A format says what one word of an operand holds. Here it is one number.
template <class T>
struct Plain {
  using Word = T;
  static constexpr int kPerWord = 1;
  static constexpr DType kDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  static FPS_INLINE Vec<T> multiply_add(Vec<T> sum, Vec<T> a, Vec<T> b) { return sum + a * b; }
};

#if defined(FPS_BFLOAT16_PAIRS)
// Two bf16 numbers a word, neighbours along the summed index. Products are exact, sums are fp32.
struct BFloat16Pairs {
  using Word = float;
  static constexpr int kPerWord = 2;
  static constexpr DType kDType = DType::kBFloat16;
  static FPS_INLINE Vec<float> multiply_add(Vec<float> sum, Vec<float> a, Vec<float> b) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
  // to[i] = (from[2i], from[2i + 1]); `count` numbers, a whole number of vectors.
  static FPS_INLINE void pair_along(const float* from, Index count, float* to) {
    for (Index i = 0; i < count; i += 16) {
      const __m256bh narrow = _mm512_cvtneps_pbh(load(from + i));
      __builtin_memcpy(to + i / 2, &narrow, sizeof narrow);
    }
  }
  // to[i] = (a[i], b[i])
  static FPS_INLINE void pair_across(const float* a, const float* b, Index count, float* to) {
    typedef std::int16_t Halves __attribute__((vector_size(64)));
    constexpr Halves kZip = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                             8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    for (Index i = 0; i < count; i += 16) {
      const auto both = bit_cast<__m512i>(_mm512_cvtne2ps_pbh(load(b + i), load(a + i)));
      _mm512_storeu_si512(to + i, _mm512_permutexvar_epi16(bit_cast<__m512i>(kZip), both));
    }
  }
};
#endif

// c[r, v] (+)= sum over k of a[r, k] * b[k, v]. `a` is read a word at a time with any strides, so
// it needs no packing; b and c are read in vectors.
template <class T>
struct Product {
  const T* a;
  Index a_row, a_step;
  const T* b;
  Index b_step;
  T* c;
  Index c_row;
  Index depth;
  bool accumulate;
};

#if defined(FPS_AVX512) || defined(__aarch64__)
constexpr int kTileVectors = 4;  // 32 registers: 6 x 4 sums
#else
constexpr int kTileVectors = 2;  // 16 registers: 6 x 2 sums
#endif

template <class Format, int kRows, int kVectors, class T>
FPS_INLINE void register_tile(const Product<T>& p, Index row) {
  constexpr int L = kLanes<T>;
  const T* a = p.a + row * p.a_row;
  const T* b = p.b;
  T* c = p.c + row * p.c_row;
  Vec<T> sum[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = Vec<T>{};
      __builtin_prefetch(c + r * p.c_row + v * L, 1);
    }
  for (Index k = p.depth; k > 0; --k, a += p.a_step, b += p.b_step) {
    Vec<T> right[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * L);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      T word;
      __builtin_memcpy(&word, a + r * p.a_row, sizeof word);  // may be the user's bf16 tensor
      const Vec<T> left = splat(word);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sum[r][v] = Format::multiply_add(sum[r][v], left, right[v]);
    }
  }
  // Summing from zero and adding c last keeps long sums blocked, and so accurate.
  if (p.accumulate) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sum[r][v] += load(c + r * p.c_row + v * L);
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(c + r * p.c_row + v * L, sum[r][v]);
}

template <class Format, int kVectors, class T>
__attribute__((noinline)) void strip(const Product<T> p, Index rows) {
  constexpr int kRows = kVectors == kTileVectors ? 6 : 8;
  Index row = 0;
  for (; row + kRows <= rows; row += kRows) register_tile<Format, kRows, kVectors>(p, row);
  for (; row + 4 <= rows; row += 4) register_tile<Format, 4, kVectors>(p, row);
  for (; row + 2 <= rows; row += 2) register_tile<Format, 2, kVectors>(p, row);
  if (row < rows) register_tile<Format, 1, kVectors>(p, row);
}

// `width` is a whole number of vectors.
template <class Format, int kVectors = kTileVectors, class T>
void gemm(Product<T> p, Index rows, Index width) {
  constexpr Index kStrip = kVectors * kLanes<T>;
  for (; width >= kStrip; width -= kStrip, p.b += kStrip, p.c += kStrip)
    strip<Format, kVectors>(p, rows);
  if constexpr (kVectors > 1)
    if (width > 0) gemm<Format, kVectors - 1>(p, rows, width);
}

}  // namespace fps::FPS_ISA
