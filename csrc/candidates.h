// A round's candidates: how they are found, merged and chosen. The files of backends/rounds/ define each function.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "sampler.h"

namespace paceline {

// As in tree.py. A held bonus token, which nobody drafted, has no source.
enum class Source : uint8_t { none, lookup, prediction, model, runner_up, agreed, disputed };
constexpr int kSources = int(Source::disputed) + 1;

struct Node {
  int32_t token, parent, depth;
  Source source;
  double confidence;
};

// A parent comes before its children, and there are no empty places.
using Tree = std::vector<Node>;

// Checks one row of a TreeBatch, and returns its nodes.
Tree read_tree(std::span<const int64_t> tokens, std::span<const int64_t> parents, std::span<const int64_t> sources,
               std::span<const double> confidences);

// Returns the subtree that applies once `tokens` are committed.
Tree after(const Tree& tree, std::span<const int32_t> tokens);

// Returns a tree with the paths of both, as in hints.py.
Tree with_hints(Tree tree, const Tree& hints);

// Returns the branches of lookup.py. The corpus of Source::lookup is the text itself, which must not be empty.
Tree look_up(std::span<const int32_t> text, std::span<const int32_t> corpus, int depth, Source source);

// These mirror the classes in choice.py. The arrays belong to the caller.
struct Choice {
  static constexpr int kBuckets = 8;

  std::span<const int64_t> max_nodes;
  std::span<const double> weights, by_bucket, log_odds, row_costs;
  std::span<const bool> is_forced;
};

struct Chosen {
  std::vector<Tree> trees, candidates;
  std::vector<double> gains;  // [requests][widest(candidates)]
};

size_t widest(const std::vector<Tree>& trees);

// Prunes the candidates to the nodes that give the whole batch the highest net gain.
Chosen choose(std::vector<Tree> candidates, const Choice& choice, std::span<const int64_t> max_depths);

}  // namespace paceline
