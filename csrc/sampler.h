// Gumbel-max sampling with keyed noise. backends/sampling.py defines the edits and the filters, and backends/noise.py
// the noise.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels.h"

namespace paceline {

constexpr int kRoot = -1, kNoToken = -1;

// One request's SamplerState. The arrays belong to the caller.
struct Sampler {
  static constexpr size_t kRecordFields = 11;

  // `record` is a row of settings_table.
  Sampler(const double* record, int64_t position);
  void check(int vocab) const;

  uint64_t seed_key;
  int64_t position;
  double temperature, top_k, top_p, min_p;
  float repetition_penalty;
  double presence_penalty, frequency_penalty, min_end_position;
  float end_token_bias;
  std::span<const float> bias;  // both are empty if the request edits no logits
  std::span<const int32_t> marks;
  std::span<const int32_t> noise_ids;  // empty if each token has the noise of its own id
};

// One request's token tree. A parent comes before its children.
struct TreeView {
  const int64_t* tokens;
  const int64_t* parents;
};

// Asks for the token after one node of a tree, or after kRoot.
struct Draw {
  const Sampler& sampler;
  TreeView tree;
  int64_t node;
  const uint8_t* mask = nullptr;  // a bit for each token, lowest first; null allows all
};

// Mirrors SampleBatch in backends/sampling.py. The arrays belong to the caller.
struct SampleBatch {
  void check(int logit_rows, int vocab) const;
  Draw draw(size_t index) const;

  std::vector<Sampler> samplers;
  size_t tree_width;
  std::span<const int64_t> tokens, parents;  // [samplers][tree_width]
  std::span<const int64_t> rows, requests, nodes;
  std::vector<std::span<const uint8_t>> masks;  // one for each row, empty if it has none
};

struct Candidate {
  int token;
  double score;
};

struct SamplerScratch {
  void reserve(int vocab);

  std::vector<float> edited, sorted;
  std::vector<int32_t> listed;
  std::vector<Candidate> candidates;
};

// Writes the `count` best tokens under the noise, and each one's share of softmax(score / spread).
// Places with no token left get kNoToken. A spread of zero asks for the winner alone.
void sample(const SamplingKernels& kernels, const float* logits, int vocab, const Draw& draw, int count, double spread,
            SamplerScratch& scratch, int64_t* tokens, float* shares);

}  // namespace paceline
