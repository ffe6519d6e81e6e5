// What every layer's attention shares in one pass: who sees what, rope angles, and the split into tasks.
#pragma once

#include <memory>
#include <vector>

#include "retrieval.h"
#include "tensors.h"

namespace paceline {

// One sequence's part of a batch. Its rows are the last positions.size() of `length` slots. The last
// parents.size() slots form a tree, where -1 stands for the slot before it; earlier slots form a chain.
struct Segment {
  std::vector<int32_t> positions;
  int length;
  std::vector<int32_t> parents;
  std::vector<int32_t> pages;  // [table_layers][table_heads][pages]; an extent of one is shared by all
  int table_layers, table_heads;
  std::vector<int32_t> source_layers;  // empty, or for each page the layer whose part of it is meant
  Retrieval retrieval;
};

struct Rope {
  std::vector<float> frequencies;
  float scale;
};

class AttentionPlan {
 public:
  struct Row {
    int segment, slot;
    int prefix, path_start, path_length;
  };

  // Consecutive queries of one segment and KV head, counted as row * group + head within the group.
  struct Task {
    int kv_head, first_query, query_count;
  };

  AttentionPlan(std::shared_ptr<KvCache> cache, int heads, const Rope& rope, std::vector<Segment> segments,
                int threads);

  const int32_t* pages(int segment, int layer, int kv_head) const;
  BlockChooser* chooser(int segment);  // null unless the segment asks for blocks
  Visible visible(const Row& row) const { return {row.prefix, row.path_length, paths_.data() + row.path_start}; }
  const float* cos_then_sin(int row) const { return angles_.data() + size_t(row) * cache->head_dim; }

  const std::shared_ptr<KvCache> cache;
  const int heads;
  std::vector<Row> rows;
  std::vector<Task> tasks;
  std::vector<BlockChooser> choosers;
  int longest = 0;

 private:
  void check(const Segment& segment) const;
  void check_retrieval(const Segment& segment) const;
  void apply_source_layers(Segment& segment) const;
  void add_rows(int index, const Rope& rope);
  void add_tasks(int threads);

  std::vector<Segment> segments_;
  std::vector<int32_t> paths_;
  std::vector<float> angles_;
};

}  // namespace paceline
