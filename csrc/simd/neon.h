// NEON with the dot-product extension (Armv8.2): thirty-two 4-lane registers.
#pragma once

#include <arm_neon.h>

#define PACELINE_LANES 4
#include "simd/vector.h"

namespace paceline {
namespace {

constexpr int kRegisters = 32;
constexpr int kTileRows = 6;
constexpr int kInt8TileRows = 6;
constexpr int kCodedTileRows = 6;
constexpr int kWideTileRows = 2;

PACELINE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
PACELINE_INLINE bool any_at_least(Floats values, float floor) { return vmaxvq_u32(uint32x4_t(values >= floor)); }
PACELINE_INLINE Floats widen_float16(const void* source) { return vcvt_f32_f16(load<float16x4_t>(source)); }
PACELINE_INLINE void narrow_float16(void* target, Floats values) { store(target, vcvt_f16_f32(values)); }

// The instruction multiplies signed bytes, so the weights' offset is removed and needs no correction.
struct BlockSum {
  int32x4_t lanes;

  static int32_t encode_offset(int, int) { return 0; }
  static int32_t encode_multiplier(int multiplier) { return multiplier; }

  PACELINE_INLINE void begin(int32_t) { lanes = vdupq_n_s32(0); }
  PACELINE_INLINE void add(Ints weights, Ints quad) {
    lanes = vdotq_s32(lanes, veorq_s8(int8x16_t(weights), vdupq_n_s8(-128)), int8x16_t(quad));
  }
  PACELINE_INLINE Words finish(int32_t multiplier) const { return Words(lanes) * uint32_t(multiplier); }
};

constexpr bool kDotTakesSignedCodes = true, kDotSaturates = false;
PACELINE_INLINE Ints add_dot(Ints sums, Ints codes, Ints quad) {
  return vdotq_s32(sums, int8x16_t(codes), int8x16_t(quad));
}
using NarrowSum = struct WideSum;

PACELINE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

}  // namespace
}  // namespace paceline

#include "simd/wide_sum.h"
