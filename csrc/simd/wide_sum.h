// The sum of one group of a coded matrix. The including file defines `add_dot`, which adds the four products of
// bytes in each lane, `kDotTakesSignedCodes`, and `kDotSaturates` if it first adds pairs of products in 16 bits.
// It also names a `NarrowSum`, for codes of at most 6 bits.
#pragma once

namespace paceline {
namespace {

// Accumulates codes times activations, with a 32-bit lane for each output.
//
// The lanes start as the bits of a large float whose last place is worth the block's multiplier. Adding integers to
// those bits adds multiples of the multiplier to the float. So one subtraction does the work of a conversion and a
// multiplication, and leaves the multipliers of the CPU to the dot products.
struct WideSum {
  Ints lanes;

  static int32_t encode_multiplier(int multiplier) {
    return __builtin_bit_cast(int32_t, 0x1.8p23f * float(multiplier));
  }
  static int32_t encode_offset(int first_half, int second_half, int multiplier) {
    return encode_multiplier(multiplier) + first_half + second_half;
  }

  PACELINE_INLINE void begin(int32_t offset) { lanes = splat<Ints>(offset); }
  PACELINE_INLINE void begin(Ints codes, Ints quad, int32_t multiplier) {
    lanes = add_dot(splat<Ints>(multiplier), codes, quad);
  }
  PACELINE_INLINE void add(Ints codes, Ints quad) { lanes = add_dot(lanes, codes, quad); }
  PACELINE_INLINE Floats finish(int32_t multiplier) const { return Floats(lanes) - Floats(splat<Ints>(multiplier)); }
};
static_assert(UINT8_MAX * INT8_MAX * kBlock < 1 << 22, "a sum must not reach the float's exponent");

}  // namespace
}  // namespace paceline
