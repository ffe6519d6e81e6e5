// The sampler's scans over a whole vocabulary. They only rule tokens out, and sampler.cpp decides among the rest. So
// no token depends on the instruction set.
#pragma once

namespace paceline {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr int kScanVectors = 4;  // that are ruled out together
constexpr int kScanTokens = kScanVectors * kLanes;

// Calls body(first, run) for each run of kScanTokens logits. The last is padded with minus infinity.
template <class Body>
PACELINE_INLINE void for_each_run(const float* logits, int count, Body body) {
  int first = 0;
  for (; first + kScanTokens <= count; first += kScanTokens) body(first, logits + first);
  if (first == count) return;
  float padded[kScanTokens];
  for (int i = 0; i < kScanTokens; ++i) padded[i] = first + i < count ? logits[first + i] : -kInfinity;
  body(first, padded);
}

// Lists the tokens whose score(first token of a vector, its logits) reaches a finite `floor`.
template <class Score>
PACELINE_INLINE int list_tokens(const float* logits, int count, float floor, int32_t* tokens, Score score) {
  int listed = 0;
  for_each_run(logits, count, [&](int first, const float* run) {
    Floats scores[kScanVectors], best = splat<Floats>(-kInfinity);
    PACELINE_UNROLL for (int v = 0; v < kScanVectors; ++v) {
      scores[v] = score(first + v * kLanes, load<Floats>(run + v * kLanes));
      best = larger(scores[v], best);
    }
    if (!any_at_least(best, floor)) return;
    for (int v = 0; v < kScanVectors; ++v) {
      if (!any_at_least(scores[v], floor)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        tokens[listed] = first + v * kLanes + lane;
        listed += scores[v][lane] >= floor;
      }
    }
  });
  return listed;
}

float peak_logit(const float* logits, int count) {
  Floats peaks[kScanVectors];
  for (Floats& peak : peaks) peak = splat<Floats>(-kInfinity);
  for_each_run(logits, count, [&](int, const float* run) {
    PACELINE_UNROLL for (int v = 0; v < kScanVectors; ++v) peaks[v] = larger(load<Floats>(run + v * kLanes), peaks[v]);
  });
  float peak = -kInfinity;
  for (int i = 0; i < kScanTokens; ++i) peak = larger(peaks[i / kLanes][i % kLanes], peak);
  return peak;
}

int tokens_at_least(const float* logits, int count, float floor, int32_t* tokens) {
  return list_tokens(logits, count, floor, tokens, [](int, Floats values) { return values; });
}

// -log(-log u) <= -log(1 - u), which a float's exponent bounds without a logarithm.
PACELINE_INLINE Floats gumbel_bound(Words bits) {
  const Ints exponent = (Ints(__builtin_convertvector(Ints(~bits >> 1), Floats)) >> 23) - 127;
  return (31.01f - __builtin_convertvector(exponent, Floats)) * 0.693147181f;
}

int tokens_that_may_win(const float* logits, int count, const Noise& given, float floor, int32_t* tokens) {
  const Noise noise = given;
  Words lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return list_tokens(logits, count, floor, tokens, [&](int first, Floats values) {
    Words ids = lanes + uint32_t(first);
    if (noise.ids && first + kLanes <= count) {
      ids = load<Words>(noise.ids + first);
    } else if (noise.ids) {
      for (int lane = 0; first + lane < count; ++lane) ids[lane] = noise.ids[first + lane];
    }
    return values + noise.scale * gumbel_bound(noise_bits(noise.key, ids));
  });
}

double total_mass(const float* logits, int count, float floor, float peak, float temperature) {
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  Doubles totals{};
  for_each_run(logits, count, [&](int, const float* run) {
    Floats masses{};
    PACELINE_UNROLL for (int v = 0; v < kScanVectors; ++v) {
      const Floats values = load<Floats>(run + v * kLanes);
      masses += values >= floor ? exponential((values - peak) * (1 / temperature)) : Floats{};
    }
    totals += __builtin_convertvector(masses, Doubles);
  });
  double total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
  return total;
}

}  // namespace
}  // namespace paceline
