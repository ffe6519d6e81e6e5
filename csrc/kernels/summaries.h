// A block's summary is the element-wise maximum and minimum of its keys. Sixteen blocks' summaries share a page
// of the cache: a panel of maxima where keys would lie, and one of minima where values would.
#pragma once

namespace paceline {
namespace {

// Writes the summary of the keys in `page` to place `offset` of `summary_page`.
void summarize(const KvLayer& layer, int kv_head, int page, int summary_page, int offset) {
  with_float_format(layer.format, [&](auto tag) {
    constexpr size_t kBytes = element_bytes(tag.value);
    const std::byte* keys = keys_of(layer, kv_head, page);
    std::byte* maxima = keys_of(layer, kv_head, summary_page) + offset * kBytes;
    std::byte* minima = maxima + key_bytes(tag.value, layer.head_dim);
    for (int i = 0; i < layer.head_dim; ++i) {
      const size_t at = i * kPageTokens * kBytes;
      float values[kPageTokens];
      for (int t = 0; t < kPageTokens; t += kLanes) store(values + t, widen<tag.value>(keys + at + t * kBytes));
      Floats extremes = splat<Floats>(values[0]);
      for (float value : values) {
        extremes[0] = larger(float(extremes[0]), value);
        extremes[1] = smaller(float(extremes[1]), value);
      }
      std::byte narrowed[kLanes * kBytes];
      narrow<tag.value>(narrowed, extremes);
      __builtin_memcpy(maxima + at, narrowed, kBytes);
      __builtin_memcpy(minima + at, narrowed + kBytes, kBytes);
    }
  });
}

// Computes max(query . maxima, query . minima) for each of a summary page's sixteen blocks.
void score_summaries(const AttentionArgs& args, int q, int summary_page, float* scores) {
  const KvLayer& layer = args.layer;
  const float* query = args.vectors[q];
  with_float_format(layer.format, [&](auto tag) {
    constexpr size_t kBytes = element_bytes(tag.value);
    const std::byte* maxima = keys_of(layer, args.kv_head, summary_page);
    const ptrdiff_t second = key_bytes(tag.value, layer.head_dim);
    Tile<1, 2> tile;
    tile.clear();
    for (int i = 0; i < layer.head_dim; ++i, maxima += kPageTokens * kBytes)
      tile.add(query + i, 0, [&](int c) { return widen<tag.value>(maxima + tile.column(c, second, kBytes)); });
    for (int c = 0; c < kPanelVectors; ++c)
      store(scores + c * kLanes, larger(tile.sums[0][c], tile.sums[0][kPanelVectors + c]));
  });
}

}  // namespace
}  // namespace paceline
