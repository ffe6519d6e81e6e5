#include "recurrence.h"

#include <algorithm>

#include "attention_plan.h"
#include "require.h"

namespace paceline {
namespace {

void require_heads(int heads, int key_dim, int value_dim) {
  require(heads > 0 && heads <= 1024 && key_dim > 0 && key_dim <= kMaxHeadDim && key_dim % 2 == 0 && value_dim > 0 &&
              value_dim <= kMaxHeadDim,
          "a delta net has 1 to 1024 heads, with an even key size and sizes of at most 512");
}

size_t checked_count(int count) {
  require(count > 0 && count <= 1 << 16, "there must be 1 to 65536 states");
  return count;
}

}  // namespace

Recurrence::Recurrence(std::span<const int32_t> fields) {
  require(fields.size() == kFields && fields[0] >= 0, "a recurrence needs all its fields, and a start from 0 on");
  start = fields[0];
  source = fields[1];
  for (int i = 0; i < kMaxSaves; ++i) saves[i] = {fields[2 + 2 * i], fields[3 + 2 * i]};
}

DeltaWalk::DeltaWalk(const Segment& segment, int first_row) : recurrence(segment.recurrence) {
  const int nodes = int(segment.parents.size()), tree_start = segment.length - nodes;
  const int first_row_slot = segment.length - int(segment.positions.size());
  const auto add_step = [&](int slot, int before, int after, int save) {
    DeltaStep& step = steps.emplace_back();
    step = {{}, slot < first_row_slot ? -1 : first_row + slot - first_row_slot, before, after, save};
    for (int32_t& tap : step.taps) {
      tap = slot < 0 ? -1 : segment.pages[slot / kPageTokens] * kPageTokens + slot % kPageTokens;
      slot = slot < tree_start ? slot - 1 : tree_start + segment.parents[slot - tree_start];
    }
  };

  for (int slot = std::min({recurrence.start, first_row_slot, tree_start}); slot < tree_start; ++slot) {
    const auto save = std::ranges::find(recurrence.saves, slot + 1, &Recurrence::Save::end);
    const int state = save == recurrence.saves.end() ? -1 : save->state;
    add_step(slot, 0, slot + 1 < segment.length || state >= 0 ? 0 : -1, state);
  }

  // A node of an earlier pass is walked again only if a row descends from it. Entry 0 has the children of the root.
  std::vector<std::vector<int>> children(nodes + 1);
  for (int node = nodes - 1; node >= 0; --node) {
    if (tree_start + node >= first_row_slot || !children[node + 1].empty())
      children[segment.parents[node] + 1].push_back(node);
  }
  const auto walk = [&](const auto& self, int parent, int buffer) -> void {
    for (int node : children[parent + 1]) {
      // The last child may overwrite its parent's state.
      const int after = children[node + 1].empty() ? -1 : buffer + (node != children[parent + 1].back());
      buffers = std::max(buffers, after + 1);
      add_step(tree_start + node, buffer, after, -1);
      self(self, node, after);
    }
  };
  walk(walk, -1, 0);
}

DeltaNet::DeltaNet(int key_heads, int value_heads, int key_dim, int value_dim, std::span<const float> conv,
                   std::span<const float> decay_rates, std::span<const float> decay_biases)
    : decay_rates_(decay_rates.begin(), decay_rates.end()),
      decay_biases_(decay_biases.begin(), decay_biases.end()),
      weights_{key_heads, value_heads, key_dim, value_dim, 0, 0, nullptr, decay_rates_.data(), decay_biases_.data()} {
  require_heads(value_heads, key_dim, value_dim);
  require(key_heads > 0 && value_heads % key_heads == 0, "value heads must be a multiple of key heads");
  require(decay_rates.size() == size_t(value_heads) && decay_biases.size() == size_t(value_heads),
          "every value head needs a decay rate and a bias");
  const size_t width = conv.size() / channels();
  require(width >= 1 && width <= kMaxConvWidth && conv.size() % channels() == 0,
          "every channel needs a convolution of 1 to 4 weights");
  weights_.conv_width = int(width);
  weights_.conv_stride = channels() + kStrip;  // The kernel reads whole strips.
  conv_.resize(width * weights_.conv_stride);
  for (size_t i = 0; i < conv.size(); ++i) conv_[(width - 1 - i % width) * weights_.conv_stride + i / width] = conv[i];
  weights_.conv = conv_.data();
}

States::States(int layers, int heads, int key_dim, int value_dim, int count)
    : layers(layers),
      heads(heads),
      key_dim(key_dim),
      value_dim(value_dim),
      count(count),
      storage_(checked_count(count) * state_bytes(layers, heads, key_dim, value_dim)) {}

size_t States::state_bytes(int layers, int heads, int key_dim, int value_dim) {
  require_heads(heads, key_dim, value_dim);
  require(layers > 0 && layers <= 1024, "layers must be 1 to 1024");
  return size_t(layers) * heads * key_dim * round_up(value_dim, kStrip) * sizeof(float);
}

float* States::of_head(int layer, int head) const {
  return reinterpret_cast<float*>(storage_.data()) + (size_t(layer) * heads + head) * (stride() / layers / heads);
}

}  // namespace paceline
