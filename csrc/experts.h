// A mixture of experts: its weights, and which rows each expert multiplies.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tensors.h"

namespace paceline {

// One matrix for each expert. They are all stored alike, so a row is quantized once for all of them.
struct Experts {
  using Weights = std::vector<std::shared_ptr<Weight>>;

  // A gated matrix whose halves are stored differently comes as two: the gates in `weights`, and the rest in `ups`.
  Experts(Weights weights, Weights ups, Activation activation);

  const Weights weights, ups;
  const Activation activation;  // that joins `weights` and `ups`
};

// Mirrors the Python class of this name.
struct Routing {
  int active;
  bool renormalizes;
};

// Writes one row's experts, best first, and their weights. `masses` is scratch memory as long as `logits`.
void route(std::span<const float> logits, Routing routing, float* masses, int32_t* experts, float* weights);

// Sorts the rows' choices by expert, so that each expert's weights are read once for all of its rows.
struct ExpertGroups {
  // Consecutive places of one expert, which are few enough for one product.
  struct Group {
    int expert, first, count;
  };

  ExpertGroups(std::span<const int32_t> choices, int experts);

  std::vector<int32_t> places;    // of each choice in the sorted order
  std::vector<int32_t> group_of;  // each place
  std::vector<Group> groups;
};

}  // namespace paceline
