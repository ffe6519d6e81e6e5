#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>
#include <numbers>
#include <span>

namespace paceline {
namespace {

constexpr float kMinLogit = std::numeric_limits<float>::lowest();
constexpr double kNegligibleSpreads = 10;  // a token this many spreads behind the winner has a negligible share
constexpr int kRun = 16;                   // tokens that are ruled out together, by loops that the compiler vectorizes

uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

uint32_t noise_bits(uint64_t key, int token) { return mix(mix(uint32_t(token) ^ uint32_t(key)) + uint32_t(key >> 32)); }
double gumbel(uint32_t bits) { return -std::log(-std::log((bits + 0.5) * 0x1p-32)); }

// -log(-log u) <= -log(1 - u), which a float's exponent bounds without a logarithm.
float gumbel_bound(uint32_t bits) {
  const int exponent = (std::bit_cast<int32_t>(float(int32_t(~bits >> 1))) >> 23) - 127;
  return (31.01f - float(exponent)) * std::numbers::ln2_v<float>;
}

// Calls visit(token) for each token that passes `test`, which must be cheap and have no branches.
template <class Test, class Visit>
void for_each_passing(int vocab, Test test, Visit visit) {
  for (int first = 0; first < vocab; first += kRun) {
    if (first + kRun <= vocab) {
      int passing = 0;
#pragma GCC unroll 1
      for (int i = 0; i < kRun; ++i) passing |= -int(test(first + i));
      if (!passing) continue;
    }
    for (int token = first; token < std::min(first + kRun, vocab); ++token) {
      if (test(token)) visit(token);
    }
  }
}

// Applies the bias, the penalties and the mask to a copy of the logits. With no edits, nothing is copied.
const float* apply_edits(const float* logits, int vocab, const SampleSpec& spec, std::vector<float>& edited) {
  if (spec.bias.empty() && spec.repeated.empty() && spec.penalties.empty() && spec.allowed.empty()) return logits;
  edited.assign(logits, logits + vocab);
  for (auto [token, bias] : spec.bias) edited[token] += bias;
  for (int token : spec.repeated) {
    float& logit = edited[token];
    logit = logit > 0 ? logit / spec.repetition_penalty : logit * spec.repetition_penalty;
  }
  for (auto [token, penalty] : spec.penalties) edited[token] -= penalty;
  for (int first = 0; first < vocab && !spec.allowed.empty(); first += 8) {
    const uint8_t bits = spec.allowed[first / 8];
    for (int i = 0; bits != UINT8_MAX && i < std::min(8, vocab - first); ++i) {
      if (!(bits >> i & 1)) edited[first + i] = -std::numeric_limits<float>::infinity();
    }
  }
  return edited.data();
}

// The lowest logit that min-p, then top-k, then top-p keep. Ties are kept together.
double min_kept_logit(std::span<const float> logits, double peak, const SampleSpec& spec, std::vector<float>& kept) {
  double cutoff = kMinLogit;
  if (spec.min_p > 0) cutoff = std::max(cutoff, peak + spec.temperature * std::log(spec.min_p));
  if (spec.top_k > 0 && size_t(spec.top_k) < logits.size()) {
    kept.assign(spec.top_k, kMinLogit);  // a heap of the best so far, worst on top
    for (float logit : logits) {
      if (!(logit > kept.front())) continue;
      std::pop_heap(kept.begin(), kept.end(), std::greater<>());
      kept.back() = logit;
      std::push_heap(kept.begin(), kept.end(), std::greater<>());
    }
    cutoff = std::max<double>(cutoff, kept.front());
  }
  if (spec.top_p >= 1) return cutoff;

  const auto mass = [&](float logit) { return std::exp(float((logit - peak) / spec.temperature)); };
  // Tokens lighter than this weigh less than 1 - top_p all together, so they need no sorting.
  const double too_light = (1 - spec.top_p) / double(logits.size());
  double total = 0;
  kept.clear();
  for (float logit : logits) {
    if (!(logit >= cutoff)) continue;
    const double weight = mass(logit);
    total += weight;
    if (weight >= too_light) kept.push_back(logit);
  }
  std::sort(kept.begin(), kept.end(), std::greater<>());
  double above = 0;
  for (float logit : kept) {
    cutoff = logit;
    if ((above += mass(logit)) >= spec.top_p * total) break;
  }
  return cutoff;
}

}  // namespace

void sample(const float* raw_logits, int vocab, const SampleSpec& spec, int count, double spread,
            SamplerScratch& scratch, int32_t* tokens, float* shares) {
  std::fill_n(tokens, count, -1);
  std::fill_n(shares, count, 0.f);
  const float* logits = apply_edits(raw_logits, vocab, spec, scratch.edited);
  int likeliest = -1;
  float peak = -std::numeric_limits<float>::infinity();
  for_each_passing(
      vocab, [&](int token) { return logits[token] > peak; }, [&](int token) { peak = logits[likeliest = token]; });
  if (!std::isfinite(peak)) return;

  const double temperature = spec.temperature;
  const bool noisy = temperature > 0;
  double floor = peak - kNegligibleSpreads * spread;  // the lowest noisy score that can matter
  double cutoff = floor;                              // the lowest logit that the filters keep
  if (noisy) {
    floor = peak + temperature * gumbel(noise_bits(spec.noise_key, likeliest)) - kNegligibleSpreads * spread;
    cutoff = min_kept_logit({logits, size_t(vocab)}, peak, spec, scratch.sorted);
  }
  std::vector<Candidate>& candidates = scratch.candidates;
  candidates.clear();
  const auto consider = [&](int token) {
    const double score = logits[token] + (noisy ? temperature * gumbel(noise_bits(spec.noise_key, token)) : 0);
    if (logits[token] >= cutoff && score >= floor) candidates.push_back({token, score});
  };
  // The cheap tests below work in floats, so their bounds are loosened to allow for rounding.
  const float loose_floor = float(floor - 1e-5 * (std::abs(floor) + 1)), scale = float(temperature);
  if (noisy && cutoff == kMinLogit) {
    const auto may_win = [&, key = spec.noise_key](int token) {
      return logits[token] + scale * gumbel_bound(noise_bits(key, token)) >= loose_floor;
    };
    for_each_passing(vocab, may_win, consider);
  } else {
    const float loose_cutoff = float(cutoff - 1e-5 * (std::abs(cutoff) + 1));
    for_each_passing(
        vocab, [&](int token) { return logits[token] >= loose_cutoff; }, consider);
  }

  count = std::min(count, int(candidates.size()));
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(),
                    [](const Candidate& a, const Candidate& b) {
                      return a.score != b.score ? a.score > b.score : a.token < b.token;
                    });
  const auto weight = [&](const Candidate& candidate) {
    return spread > 0 ? std::exp((candidate.score - candidates[0].score) / spread)
                      : double(&candidate == &candidates[0]);
  };
  double total = 0;
  for (const Candidate& candidate : candidates) total += weight(candidate);
  for (int place = 0; place < count && weight(candidates[place]) >= std::exp(-kNegligibleSpreads); ++place) {
    tokens[place] = candidates[place].token;
    shares[place] = float(weight(candidates[place]) / total);
  }
}

}  // namespace paceline
