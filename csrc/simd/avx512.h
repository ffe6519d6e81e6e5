// AVX-512 with VNNI.
#pragma once

#include "simd/avx512_floats.h"

namespace paceline {
namespace {

constexpr int kInt8TileRows = 7;  // low enough to keep a chunk's totals in registers too

// Accumulates the int8 products of one block, with a 32-bit lane for each output.
struct BlockSum {
  __m512i lanes;

  static int32_t encode_offset(int first_half, int second_half) { return -128 * (first_half + second_half); }
  static int32_t encode_multiplier(int multiplier) { return multiplier; }

  PACELINE_INLINE void begin(int32_t offset) { lanes = __m512i(splat<Ints>(offset)); }
  PACELINE_INLINE void add(Ints weights, Ints quad) {
    lanes = _mm512_dpbusd_epi32(lanes, __m512i(weights), __m512i(quad));
  }
  PACELINE_INLINE Words finish(int32_t multiplier) const { return Words(lanes) * uint32_t(multiplier); }
};

constexpr bool kDotTakesSignedCodes = false, kDotSaturates = false;
PACELINE_INLINE Ints add_dot(Ints sums, Ints codes, Ints quad) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(quad)));
}
using NarrowSum = struct WideSum;

}  // namespace
}  // namespace paceline

#include "simd/wide_sum.h"
