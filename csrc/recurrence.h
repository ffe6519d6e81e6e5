// What a gated delta-net layer needs besides its inputs: its weights, the saved states, and each segment's steps.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels.h"
#include "memory.h"

namespace paceline {

// Mirrors Recurrence in backends/segments.py.
struct Recurrence {
  static constexpr int kMaxSaves = 3, kFields = 2 + 2 * kMaxSaves;
  struct Save {
    int end = -1, state = -1;
  };

  Recurrence() = default;
  explicit Recurrence(std::span<const int32_t> fields);

  int start = INT32_MAX, source = -1;
  std::array<Save, kMaxSaves> saves;
};

struct Segment;

// The order in which one segment's slots update the state. A tree is walked depth first.
struct DeltaWalk {
  // `first_row` is the index in the batch of the segment's first row.
  DeltaWalk(const Segment& segment, int first_row);

  Recurrence recurrence;
  std::vector<DeltaStep> steps;
  int buffers = 1;  // how many states the steps keep at once
};

// One layer's convolution and decays.
class DeltaNet {
 public:
  // `conv` is [channels][conv_width], with the weight of the latest token last.
  DeltaNet(int key_heads, int value_heads, int key_dim, int value_dim, std::span<const float> conv,
           std::span<const float> decay_rates, std::span<const float> decay_biases);
  DeltaNet(const DeltaNet&) = delete;

  const DeltaNetWeights& weights() const { return weights_; }
  int input_width() const { return channels() + 2 * weights_.value_heads; }

 private:
  int channels() const { return 2 * weights_.key_heads * weights_.key_dim + weights_.value_heads * weights_.value_dim; }

  std::vector<float> conv_, decay_rates_, decay_biases_;
  DeltaNetWeights weights_;
};

// Saved states, as [state][layer][value head][tile of kStrip values][key_dim][kStrip].
class States {
 public:
  States(int layers, int heads, int key_dim, int value_dim, int count);

  static size_t state_bytes(int layers, int heads, int key_dim, int value_dim);

  size_t stride() const { return state_bytes(layers, heads, key_dim, value_dim) / sizeof(float); }
  std::byte* data() const { return storage_.data(); }
  float* of_head(int layer, int head) const;  // in the first state

  const int layers, heads, key_dim, value_dim, count;

 private:
  Mapping storage_;
};

}  // namespace paceline
