// No intrinsics: whatever 4-lane code the compiler makes for the baseline target.
#pragma once

#define PACELINE_LANES 4
#include "simd/vector.h"

namespace paceline {
namespace {

constexpr int kRegisters = 16;
constexpr int kTileRows = 2;
constexpr int kInt8TileRows = 2;
constexpr int kCodedTileRows = 2;
constexpr int kWideTileRows = 1;

PACELINE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

PACELINE_INLINE bool any_at_least(Floats values, float floor) {
  const Ints passing = values >= floor;
  return passing[0] | passing[1] | passing[2] | passing[3];
}

PACELINE_INLINE Floats widen_float16(const void* source) {
  const Words half = __builtin_convertvector(load<Halves>(source), Words);
  const Words magnitude = half & 0x7fff;
  const Words finite = Words(Floats(magnitude << 13) * 0x1p112f);  // the product rebiases subnormals too
  const Words not_finite = Words(magnitude >= 0x7c00) & 0x7f800000;
  return Floats(finite | not_finite | (half & 0x8000) << 16);
}

// The values must be within float16's range.
PACELINE_INLINE void narrow_float16(void* target, Floats values) {
  const Words magnitude = Words(values) & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = Words(Floats(magnitude) + 0.5f) & 0x7ff;  // the sum rounds to multiples of 2^-24
  const Words half = (magnitude < (113u << 23) ? subnormal : normal) | (Words(values) >> 16 & 0x8000);
  store(target, __builtin_convertvector(half, Halves));
}

// Sums each half of a block in a 16-bit lane, where it fits (see layout.h).
struct BlockSum {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  using UnsignedShorts = uint16_t __attribute__((vector_size(sizeof(Ints))));
  UnsignedShorts lanes;

  static int32_t encode_offset(int, int) { return 0; }
  static int32_t encode_multiplier(int multiplier) { return multiplier; }

  static PACELINE_INLINE Shorts low_bytes(Ints bytes) { return Shorts(UnsignedShorts(bytes) << 8) >> 8; }
  static PACELINE_INLINE Shorts high_bytes(Ints bytes) { return Shorts(bytes) >> 8; }

  PACELINE_INLINE void begin(int32_t) { lanes = UnsignedShorts{}; }
  PACELINE_INLINE void add(Ints weights, Ints quad) {
    const Ints centred = weights ^ int32_t(0x80808080);
    lanes +=
        UnsignedShorts(low_bytes(centred) * low_bytes(quad)) + UnsignedShorts(high_bytes(centred) * high_bytes(quad));
  }
  PACELINE_INLINE Words finish(int32_t multiplier) const {
    return Words((Ints(Words(lanes) << 16) >> 16) + (Ints(lanes) >> 16)) * uint32_t(multiplier);
  }
};

// Two products fit in 16 bits (see layout.h).
constexpr bool kDotTakesSignedCodes = true, kDotSaturates = false;
PACELINE_INLINE Ints add_dot(Ints sums, Ints codes, Ints quad) {
  const Ints pairs = Ints(BlockSum::UnsignedShorts(BlockSum::low_bytes(codes) * BlockSum::low_bytes(quad)) +
                          BlockSum::UnsignedShorts(BlockSum::high_bytes(codes) * BlockSum::high_bytes(quad)));
  return sums + (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16);
}
using NarrowSum = struct WideSum;

PACELINE_INLINE Ints look_up_bytes(Ints table, Ints indices) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
  Bytes entries{};
  for (size_t i = 0; i < sizeof(Bytes); ++i) entries[i] = Bytes(table)[Bytes(indices)[i]];
  return Ints(entries);
}

}  // namespace
}  // namespace paceline

#include "simd/wide_sum.h"
