// What one word of a product's operand holds, and how words are multiplied.
//
// `put` writes a vector of numbers at index k of a row of words. Where a word holds two, they are
// neighbours along the summed index, and `pair` makes words from two vectors instead.
#pragma once

#include "simd.h"

namespace fps::FPS_ISA {

template <class T>
struct Plain {
  using Word = T;
  using Sum = Vec<T>;
  static constexpr int kPerWord = 1;
  static constexpr bool kFixedPoint = false;
  static bool stores(DType dtype) {
    return dtype == (sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64);
  }
  static FPS_INLINE Sum multiply_add(Sum sum, Vec<T> a, Vec<T> b) { return sum + a * b; }
  static FPS_INLINE void put(T* row, Index k, Vec<T> x) { store(row + k, x); }
};

#if defined(FPS_PAIRS)
using Floats = Vec<float>;
using Ints = IntVec<float>;

// Two 16-bit numbers a word.
struct Pairs {
  using Word = float;
  static constexpr int kPerWord = 2;
  // Words of a vector of numbers from index k of each of two rows.
  static FPS_INLINE Floats zip(const float* a, const float* b, Index k) {
    return join(widen(a + k / 2), widen(b + k / 2));
  }

 protected:
  static FPS_INLINE Floats join(Ints low, Ints high) {
    typedef std::uint32_t Bits __attribute__((vector_size(FPS_VECTOR_BYTES)));
    return bit_cast<Floats>((bit_cast<Bits>(low) & 0xffff) | bit_cast<Bits>(high) << 16);
  }
  static FPS_INLINE Ints widen(const void* from) {
#if defined(FPS_AVX512)
    return bit_cast<Ints>(
        _mm512_maskz_cvtepu16_epi32(0xffff, *static_cast<const __m256i_u*>(from)));
#else
    return bit_cast<Ints>(_mm256_cvtepu16_epi32(*static_cast<const __m128i_u*>(from)));
#endif
  }
};

// Numbers in [-1, 1] as multiples of 1 / kOne. Sums are 32-bit, which holds the product of two unit
// vectors, or of any row with one whose magnitudes add up to 1.
struct Int16Pairs : Pairs {
  using Sum = Ints;
  static constexpr bool kFixedPoint = true;
  static constexpr float kOne = 32767;
  static bool stores(DType) { return false; }
  static FPS_INLINE Sum multiply_add(Sum sum, Floats a, Floats b) {
    // Given intrinsics, GCC copies the sums between registers, and spills them.
#if defined(FPS_AVX512)
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    Ints product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
#endif
    return sum;
  }
  static FPS_INLINE Floats value(Sum sum, float scale) {
    return __builtin_convertvector(sum, Floats) * (scale * (1 / (kOne * kOne)));
  }
  static FPS_INLINE void put(float* row, Index k, Floats x) {
    typedef std::int16_t Shorts __attribute__((vector_size(FPS_VECTOR_BYTES / 2)));
    const Shorts narrow = __builtin_convertvector(rounded(x), Shorts);
    __builtin_memcpy(row + k / 2, &narrow, sizeof narrow);
  }
  static FPS_INLINE Floats pair(Floats a, Floats b) { return join(rounded(a), rounded(b)); }

 private:
  // The sum leaves the nearest integer in the low bits.
  static FPS_INLINE Ints rounded(Floats x) { return bit_cast<Ints>(x * kOne + 0x1.8p23f); }
};
#endif

#if defined(FPS_BFLOAT16_PAIRS)
// Products are exact, and sums are fp32.
struct BFloat16Pairs : Pairs {
  using Sum = Floats;
  static constexpr bool kFixedPoint = false;
  static bool stores(DType dtype) { return dtype == DType::kBFloat16; }
  static FPS_INLINE Sum multiply_add(Sum sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
  static FPS_INLINE void put(float* row, Index k, Floats x) {
    const __m256bh narrow = _mm512_cvtneps_pbh(x);
    __builtin_memcpy(row + k / 2, &narrow, sizeof narrow);
  }
  static FPS_INLINE Floats pair(Floats a, Floats b) {
    typedef std::int16_t Shorts __attribute__((vector_size(64)));
    constexpr Shorts kZip = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                             8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    const auto both = bit_cast<__m512i>(_mm512_cvtne2ps_pbh(b, a));
    return bit_cast<Floats>(_mm512_permutexvar_epi16(bit_cast<__m512i>(kZip), both));
  }
};
#endif

}  // namespace fps::FPS_ISA
