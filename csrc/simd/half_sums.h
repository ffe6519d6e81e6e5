// For x86 without VNNI: each half of a block is summed in a 16-bit lane. Partial sums may wrap; the whole sum
// fits (see layout.h). The including file defines `multiply_bytes` and `multiply_halves` for its width.
#pragma once

namespace paceline {
namespace {

struct BlockSum {
  Ints lanes;

  static int32_t pair(int low, int high) { return int32_t((uint32_t(low) & 0xffff) | uint32_t(high) << 16); }
  static int32_t encode_offset(int first_half, int second_half) { return pair(-128 * first_half, -128 * second_half); }
  static int32_t encode_multiplier(int multiplier) { return pair(multiplier, multiplier); }

  PACELINE_INLINE void begin(int32_t offset) { lanes = splat<Ints>(offset); }
  // Given an intrinsic here, compilers move a tile's sums about and spill some, which costs up to half the speed.
  PACELINE_INLINE void add(Ints weights, Ints quad) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(lanes) : "v"(multiply_bytes(weights, quad)));
  }
  PACELINE_INLINE Words finish(int32_t multiplier) const { return multiply_halves(lanes, splat<Ints>(multiplier)); }
};

// Does for codes of at most 6 bits what WideSum does, with one instruction less for each quad.
struct NarrowSum {
  Ints lanes;

  static int32_t encode_offset(int first_half, int second_half, int) { return BlockSum::pair(first_half, second_half); }
  static int32_t encode_multiplier(int multiplier) { return BlockSum::encode_multiplier(multiplier); }

  PACELINE_INLINE void begin(int32_t offset) { lanes = splat<Ints>(offset); }
  PACELINE_INLINE void begin(Ints codes, Ints quad, int32_t) {
    lanes = multiply_bytes(codes, quad);
    asm volatile("" : "+v"(lanes));  // keeps the product in its place in the order, so its operands die early
  }
  PACELINE_INLINE void add(Ints codes, Ints quad) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(lanes) : "v"(multiply_bytes(codes, quad)));
  }
  PACELINE_INLINE Floats finish(int32_t multiplier) const {
    return __builtin_convertvector(Ints(multiply_halves(lanes, splat<Ints>(multiplier))), Floats);
  }
};

constexpr bool kDotTakesSignedCodes = false, kDotSaturates = true;
PACELINE_INLINE Ints add_dot(Ints sums, Ints codes, Ints quad) {
  const Words products = multiply_halves(multiply_bytes(codes, quad), splat<Ints>(0x00010001));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
  return sums;
}

}  // namespace
}  // namespace paceline

#include "simd/wide_sum.h"
