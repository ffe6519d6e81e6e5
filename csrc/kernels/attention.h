// Tree attention over one KV head's pages. Both products use the register tile, with queries as its rows.
#pragma once

namespace paceline {
namespace {

constexpr float kMasked = -__builtin_inff();
constexpr int kValueSpan = 4 * kPageTokens;  // values that stay in the first-level cache while every tile reads them

// The keys of the page that holds `slot`, or of the last page in use.
PACELINE_INLINE const std::byte* keys_near(const AttentionArgs& args, int slot) {
  return keys_of(args.layer, args.kv_head, args.pages[lesser(slot, args.slots - 1) / kPageTokens]);
}

void write_kv(const KvLayer& layer, int kv_head, int page, int offset, const float* key, const float* value) {
  with_float_format(layer.format, [&](auto tag) {
    constexpr size_t kBytes = element_bytes(tag.value);
    const int dim = layer.head_dim, padded = round_up(dim, kStrip);
    std::byte* keys = keys_of(layer, kv_head, page);
    std::byte* values = keys + key_bytes(tag.value, dim) + offset * padded * kBytes;
    float floats[kMaxHeadDim];
    std::byte narrowed[kMaxHeadDim * kBytes];
    copy_padded(floats, key, dim, sizeof(float));
    for (int i = 0; i < padded; i += kLanes) narrow<tag.value>(narrowed + i * kBytes, load<Floats>(floats + i));
    for (int i = 0; i < dim; ++i)
      __builtin_memcpy(keys + (i * kPageTokens + offset) * kBytes, narrowed + i * kBytes, kBytes);
    copy_padded(floats, value, dim, sizeof(float));
    for (int i = 0; i < padded; i += kLanes) narrow<tag.value>(values + i * kBytes, load<Floats>(floats + i));
  });
}

// Prefetches its way through the keys of two pages that a later tile will need.
struct KeyPrefetcher {
  const std::byte* next;
  ptrdiff_t second;  // from the first page to the other
  size_t step;

  PACELINE_INLINE void advance() {
    prefetch(next);
    prefetch(next + second);
    next += step;
  }
};

// Computes the scores of kRows queries against the two pages from `slot` on.
template <Format kFormat, int kRows>
void score_pages(const AttentionArgs& args, const float* queries, int slot, float* scores,
                 KeyPrefetcher& shared_prefetcher) {
  constexpr int kPanels = panels_at_once(kRows);
  constexpr size_t kBytes = element_bytes(kFormat);
  KeyPrefetcher prefetcher = shared_prefetcher;
  const int dim = args.layer.head_dim;
  for (int p = 0; p < 2; p += kPanels) {
    const std::byte* keys = keys_near(args, slot + p * kPageTokens);
    const ptrdiff_t second = keys_near(args, slot + kPageTokens) - keys;
    Tile<kRows, kPanels> tile;
    tile.clear();
    for (int i = 0; i < dim; ++i, keys += kPageTokens * kBytes) {
      prefetcher.advance();
      tile.add(queries + i, kHeadStride, [&](int c) { return widen<kFormat>(keys + tile.column(c, second, kBytes)); });
    }
    tile.write(scores + slot + p * kPageTokens, score_stride(args.slots));
  }
  shared_prefetcher = prefetcher;
}

// Turns one query's scores into softmax weights, zero where masked, and returns the denominator. The visible scores are
// first moved side by side, so the sum depends neither on where a tree put the tokens nor on the other queries.
float weigh_scores(const AttentionArgs& args, const Query& query, float* scores, float* path_scores) {
  const Visible& visible = query.visible;
  for (int i = 0; i < visible.path_length; ++i) path_scores[i] = scores[visible.path[i]];
  for (int i = 0; i < visible.path_length; ++i) scores[visible.prefix + i] = path_scores[i];
  float* seen = scores + visible.first;
  const int count = visible.prefix - visible.first + visible.path_length, padded = round_up(count, kLanes);
  for (int i = count; i < padded; ++i) seen[i] = kMasked;

  Floats peaks = splat<Floats>(kMasked), totals{};
  for (int i = 0; i < padded; i += kLanes) peaks = larger(peaks, load<Floats>(seen + i));
  float peak = kMasked, total = 0;
  for (int lane = 0; lane < kLanes; ++lane) peak = larger(peak, float(peaks[lane]));
  for (int i = 0; i < padded; i += kLanes) {
    const Floats weights = exponential(load<Floats>(seen + i) - peak);
    store(seen + i, weights);
    totals += weights;
  }
  for (int lane = 0; lane < kLanes; ++lane) total += totals[lane];
  // `exponential` saturates, so a sink far above the peak gives an output of nearly zero, as it should.
  if (query.sink) total += exponential(splat<Floats>(*query.sink - peak))[0];

  for (int i = 0; i < visible.path_length; ++i) path_scores[i] = scores[visible.prefix + i];
  for (int i = args.first_slot; i < visible.first; ++i) scores[i] = 0;
  for (int i = visible.prefix; i < args.slots; ++i) scores[i] = 0;
  for (int i = 0; i < visible.path_length; ++i) scores[visible.path[i]] = path_scores[i];
  return total;
}

// Sums a query's normalized weights over each block, if a retrieval wants them.
void record_mass(const Query& query, float* weights, int slots, float total) {
  for (int i = slots; i < round_up(slots, kPageTokens); ++i) weights[i] = 0;
  for (int block = 0; block < query.mass_blocks; ++block, weights += kPageTokens) {
    float sums[4] = {};
    if (block * kPageTokens < slots) {
      PACELINE_UNROLL for (int i = 0; i < kPageTokens; ++i) sums[i % 4] += weights[i];
    }
    query.mass[block] = ((sums[0] + sums[2]) + (sums[1] + sums[3])) / total;
  }
}

// Adds the weighted values of one span of slots to some columns of kRows outputs. A zero weight changes no bit of a
// sum.
template <Format kFormat, int kRows>
void mix_values(const AttentionArgs& args, const float* weights, int first_slot, int first_column, int end_column,
                float* outputs) {
  constexpr int kPanels = panels_at_once(kRows);
  constexpr size_t kBytes = element_bytes(kFormat);
  const int padded = round_up(args.layer.head_dim, kStrip), end = lesser(first_slot + kValueSpan, args.slots);
  const size_t stride = score_stride(args.slots), skip = key_bytes(kFormat, args.layer.head_dim);
  for (int d = first_column; d < end_column; d += kPanels * kPanel) {
    Tile<kRows, kPanels> tile;
    tile.read(outputs + d, kHeadStride);
    for (int slot = first_slot; slot < end; slot += kPageTokens) {
      const std::byte* values = keys_near(args, slot) + skip + d * kBytes;
      const std::byte* later = keys_near(args, slot + kValueSpan) + skip + d * kPageTokens * kBytes;
      for (int i = slot, stop = lesser(slot + kPageTokens, end); i < stop; ++i) {
        prefetch(later);
        tile.add(weights + i, stride, [&](int c) { return widen<kFormat>(values + c * kLanes * kBytes); });
        values += padded * kBytes;
        later += kPanels * kPanel * kBytes;
      }
    }
    tile.write(outputs + d, kHeadStride);
  }
}

template <Format kFormat>
void score_slots_as(const AttentionArgs& args, int first_slot, int end_slot) {
  const size_t stride = score_stride(args.slots);
  const RowTiles tiles(args.query_count);
  for (int slot = first_slot; slot < end_slot; slot += 2 * kPageTokens) {
    const std::byte* later = keys_near(args, slot + 4 * kPageTokens);
    const int passes = tiles.count * 2 / panels_at_once(tiles.base);
    KeyPrefetcher prefetcher{later, keys_near(args, slot + 5 * kPageTokens) - later,
                             size_t(ceil_div(kPageTokens * element_bytes(kFormat), passes))};
    for (int t = 0; t < tiles.count; ++t) {
      const int q = tiles.first(t);
      with_rows(tiles.rows(t), [&](auto height) {
        score_pages<kFormat, height.value>(args, args.vectors[q], slot, args.scores + q * stride, prefetcher);
      });
    }
  }
}

void score_slots(const AttentionArgs& args, int first_slot, int end_slot) {
  with_float_format(args.layer.format, [&](auto tag) { score_slots_as<tag.value>(args, first_slot, end_slot); });
}

void weigh_query(AttentionArgs& args, int q) {
  float path_scores[kMaxTreeNodes];
  float* scores = args.scores + q * score_stride(args.slots);
  args.totals[q] = weigh_scores(args, args.queries[q], scores, path_scores);
  record_mass(args.queries[q], scores, args.slots, args.totals[q]);
}

// The weighted values of every query, in some of the columns.
struct ValueSums {
  alignas(64) float rows[kMaxQueries][kHeadStride];

  ValueSums(const AttentionArgs& args, int first_column, int end_column) {
    for (int q = 0; q < args.query_count; ++q)
      __builtin_memset(rows[q] + first_column, 0, (end_column - first_column) * sizeof(float));
  }

  void write(const AttentionArgs& args, int first_column, int end_column) const {
    end_column = lesser(end_column, args.layer.head_dim);
    for (int q = 0; q < args.query_count; ++q) {
      const float inverse = 1 / args.totals[q];
      for (int i = first_column; i < end_column; ++i) args.queries[q].output[i] = rows[q][i] * inverse;
    }
  }
};

template <Format kFormat>
void mix_columns_as(const AttentionArgs& args, int first_column, int end_column) {
  const size_t stride = score_stride(args.slots);
  const RowTiles tiles(args.query_count);
  ValueSums sums(args, first_column, end_column);
  for (int slot = args.first_slot; slot < args.slots; slot += kValueSpan) {
    for (int t = 0; t < tiles.count; ++t) {
      const int q = tiles.first(t);
      with_rows(tiles.rows(t), [&](auto height) {
        mix_values<kFormat, height.value>(args, args.scores + q * stride, slot, first_column, end_column, sums.rows[q]);
      });
    }
  }
  sums.write(args, first_column, end_column);
}

void mix_columns(const AttentionArgs& args, int first_column, int end_column) {
  with_float_format(args.layer.format, [&](auto tag) { mix_columns_as<tag.value>(args, first_column, end_column); });
}

}  // namespace
}  // namespace paceline
