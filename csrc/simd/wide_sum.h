// The sum of one group of a coded matrix. The including file defines `add_dot`, which adds the four products of
// bytes in each lane, and `kDotTakesSignedCodes`. It also names a `NarrowSum`, for codes of at most 6 bits.
#pragma once

namespace paceline {
namespace {

// Accumulates codes times activations, with a 32-bit lane for each output.
struct WideSum {
  Ints lanes;

  static int32_t encode_offset(int first_half, int second_half) { return first_half + second_half; }
  static int32_t encode_multiplier(int multiplier) { return __builtin_bit_cast(int32_t, float(multiplier)); }

  PACELINE_INLINE void begin(int32_t offset) { lanes = splat<Ints>(offset); }
  PACELINE_INLINE void begin(Ints codes, Ints quad) { lanes = add_dot(Ints{}, codes, quad); }
  PACELINE_INLINE void add(Ints codes, Ints quad) { lanes = add_dot(lanes, codes, quad); }
  PACELINE_INLINE Floats finish(int32_t multiplier) const {
    return __builtin_convertvector(lanes, Floats) * __builtin_bit_cast(float, multiplier);
  }
};

}  // namespace
}  // namespace paceline
