// Gumbel-max sampling with keyed noise. The noise is defined in backends/noise.py.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace paceline {

// Mirrors SampleSpec in backends/protocol.py.
struct SampleSpec {
  int row;
  uint64_t noise_key;
  double temperature;
  int top_k;  // 0 keeps all
  double top_p, min_p;
  std::map<int, float> bias;  // added first
  std::vector<int> repeated;  // then moved away from the top by repetition_penalty
  float repetition_penalty;
  std::map<int, float> penalties;  // subtracted last
  std::vector<uint8_t> allowed;    // a bit for each token, lowest first; empty allows all
};

struct Candidate {
  int token;
  double score;
};

struct SamplerScratch {
  std::vector<float> edited, sorted;
  std::vector<Candidate> candidates;
};

// Writes the `count` best tokens under the noise, and each one's share of softmax(score / spread).
// Places with no token left get -1. A spread of zero asks for the winner alone.
void sample(const float* logits, int vocab, const SampleSpec& spec, int count, double spread, SamplerScratch& scratch,
            int32_t* tokens, float* shares);

}  // namespace paceline
