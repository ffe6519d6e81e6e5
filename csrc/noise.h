// The random bits of a token's noise, as backends/noise.py defines them. `Bits` is a uint32_t or a vector of them.
#pragma once

#include <cstdint>

namespace paceline {
namespace {

template <class Bits>
Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

template <class Bits>
Bits noise_bits(uint64_t key, Bits noise_id) {
  return mix(mix(noise_id ^ uint32_t(key)) + uint32_t(key >> 32));
}

}  // namespace
}  // namespace paceline
