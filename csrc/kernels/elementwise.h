// Conversions between floating-point formats, activation functions, RMSNorm and rope.
#pragma once

namespace paceline {
namespace {

template <Format kFormat>
struct FormatTag {
  static constexpr Format value = kFormat;
};

// Calls body(FormatTag<format>), which turns a format that is known at run time into a template argument.
template <class Body>
PACELINE_INLINE void with_float_format(Format format, Body body) {
  if (format == Format::float32)
    body(FormatTag<Format::float32>{});
  else if (format == Format::float16)
    body(FormatTag<Format::float16>{});
  else
    body(FormatTag<Format::bfloat16>{});
}

template <Format kFormat>
PACELINE_INLINE Floats widen(const std::byte* source) {
  if constexpr (kFormat == Format::float32)
    return load<Floats>(source);
  else if constexpr (kFormat == Format::float16)
    return widen_float16(source);
  else
    return Floats(__builtin_convertvector(load<Halves>(source), Words) << 16);
}

// Rounds to nearest even. float16 saturates, since one infinite value would poison every row that masks it.
template <Format kFormat>
PACELINE_INLINE void narrow(std::byte* target, Floats values) {
  if constexpr (kFormat == Format::float32) {
    store(target, values);
  } else if constexpr (kFormat == Format::float16) {
    narrow_float16(target, smaller(larger(values, splat<Floats>(-65504.f)), splat<Floats>(65504.f)));
  } else {
    const Words bits = Words(values);
    store(target, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves));
  }
}

constexpr float kRoundingShift = 0x1.8p23f;  // adding this leaves the nearest integer in the low mantissa bits

// Accurate to about 2e-7. Exactly zero below -87, so a masked score weighs nothing.
PACELINE_INLINE Floats exponential(Floats input) {
  const Floats x = smaller(larger(input, splat<Floats>(-87.f)), splat<Floats>(88.f));
  const Floats shifted = multiply_add(x, splat<Floats>(1.44269504f), splat<Floats>(kRoundingShift));
  const Floats power = shifted - kRoundingShift;
  Floats rest = multiply_add(power, splat<Floats>(-0.693359375f), x);  // ln 2, in two parts
  rest = multiply_add(power, splat<Floats>(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  Floats series = splat<Floats>(1.f / 720);
  PACELINE_UNROLL for (float term : kTaylor) series = multiply_add(series, rest, splat<Floats>(term));
  const Floats result = series * Floats((Words(shifted) + 127) << 23);
  return input < -87.f ? Floats{} : result;
}

PACELINE_INLINE Floats silu(Floats x) { return x / (1.f + exponential(-x)); }

// x * (1 + tanh(u)) / 2 equals x * sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3).
PACELINE_INLINE Floats gelu_tanh(Floats x) {
  return x / (1.f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
}

PACELINE_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exponential(-x)); }

// The comparisons let a NaN through.
PACELINE_INLINE Floats clamped_swiglu(Floats gate, Floats up) {
  const Floats limit = splat<Floats>(7.f);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate / (1.f + exponential(-1.702f * gate)) * (up + 1.f);
}

// The rows are padded to a strip.
void soft_cap(const float* input, float cap, int size, float* output) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load<Floats>(input + i);
    // The clamp in `exponential` would turn a NaN into a number, and so hide a broken model.
    store(output + i, x == x ? cap * (2.f * sigmoid(x * (2 / cap)) - 1.f) : x);
  }
}

void rms_norm(const float* input, const float* weight, float epsilon, int size, float* output) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Floats x = load<Floats>(input + i);
    squares = multiply_add(x, x, squares);
  }
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += squares[lane];
  for (; i < size; ++i) total += input[i] * input[i];
  const float scale = 1.f / __builtin_sqrtf(total / float(size) + epsilon);
  for (i = 0; i < size; ++i) output[i] = input[i] * scale * weight[i];
}

// Applies rope to the first elements of a head, pairing i with i + rotary_dim / 2, and multiplies them by `scale`.
void rotate(const float* __restrict input, const float* __restrict cos_then_sin, float scale, int rotary_dim,
            float* __restrict output) {
  const int half = rotary_dim / 2;
  for (int i = 0; i < half; ++i) {
    const float cos = cos_then_sin[i], sin = cos_then_sin[half + i];
    output[i] = (input[i] * cos - input[half + i] * sin) * scale;
    output[half + i] = (input[half + i] * cos + input[i] * sin) * scale;
  }
}

}  // namespace
}  // namespace paceline
