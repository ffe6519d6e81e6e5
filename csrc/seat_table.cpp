#include "seat_table.h"

#include <algorithm>

#include "require.h"

namespace paceline {
namespace {

constexpr int kMaxLength = 1 << 30;  // so that no sum of two lengths or rows overflows

void check_tokens(const std::vector<int32_t>& tokens) {
  require_index(tokens.size(), kMaxLength, "length");
  for (int32_t token : tokens) require_index(token, INT32_MAX, "token id");
}

}  // namespace

bool SlotMoves::are_needed(IntSpan path) {
  for (size_t place = 0; place < path.size(); ++place) {
    if (path[place] > int64_t(place)) return true;
  }
  return false;
}

void SlotMoves::add(IntSpan path, int64_t start, std::span<const int32_t> pages) {
  require_index(start, kMaxLength, "first slot");
  const auto slot = [&](int64_t node) {
    const int64_t block = (start + node) / kPageTokens;
    require_index(block, pages.size(), "block");
    require_index(pages[block], INT32_MAX / kPageTokens, "page");
    return int32_t(pages[block] * kPageTokens + (start + node) % kPageTokens);
  };
  for (size_t place = 0; place < path.size(); ++place) {
    if (path[place] <= int64_t(place)) continue;
    sources.push_back(slot(path[place]));
    targets.push_back(slot(place));
  }
}

SeatTable::SeatTable(int seats, int vocab) : vocab_(vocab) {
  require(seats > 0 && vocab > 0, "a table needs seats and a vocabulary");
  seats_.resize(seats);
}

void SeatTable::check(IntSpan seats, std::initializer_list<size_t> sizes) const {
  for (int64_t seat : seats) require_index(seat, seats_.size(), "seat");
  for (size_t size : sizes) require(size == seats.size(), "every seat needs an entry in each argument");
}

void SeatTable::check(const TextEnds& texts) const {
  check(texts.seats, {texts.max_lengths.size(), texts.num_slots.size(), texts.ends.size()});
  for (size_t index = 0; index < texts.seats.size(); ++index) {
    require(!seats_[texts.seats[index]].text.empty(), "the seat has no text");
    require_index(texts.max_lengths[index], kMaxLength, "length");
    require_index(texts.num_slots[index], kMaxLength, "number of slots");
    require_index(texts.ends[index], kMaxLength, "position");
  }
}

void SeatTable::seat(int64_t seat, std::vector<int32_t> tokens, int64_t limit, std::vector<int64_t> end_tokens,
                     std::vector<int32_t> prediction) {
  require_index(seat, seats_.size(), "seat");
  require_index(limit, kMaxLength, "limit");
  check_tokens(tokens);
  check_tokens(prediction);
  std::sort(end_tokens.begin(), end_tokens.end());
  Seat& own = seats_[seat];
  own.text = std::move(tokens);
  own.prediction = std::move(prediction);
  own.end_tokens = std::move(end_tokens);
  rewind(seat, own.length(), limit);
}

void SeatTable::rewind(int64_t seat, int64_t length, int64_t limit) {
  require_index(seat, seats_.size(), "seat");
  Seat& own = seats_[seat];
  require_index(length, own.length() + 1, "length");
  require_index(limit, kMaxLength, "limit");
  own.text.resize(length);
  own.limit = limit;
  own.candidates.clear();
}

std::vector<int64_t> SeatTable::lengths(IntSpan seats) const {
  check(seats);
  std::vector<int64_t> lengths;
  for (int64_t seat : seats) lengths.push_back(seats_[seat].length());
  return lengths;
}

std::span<const int32_t> SeatTable::tokens_from(int64_t seat, int64_t start) const {
  require_index(seat, seats_.size(), "seat");
  require_index(start, kMaxLength, "start");
  return std::span(seats_[seat].text).subspan(std::min(start, seats_[seat].length()));
}

void SeatTable::look_up(IntSpan seats, int depth) {
  check(seats);
  require_index(depth, kMaxTreeNodes + 1, "depth");
  for (int64_t seat : seats) require(!seats_[seat].text.empty(), "the seat has no text");
  for (int64_t seat : seats) {
    Seat& own = seats_[seat];
    own.candidates = with_hints(paceline::look_up(own.text, own.text, depth, Source::lookup), own.candidates);
    if (own.prediction.empty()) continue;
    own.candidates = with_hints(paceline::look_up(own.text, own.prediction, depth, Source::prediction), own.candidates);
  }
}

void SeatTable::add_trees(IntSpan seats, std::vector<Tree> trees, IntSpan lengths) {
  check(seats, {trees.size(), lengths.size()});
  for (size_t index = 0; index < seats.size(); ++index) {
    const std::span<const int32_t> further = tokens_from(seats[index], lengths[index]);
    if (!further.empty()) trees[index] = after(trees[index], further);
  }
  for (size_t index = 0; index < seats.size(); ++index) {
    Tree& candidates = seats_[seats[index]].candidates;
    candidates = with_hints(std::move(trees[index]), candidates);
  }
}

std::vector<Tree> SeatTable::candidates(IntSpan seats) const {
  check(seats);
  std::vector<Tree> trees(seats.size());
  for (size_t index = 0; index < seats.size(); ++index) trees[index] = seats_[seats[index]].candidates;
  return trees;
}

void SeatTable::drop_candidates(IntSpan seats) {
  check(seats);
  for (int64_t seat : seats) seats_[seat].candidates.clear();
}

Chosen SeatTable::choose(IntSpan seats, const Choice& choice) {
  std::vector<int64_t> max_depths = lengths(seats);
  // The bonus token comes free, so a draft stops one token short of the limit.
  for (size_t index = 0; index < seats.size(); ++index)
    max_depths[index] = seats_[seats[index]].limit - max_depths[index] - 1;
  Chosen chosen = paceline::choose(candidates(seats), choice, max_depths);
  for (int64_t seat : chosen_seats_) seats_[seat].chosen.clear();
  chosen_seats_.assign(seats.begin(), seats.end());
  for (size_t index = 0; index < seats.size(); ++index) seats_[seats[index]].chosen = chosen.trees[index];
  return chosen;
}

void SeatTable::add_segment(SegmentRows& rows, const TextEnds& texts, size_t index, int64_t count, int num_logit_rows,
                            int masks, int mask_token) const {
  const Seat& own = seats_[texts.seats[index]];
  const int64_t shortfall = texts.max_lengths[index] - own.length();
  for (int64_t offset = -count; offset < masks; ++offset) {
    rows.token_ids.push_back(offset < 0 ? own.text[own.length() + offset] : mask_token);
    rows.positions.push_back(texts.ends[index] - shortfall + offset);
  }
  rows.num_rows.push_back(count + masks);
  rows.num_logit_rows.push_back(num_logit_rows);
  rows.seq_lens.push_back(texts.num_slots[index] - shortfall + masks);
  rows.tree_sizes.push_back(0);
}

SegmentRows SeatTable::tree_segments(const TextEnds& texts, bool has_trees) const {
  check(texts);
  SegmentRows rows;
  for (int64_t seat : texts.seats) rows.tree_width = std::max(rows.tree_width, has_trees * seats_[seat].chosen.size());
  rows.parents.assign(texts.seats.size() * rows.tree_width, kRoot);
  for (size_t index = 0; index < texts.seats.size(); ++index) {
    const Tree& tree = seats_[texts.seats[index]].chosen;
    const int size = has_trees ? int(tree.size()) : 0;
    add_segment(rows, texts, index, 1, 1 + size);
    const int64_t root_position = rows.positions.back();
    for (int node = 0; node < size; ++node) {
      rows.token_ids.push_back(tree[node].token);
      rows.positions.push_back(root_position + tree[node].depth);
      rows.parents[index * rows.tree_width + node] = tree[node].parent;
    }
    rows.num_rows.back() += size;
    rows.seq_lens.back() += size;
    rows.tree_sizes.back() = size;
  }
  return rows;
}

SegmentRows SeatTable::new_token_segments(const TextEnds& texts, IntSpan starts, int vocab, bool has_logits) const {
  check(texts);
  check(texts.seats, {starts.size()});
  SegmentRows rows;
  for (size_t index = 0; index < starts.size(); ++index) {
    const size_t count = tokens_from(texts.seats[index], starts[index]).size();
    add_segment(rows, texts, index, std::max<int64_t>(count, 1), has_logits);
  }
  for (int64_t& token : rows.token_ids) token = token < vocab ? token : 0;
  return rows;
}

SegmentRows SeatTable::block_segments(const TextEnds& texts, int mask_token, int num_rows, int num_logit_rows) const {
  check(texts);
  require(num_rows > 0 && num_rows <= kMaxTreeNodes, "a block has 1 to 1024 rows");
  require_index(num_logit_rows, num_rows + 1, "number of logit rows");
  SegmentRows rows;
  for (size_t index = 0; index < texts.seats.size(); ++index)
    add_segment(rows, texts, index, 1, num_logit_rows, num_rows - 1, mask_token);
  return rows;
}

std::vector<int32_t> SeatTable::sampled_rows(IntSpan seats, IntSpan starts) const {
  check(seats, {starts.size()});
  std::vector<int32_t> rows;
  for (size_t index = 0; index < seats.size(); ++index) {
    const std::vector<int32_t>& own = seats_[seats[index]].sampled_rows;
    const size_t count = std::max<size_t>(tokens_from(seats[index], starts[index]).size(), 1);
    require(count <= own.size(), "the last verification committed fewer tokens");
    rows.insert(rows.end(), own.begin(), own.begin() + count);
  }
  return rows;
}

Walks SeatTable::walk(Device& device, Matrix& logits, const Verification& verification) const {
  const auto& [seats, samplers, width, tokens, parents, root_rows, root_logit_rows, masks] = verification;
  check(seats, {samplers.size(), root_rows.size(), root_logit_rows.size(), masks.size()});
  require(width <= kMaxTreeNodes && tokens.size() == seats.size() * width && parents.size() == tokens.size(),
          "every seat needs a tree of the same width, up to 1024");
  SampleBatch batch{samplers, width, tokens, parents, {}, {}, {}, {}};
  std::vector<int64_t> rows, requests, nodes, depths(1 + width);  // kRoot's depth is the first
  int64_t max_depth = 0;
  for (size_t request = 0; request < seats.size(); ++request) {
    require_index(root_rows[request], kMaxLength, "row");
    require_index(root_logit_rows[request], logits.rows, "row");
    int64_t size = 0;
    for (size_t place = request * width; place < (request + 1) * width; ++place) {
      if (tokens[place] == kNoToken) continue;
      require(place == request * width + size, "a tree's nodes must come before its empty places");
      require(parents[place] >= kRoot && parents[place] < size, "a parent must precede its child");
      max_depth = std::max(max_depth, depths[++size] = depths[1 + parents[place]] + 1);
    }
    require(masks[request].empty() || int64_t(masks[request].size()) == 1 + size,
            "a grammar needs a mask after the root and after each node");
    for (int64_t node = kRoot; node < size; ++node) {
      rows.push_back(root_logit_rows[request] + 1 + node);
      requests.push_back(request);
      nodes.push_back(node);
      batch.masks.push_back(masks[request].empty() ? std::span<const uint8_t>() : masks[request][1 + node]);
    }
  }
  batch.rows = rows, batch.requests = requests, batch.nodes = nodes;
  Verified verified = device.follow(logits, vocab_, batch, int(max_depth));
  return {size_t(max_depth), std::move(verified.tokens), std::move(verified.paths)};
}

std::vector<int64_t> SeatTable::commit(const Verification& verification, Walks& walks) {
  std::vector<int64_t> remaining;
  for (size_t request = 0; request < verification.seats.size(); ++request) {
    Seat& own = seats_[verification.seats[request]];
    const int32_t root_row = int32_t(verification.root_rows[request]);
    own.sampled_rows.assign(1, root_row);
    for (size_t place = 0; place <= walks.depth; ++place) {
      int64_t& token = walks.tokens[request * (walks.depth + 1) + place];
      if (own.length() >= own.limit) token = kNoToken;
      if (token != kNoToken) {
        own.text.push_back(int32_t(token));
        if (std::binary_search(own.end_tokens.begin(), own.end_tokens.end(), token)) own.limit = own.length();
      }
      if (place == walks.depth) break;
      int64_t& node = walks.paths[request * walks.depth + place];
      if (token == kNoToken) node = kRoot;
      if (node != kRoot) own.sampled_rows.push_back(root_row + 1 + int32_t(node));
    }
    own.candidates.clear();
    remaining.push_back(own.limit - own.length());
  }
  return remaining;
}

}  // namespace paceline
