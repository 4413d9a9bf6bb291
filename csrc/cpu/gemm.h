// The one matrix product behind all three passes.
#pragma once

#include "formats.h"

namespace fps::FPS_ISA {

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
  const T* scales = nullptr;  // in fixed point, of the rows of `a`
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
  typename Format::Sum sum[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = typename Format::Sum{};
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
  Vec<T> value[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (Format::kFixedPoint)
        value[r][v] = Format::value(sum[r][v], p.scales ? p.scales[row + r] : 1);
      else
        value[r][v] = sum[r][v];
    }
  // Summing from zero and adding c last keeps long sums blocked, and so accurate.
  if (p.accumulate) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) value[r][v] += load(c + r * p.c_row + v * L);
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(c + r * p.c_row + v * L, value[r][v]);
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
