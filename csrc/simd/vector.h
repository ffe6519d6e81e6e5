// Register-wide vectors, by the compiler's vector extension. The including header sets PACELINE_LANES.
#pragma once

#include "layout.h"

// The sanitizers instrument every inlined and unrolled copy of the code, which takes minutes and checks nothing more.
#ifdef PACELINE_SANITIZE
#define PACELINE_INLINE inline
#define PACELINE_FLATTEN
#define PACELINE_UNROLL
#else
#define PACELINE_INLINE inline __attribute__((always_inline))
#define PACELINE_FLATTEN __attribute__((flatten))
#define PACELINE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace paceline {
namespace {

constexpr int kLanes = PACELINE_LANES;
constexpr int kPanelVectors = kPanel / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// Loads and stores go through this type. With memcpy, GCC would track each sum twice, once as integers, and
// run out of registers.
template <class Value>
struct __attribute__((packed, may_alias)) Unaligned {
  Value value;
};

template <class Value>
PACELINE_INLINE Value load(const void* source) {
  return static_cast<const Unaligned<Value>*>(source)->value;
}

template <class Value>
PACELINE_INLINE void store(void* target, Value value) {
  static_cast<Unaligned<Value>*>(target)->value = value;
}

// Subtracting zero is the one broadcast that the compiler may fold away: it keeps the sign of -0.
template <class Vector, class Scalar>
PACELINE_INLINE Vector splat(Scalar value) {
  return value - Vector{};
}

template <class Value>
PACELINE_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}

template <class Value>
PACELINE_INLINE Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

}  // namespace
}  // namespace paceline
