// Chooses, for each layer and KV head, the blocks of a request that score best against its latest rows.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace paceline {

enum class Reduction { mean, max, last };

// Mirrors Retrieval in backends/segments.py. A count of zero asks for nothing.
struct Retrieval {
  int first_block = 0, end_block = 0, count = 0;
  int chain_rows = 0;
  Reduction reduction = Reduction::mean;
  std::vector<int32_t> summary_pages;
  int summarized = 0;
  int lookahead = 0;
};

// Collects the scores for one segment's retrieval, and picks the best blocks. The constructor allocates all the
// memory, since threads must not allocate.
class BlockChooser {
 public:
  BlockChooser(Retrieval retrieval, int segment, int first_row, int rows, int layers, int kv_heads, int group);

  // Where one query's score for each block goes, padded to whole summary pages. Null if the row scores no blocks.
  float* scores(int batch_row, int head);
  void choose(int layer, int kv_head);
  std::span<const int32_t> chosen(int layer) const;  // [kv_heads][count], each rising

  const Retrieval retrieval;
  const int segment;

 private:
  const int first_row_, rows_, kv_heads_, group_;
  const size_t stride_;
  std::vector<float> scores_;  // [heads][rows][stride]
  std::vector<int32_t> order_, chosen_;
};

}  // namespace paceline
