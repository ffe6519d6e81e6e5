// What AVX-512 has with or without VNNI: thirty-two 16-lane registers.
#pragma once

#include <immintrin.h>

#define PACELINE_LANES 16
#include "simd/vector.h"

namespace paceline {
namespace {

constexpr int kRegisters = 32;
constexpr int kTileRows = 12;
constexpr int kWideTileRows = 12;
constexpr int kCodedTileRows = 6;  // low enough to keep a chunk's totals in registers too

PACELINE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
PACELINE_INLINE bool any_at_least(Floats values, float floor) {
  return _mm512_cmp_ps_mask(values, splat<Floats>(floor), _CMP_GE_OQ);
}
PACELINE_INLINE Floats widen_float16(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }
PACELINE_INLINE void narrow_float16(void* target, Floats values) {
  store(target, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

// Replaces each byte, which is below 16, by that entry of a table that fills every 16 bytes of `table`.
PACELINE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

}  // namespace
}  // namespace paceline
