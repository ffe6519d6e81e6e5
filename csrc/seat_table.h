// The table of request state by seat. backends/rounds/table.py describes its operations and their arguments.
#pragma once

#include "candidates.h"
#include "device.h"

namespace paceline {

using IntSpan = std::span<const int64_t>;

// The arrays of these arguments belong to the caller.
struct TextEnds {
  IntSpan seats, max_lengths, num_slots, ends;
};

struct Verification {
  IntSpan seats;
  std::vector<Sampler> samplers;
  size_t tree_width;
  IntSpan tokens, parents;  // [seats][tree_width]
  IntSpan root_rows, root_logit_rows;
  std::vector<std::vector<std::span<const uint8_t>>> masks;  // for each seat, and empty if it has no grammar
};

// The arrays of a SegmentBatch, in backends/segments.py.
struct SegmentRows {
  std::vector<int64_t> token_ids, positions, num_rows, num_logit_rows, seq_lens, tree_sizes;
  size_t tree_width = 0;
  std::vector<int64_t> parents;  // [segments][tree_width]
};

// The walks down a verification's trees, before any text's limit or end token cuts them short.
struct Walks {
  IntSpan path(size_t request) const { return IntSpan(paths).subspan(request * depth, depth); }

  size_t depth;
  std::vector<int64_t> tokens, paths;  // as in Verified
};

// The copies that move the KV of some paths to the first slots of their trees.
struct SlotMoves {
  static bool are_needed(IntSpan path);
  // `start` is the slot of the tree's first node, counted through `pages`.
  void add(IntSpan path, int64_t start, std::span<const int32_t> pages);

  std::vector<int32_t> sources, targets;
};

// A text takes memory only as it grows. An operation that refuses its arguments leaves the table as it was.
class SeatTable {
 public:
  SeatTable(int seats, int vocab);

  void seat(int64_t seat, std::vector<int32_t> tokens, int64_t limit, std::vector<int64_t> end_tokens,
            std::vector<int32_t> prediction);
  void rewind(int64_t seat, int64_t length, int64_t limit);
  std::vector<int64_t> lengths(IntSpan seats) const;
  std::span<const int32_t> tokens_from(int64_t seat, int64_t start) const;

  void look_up(IntSpan seats, int depth);
  void add_trees(IntSpan seats, std::vector<Tree> trees, IntSpan lengths);
  std::vector<Tree> candidates(IntSpan seats) const;
  void drop_candidates(IntSpan seats);
  Chosen choose(IntSpan seats, const Choice& choice);

  SegmentRows tree_segments(const TextEnds& texts, bool has_trees) const;
  SegmentRows new_token_segments(const TextEnds& texts, IntSpan starts, int vocab, bool has_logits) const;
  SegmentRows block_segments(const TextEnds& texts, int mask_token, int num_rows, int num_logit_rows) const;
  std::vector<int32_t> sampled_rows(IntSpan seats, IntSpan starts) const;

  // Checks the verification, and samples along its trees. It reads nothing that the other methods change.
  Walks walk(Device& device, Matrix& logits, const Verification& verification) const;
  // Cuts the walks to what the texts take, and returns how many more tokens each may get.
  std::vector<int64_t> commit(const Verification& verification, Walks& walks);

 private:
  struct Seat {
    int64_t length() const { return int64_t(text.size()); }

    std::vector<int32_t> text, prediction;
    int64_t limit = 0;
    std::vector<int64_t> end_tokens;       // sorted
    std::vector<int32_t> sampled_rows{0};  // of the tokens of the last verification
    Tree candidates, chosen;
  };

  void check(IntSpan seats, std::initializer_list<size_t> sizes = {}) const;
  void check(const TextEnds& texts) const;
  // Adds a segment with the text's last `count` tokens, and then `masks` times the mask token.
  void add_segment(SegmentRows& rows, const TextEnds& texts, size_t index, int64_t count, int num_logit_rows,
                   int masks = 0, int mask_token = 0) const;

  const int vocab_;
  std::vector<Seat> seats_;
  std::vector<int64_t> chosen_seats_;
};

}  // namespace paceline
