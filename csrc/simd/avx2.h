// AVX2 with FMA and F16C: sixteen 8-lane registers.
#pragma once

#include <immintrin.h>

#define PACELINE_LANES 8
#include "simd/vector.h"

namespace paceline {
namespace {

constexpr int kRegisters = 16;
constexpr int kTileRows = 6;
constexpr int kInt8TileRows = 6;
constexpr int kCodedTileRows = 6;
constexpr int kWideTileRows = 2;

// A full tile needs all sixteen registers. Given intrinsics, compilers move its sums about and spill some, which
// costs up to half the speed; so the instruction that updates a sum in place is spelled out.
PACELINE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
PACELINE_INLINE bool any_at_least(Floats values, float floor) { return _mm256_movemask_ps(__m256(values >= floor)); }
PACELINE_INLINE Floats widen_float16(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }
PACELINE_INLINE void narrow_float16(void* target, Floats values) {
  store(target, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

PACELINE_INLINE Ints multiply_bytes(Ints a, Ints b) { return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
PACELINE_INLINE Words multiply_halves(Ints a, Ints b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
PACELINE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

}  // namespace
}  // namespace paceline

#include "simd/half_sums.h"
