#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <span>

#include "noise.h"
#include "require.h"
#include "scan.h"

namespace paceline {
namespace {

constexpr float kMinLogit = std::numeric_limits<float>::lowest();
constexpr double kNegligibleSpreads = 10;  // a token this many spreads behind the winner has a negligible share

constexpr int32_t kInPrompt = 1, kIsEndToken = 2, kOneOccurrence = 4;  // the fields of a token's mark

uint64_t split_mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

double gumbel(uint32_t bits) { return -std::log(-std::log((bits + 0.5) * 0x1p-32)); }

// Applies the bias and the penalties to one logit. `on_path` counts the token among the draft tokens before it.
float edited_logit(float logit, int token, int on_path, const Sampler& sampler, bool may_end) {
  const int32_t mark = sampler.marks[token];
  logit += may_end || !(mark & kIsEndToken) ? sampler.bias[token] : sampler.end_token_bias;
  const int count = mark / kOneOccurrence + on_path;
  if (count > 0 || mark & kInPrompt)
    logit = logit > 0 ? logit / sampler.repetition_penalty : logit * sampler.repetition_penalty;
  return count > 0 ? logit - float(sampler.presence_penalty + sampler.frequency_penalty * count) : logit;
}

// Applies the bias, the penalties and the mask to a copy of the logits. With no edits, nothing is copied.
const float* apply_edits(const float* logits, int vocab, const Draw& draw, int64_t position,
                         std::vector<float>& edited) {
  const Sampler& sampler = draw.sampler;
  if (sampler.marks.empty() && !draw.mask) return logits;
  edited.assign(logits, logits + vocab);
  if (!sampler.marks.empty()) {
    const bool may_end = double(position) >= sampler.min_end_position;
    for_each_passing(
        vocab, [&](int token) { return (sampler.marks[token] != 0) | (sampler.bias[token] != 0); },
        [&](int token) { edited[token] = edited_logit(logits[token], token, 0, sampler, may_end); });
    const auto [tokens, parents] = draw.tree;
    for (int64_t node = draw.node; node != kRoot; node = parents[node]) {
      const int64_t token = tokens[node];
      if (token < 0 || token >= vocab) continue;
      int on_path = 0;
      for (int64_t other = draw.node; other != kRoot; other = parents[other]) on_path += tokens[other] == token;
      edited[token] = edited_logit(logits[token], int(token), on_path, sampler, may_end);
    }
  }
  for (int first = 0; first < vocab && draw.mask; first += 8) {
    const uint8_t bits = draw.mask[first / 8];
    for (int i = 0; bits != UINT8_MAX && i < std::min(8, vocab - first); ++i) {
      if (!(bits >> i & 1)) edited[first + i] = -std::numeric_limits<float>::infinity();
    }
  }
  return edited.data();
}

// The kernels work in floats, so their bounds are loosened to allow for rounding.
float loosened(double floor) { return float(std::max<double>(floor - 1e-5 * (std::abs(floor) + 1), kMinLogit)); }

// One row of edited logits.
struct Row {
  // The result is valid until the next call.
  std::span<const int32_t> tokens_at_least(float floor, int first, int count) const {
    return {scratch.listed.data(),
            size_t(kernels.tokens_at_least(logits + first, count, floor, scratch.listed.data()))};
  }

  const SamplingKernels& kernels;
  const float* logits;
  int vocab;
  SamplerScratch& scratch;
};

float kth_logit(const Row& row, size_t k) {
  constexpr int kTokensAtOnce = 512;  // after which the scan learns of a higher floor
  std::vector<float>& best = row.scratch.sorted;
  best.assign(k, kMinLogit);  // a heap of the best so far, worst on top
  for (int first = 0; first < row.vocab; first += kTokensAtOnce) {
    for (int offset : row.tokens_at_least(best.front(), first, std::min(kTokensAtOnce, row.vocab - first))) {
      const float logit = row.logits[first + offset];
      if (!(logit > best.front())) continue;
      std::pop_heap(best.begin(), best.end(), std::greater<>());
      best.back() = logit;
      std::push_heap(best.begin(), best.end(), std::greater<>());
    }
  }
  return best.front();
}

// The lowest logit that top-p keeps, of those from `cutoff` up.
double top_p_logit(const Row& row, double cutoff, float peak, const Sampler& sampler) {
  const double temperature = sampler.temperature;
  const auto mass = [&](double logit) { return std::exp(float((logit - peak) / temperature)); };
  const float floor = float(cutoff) < cutoff ? std::nextafter(float(cutoff), peak) : float(cutoff);
  // Tokens lighter than this weigh less than 1 - top_p all together, so they need no sorting.
  const double too_light = (1 - sampler.top_p) / double(row.vocab);
  const float heavy_floor = std::max(floor, loosened(peak + temperature * (std::log(too_light) - 0.01)));
  std::vector<float>& heavy = row.scratch.sorted;
  heavy.clear();
  for (int token : row.tokens_at_least(heavy_floor, 0, row.vocab)) heavy.push_back(row.logits[token]);
  std::sort(heavy.begin(), heavy.end(), std::greater<>());

  // The exact total takes an exponential for each token. An estimate nearly always gives the same answer.
  double least = 0, most = std::numeric_limits<double>::infinity();
  if (temperature > 1e-6 && temperature < 1e6) {
    const double estimate = row.kernels.total_mass(row.logits, row.vocab, floor, peak, float(temperature));
    least = estimate * (1 - kMassError);
    most = estimate * (1 + kMassError);
  }
  double above = 0;
  for (float logit : heavy) {
    const double weight = mass(logit);
    if (weight < too_light) continue;
    cutoff = logit;
    above += weight;
    if (above >= sampler.top_p * least && above < sampler.top_p * most) {
      double total = 0;
      for (int token : row.tokens_at_least(floor, 0, row.vocab)) total += mass(row.logits[token]);
      least = most = total;
    }
    if (above >= sampler.top_p * most) break;
  }
  return cutoff;
}

// The lowest logit that min-p, then top-k, then top-p keep. Ties are kept together.
double min_kept_logit(const Row& row, float peak, const Sampler& sampler) {
  double cutoff = kMinLogit;
  if (sampler.min_p > 0) cutoff = std::max(cutoff, peak + sampler.temperature * std::log(sampler.min_p));
  if (sampler.top_k >= 1 && sampler.top_k < row.vocab)
    cutoff = std::max<double>(cutoff, kth_logit(row, size_t(sampler.top_k)));
  return sampler.top_p < 1 ? top_p_logit(row, cutoff, peak, sampler) : cutoff;
}

}  // namespace

Sampler::Sampler(const double* record, int64_t position)
    : position(position),
      temperature(record[2]),
      top_k(record[3]),
      top_p(record[4]),
      min_p(record[5]),
      repetition_penalty(float(record[6])),
      presence_penalty(record[7]),
      frequency_penalty(record[8]),
      min_end_position(record[9]),
      end_token_bias(float(record[10])) {
  require(record[0] >= 0 && record[0] < 0x1p32 && record[1] >= 0 && record[1] < 0x1p32, "a seed's key is malformed");
  seed_key = uint64_t(record[0]) | uint64_t(record[1]) << 32;
}

void Sampler::check(int vocab) const {
  require(
      temperature >= 0 && top_k >= 0 && top_p > 0 && min_p >= 0 && min_p <= 1 && position >= 0 && position <= INT32_MAX,
      "a sampling setting is out of range");
  require(bias.size() == marks.size() && (marks.empty() || marks.size() >= size_t(vocab)),
          "the edits are shorter than the vocabulary");
  require(noise_ids.empty() || noise_ids.size() >= size_t(vocab), "the noise ids are shorter than the vocabulary");
}

void SampleBatch::check(int logit_rows, int vocab) const {
  require(tokens.size() == samplers.size() * tree_width && parents.size() == tokens.size(),
          "every request needs a tree of the same width");
  require(requests.size() == rows.size() && nodes.size() == rows.size() && masks.size() == rows.size(),
          "every row needs a request and a node");
  for (const Sampler& sampler : samplers) sampler.check(vocab);
  for (size_t place = 0; place < parents.size(); ++place)
    require(parents[place] >= kRoot && parents[place] < int64_t(place % tree_width), "a parent must precede its child");
  for (size_t index = 0; index < rows.size(); ++index) {
    require_index(rows[index], logit_rows, "row");
    require_index(requests[index], samplers.size(), "request");
    if (nodes[index] != kRoot) require_index(nodes[index], tree_width, "node");
    require(masks[index].empty() || masks[index].size() * 8 >= size_t(vocab),
            "the mask is shorter than the vocabulary");
  }
}

Draw SampleBatch::draw(size_t index) const {
  const size_t first = requests[index] * tree_width;
  return {samplers[requests[index]],
          {tokens.data() + first, parents.data() + first},
          nodes[index],
          masks[index].empty() ? nullptr : masks[index].data()};
}

void SamplerScratch::reserve(int vocab) {
  edited.reserve(vocab);
  sorted.reserve(vocab);
  listed.resize(std::max<size_t>(listed.size(), vocab + 1));
  candidates.reserve(vocab);
}

void sample(const SamplingKernels& kernels, const float* raw_logits, int vocab, const Draw& draw, int count,
            double spread, SamplerScratch& scratch, int64_t* tokens, float* shares) {
  std::fill_n(tokens, count, kNoToken);
  std::fill_n(shares, count, 0.f);
  const Sampler& sampler = draw.sampler;
  int64_t position = sampler.position;
  for (int64_t node = draw.node; node != kRoot; node = draw.tree.parents[node]) ++position;
  const uint64_t key = split_mix(sampler.seed_key + uint64_t(position));
  const float* logits = apply_edits(raw_logits, vocab, draw, position, scratch.edited);
  const Row row{kernels, logits, vocab, scratch};
  const float peak = kernels.peak_logit(logits, vocab);
  if (!std::isfinite(peak)) return;

  const double temperature = sampler.temperature;
  const bool noisy = temperature > 0;
  const int32_t* noise_ids = sampler.noise_ids.empty() ? nullptr : sampler.noise_ids.data();
  const auto noise = [&](int token) { return gumbel(noise_bits<uint32_t>(key, noise_ids ? noise_ids[token] : token)); };
  double floor = peak - kNegligibleSpreads * spread;  // the lowest noisy score that can matter
  double cutoff = floor;                              // the lowest logit that the filters keep
  if (noisy) {
    const int likeliest = row.tokens_at_least(peak, 0, vocab).front();
    floor = peak + temperature * noise(likeliest) - kNegligibleSpreads * spread;
    cutoff = min_kept_logit(row, peak, sampler);
  }
  std::vector<Candidate>& candidates = scratch.candidates;
  candidates.clear();
  int32_t* listed = scratch.listed.data();
  const int contenders =
      noisy && cutoff == kMinLogit
          ? kernels.tokens_that_may_win(logits, vocab, {key, noise_ids, float(temperature)}, loosened(floor), listed)
          : kernels.tokens_at_least(logits, vocab, loosened(cutoff), listed);
  for (int token : std::span(listed, contenders)) {
    const double score = logits[token] + (noisy ? temperature * noise(token) : 0);
    if (logits[token] >= cutoff && score >= floor) candidates.push_back({token, score});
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
