#include "retrieval.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "layout.h"

namespace paceline {

BlockChooser::BlockChooser(Retrieval settings, int segment, int first_row, int rows, int layers, int kv_heads,
                           int group)
    : retrieval(std::move(settings)),
      segment(segment),
      first_row_(first_row),
      rows_(rows),
      kv_heads_(kv_heads),
      group_(group),
      stride_(round_up(retrieval.end_block, kPageTokens)),
      scores_(stride_ * kv_heads * group * rows),
      order_(stride_ * kv_heads),
      chosen_(size_t(layers) * kv_heads * retrieval.count) {}

float* BlockChooser::scores(int batch_row, int head) {
  const int row = batch_row - first_row_;
  return row >= 0 && row < rows_ ? &scores_[(size_t(head) * rows_ + row) * stride_] : nullptr;
}

// Means are left as sums, which rank the same.
void BlockChooser::choose(int layer, int kv_head) {
  const int first = retrieval.first_block, end = retrieval.end_block;
  float* totals = scores(first_row_, kv_head * group_);
  for (int member = 0; member < group_; ++member) {
    float* reduced = scores(first_row_, kv_head * group_ + member);
    for (int row = 1; row < rows_; ++row) {
      const float* more = reduced + row * stride_;
      if (retrieval.reduction == Reduction::mean) {
        for (int block = first; block < end; ++block) reduced[block] += more[block];
      } else if (retrieval.reduction == Reduction::max) {
        for (int block = first; block < end; ++block) reduced[block] = std::max(reduced[block], more[block]);
      } else if (row == retrieval.chain_rows - 1) {
        std::copy(more + first, more + end, reduced + first);
      }
    }
    if (member > 0) std::transform(totals + first, totals + end, reduced + first, totals + first, std::plus());
  }
  std::replace_if(
      totals + first, totals + end, [](float total) { return std::isnan(total); }, -INFINITY);
  for (int block = end - 1; block > first; --block)
    totals[block] =
        *std::max_element(totals + block - std::min(retrieval.lookahead, block - first), totals + block + 1);

  int32_t* order = &order_[kv_head * stride_];
  std::iota(order, order + end - first, first);
  std::nth_element(order, order + retrieval.count - 1, order + end - first,
                   [&](int a, int b) { return totals[a] > totals[b] || (totals[a] == totals[b] && a > b); });
  std::sort(order, order + retrieval.count);
  std::copy_n(order, retrieval.count, &chosen_[(size_t(layer) * kv_heads_ + kv_head) * retrieval.count]);
}

std::span<const int32_t> BlockChooser::chosen(int layer) const {
  const size_t size = size_t(kv_heads_) * retrieval.count;
  return {chosen_.data() + layer * size, size};
}

}  // namespace paceline
