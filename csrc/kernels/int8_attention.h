// Attention over int8 KV, with integer products for the scores and for the values. layout.h describes a page.
//
// Softmax weights are rounded with one scale for each group of kWeightGroup tokens. A group is a run of positions in
// the query's own text, wherever a tree has put those tokens. Integer sums are exact in any order, so a row's result
// has the same bits in a tree as in a chain.
#pragma once

namespace paceline {
namespace {

constexpr int kDotColumns = 2;  // vectors in a tile
constexpr int kDotRows = lesser(kTileRows, (kRegisters - 6) / kDotColumns);
constexpr int kMaxWeightCode = kDotTakesSignedCodes || kDotSaturates ? INT8_MAX : UINT8_MAX;
constexpr float kMinKvScale = 1e-30f;  // for a vector of zeros

// The low byte of the result is the nearest integer.
PACELINE_INLINE uint8_t rounded_byte(float value) { return uint8_t(__builtin_bit_cast(uint32_t, value + kRoundingShift)); }

// Floats that are not negative have the order of their bits, and compilers vectorize a maximum only of integers.
PACELINE_INLINE float max_magnitude(const float* values, int count) {
  int32_t peak = 0;
  for (int i = 0; i < count; ++i) peak = larger(peak, __builtin_bit_cast(int32_t, values[i]) & INT32_MAX);
  return __builtin_bit_cast(float, peak);
}

// The rotation of backends/kv_formats.py, which is its own inverse.
void hadamard(const float* input, int dim, float* output) {
  const int size = dim & -dim, half = size / 2;
  const float scale = 1 / __builtin_sqrtf(float(size));
  for (int start = 0; start < dim; start += size) {
    float buffers[2][kMaxHeadDim];
    const float* from = input + start;
    for (int width = 1, turn = 0; width < size; width *= 2, turn ^= 1) {
      float* __restrict to = buffers[turn];
      for (int i = 0; i < half; ++i) {
        to[i] = from[2 * i] + from[2 * i + 1];
        to[half + i] = from[2 * i] - from[2 * i + 1];
      }
      from = to;
    }
    for (int i = 0; i < size; ++i) output[start + i] = from[i] * scale;
  }
}

// Writes `dim` codes and then zeros up to `padded`, and returns the scale that takes `peak` to 127.
float quantize(const float* values, int dim, int padded, float peak, uint8_t* __restrict codes) {
  const float scale = larger(peak / INT8_MAX, kMinKvScale), inverse = 1 / scale;
  for (int i = 0; i < dim; ++i) codes[i] = rounded_byte(values[i] * inverse);
  for (int i = dim; i < padded; ++i) codes[i] = 0;
  return scale;
}

// Writes one token of a panel of keys, and returns its scale.
float write_key(const float* key, int dim, std::byte* panel, int offset) {
  float rotated[kMaxHeadDim];
  uint8_t codes[kMaxHeadDim];
  hadamard(key, dim, rotated);
  const float scale = quantize(rotated, dim, round_up(dim, 4), max_magnitude(rotated, dim), codes);
  for (int i = 0; i < dim; i += 4) store(panel + i * kPageTokens + offset * 4, load<uint32_t>(codes + i) ^ 0x80808080);
  return scale;
}

void write_int8_kv(const KvLayer& layer, int kv_head, int page, int offset, const float* key, const float* value) {
  const int dim = layer.head_dim, padded = round_up(dim, kStrip);
  const Int8Page target(keys_of(layer, kv_head, page), dim);
  uint8_t codes[kMaxHeadDim];
  target.key_scales[offset] = write_key(key, dim, target.keys, offset);
  target.value_scales[offset] = quantize(value, dim, padded, max_magnitude(value, dim), codes);
  std::byte* values = target.value(offset, padded);
  for (int i = 0; i < padded; ++i) values[4 * i] = std::byte(codes[i]);
}

void quantize_query(AttentionArgs& args, int q) {
  const int dim = args.layer.head_dim;
  Int8Query& query = args.quantized[q];
  float rotated[kMaxHeadDim], pairs[kMaxHeadDim / 2];
  hadamard(args.vectors[q], dim, rotated);
  for (int i = 0; kDotSaturates && i < dim / 2; ++i)  // see kActivationPair
    pairs[i] = __builtin_fabsf(rotated[2 * i]) + __builtin_fabsf(rotated[2 * i + 1]);
  const float peak = kDotSaturates ? max_magnitude(pairs, dim / 2) : max_magnitude(rotated, dim);
  query.scale = quantize(rotated, dim, round_up(dim, 4), peak, query.codes);
  int sum = 0;
  for (int i = 0; !kDotTakesSignedCodes && i < dim; ++i) sum += int8_t(query.codes[i]);
  query.start = -128 * sum;
}

// Calls body(row, column) for a tile of integer sums; see Tile::for_each_register.
template <int kRows, int kIndex = 0, class Body>
PACELINE_INLINE void for_each_sum(Body body) {
  body(kIndex / kDotColumns, kIndex % kDotColumns);
  if constexpr (kIndex + 1 < kRows * kDotColumns) for_each_sum<kRows, kIndex + 1>(body);
}

// One vector's worth of tokens in a panel of keys.
struct KeyColumn {
  const std::byte* codes;
  const float* scales;
  const std::byte* later;  // the codes to prefetch meanwhile
};

template <int kRows>
__attribute__((noinline)) PACELINE_FLATTEN void score_keys(const Int8Query* queries, int dim,
                                                           const KeyColumn (&columns)[kDotColumns], float* scores,
                                                           size_t stride) {
  Ints sums[kRows][kDotColumns];
  for_each_sum<kRows>([&](int r, int c) { sums[r][c] = splat<Ints>(queries[r].start); });
  for (size_t i = 0; i < size_t(dim); i += 4) {
    Ints keys[kDotColumns];
    PACELINE_UNROLL for (int c = 0; c < kDotColumns; ++c) {
      prefetch(columns[c].later + i * kPageTokens);
      keys[c] = load<Ints>(columns[c].codes + i * kPageTokens) ^ int32_t(kDotTakesSignedCodes ? 0x80808080 : 0);
    }
    for_each_sum<kRows>([&](int r, int c) {
      sums[r][c] = add_dot(sums[r][c], keys[c], splat<Ints>(load<int32_t>(queries[r].codes + i)));
    });
  }
  for_each_sum<kRows>([&](int r, int c) {
    store(scores + r * stride + c * kLanes,
          __builtin_convertvector(sums[r][c], Floats) * load<Floats>(columns[c].scales) * queries[r].scale);
  });
}

PACELINE_INLINE Int8Page page_near(const AttentionArgs& args, int slot) {
  return {const_cast<std::byte*>(keys_near(args, slot)), args.layer.head_dim};
}

// The scratch memory that follows the scores. Each query has a row of codes, and a row of their groups' scales.
struct Int8Weights {
  size_t stride, scale_stride;
  float *value_scales, *scales;
  uint8_t* codes;

  explicit Int8Weights(const AttentionArgs& args)
      : stride(score_stride(args.slots)),
        scale_stride(ceil_div(args.slots, kWeightGroup)),
        value_scales(args.scores + args.query_count * stride),
        scales(value_scales + stride),
        codes(reinterpret_cast<uint8_t*>(scales + args.query_count * scale_stride)) {}
};

// It also lays the values' scales side by side, since they are in the cache now and every query will need them.
void score_int8_slots(const AttentionArgs& args, int first_slot, int end_slot) {
  const Int8Weights weights(args);
  const RowTiles tiles(args.query_count, kDotRows);
  for (int first = first_slot; first < end_slot; first += kDotColumns * kLanes) {
    KeyColumn columns[kDotColumns];
    for (int c = 0, slot = first; c < kDotColumns; ++c, slot += kLanes) {
      const Int8Page page = page_near(args, slot), later = page_near(args, slot + 4 * kPageTokens);
      const int offset = slot % kPageTokens;
      columns[c] = {page.keys + 4 * offset, page.key_scales + offset, later.keys};
      store(weights.value_scales + slot, load<Floats>(page.value_scales + offset));
      prefetch(later.keys - 2 * kLine);  // the scales
      prefetch(later.keys - kLine);
    }
    for (int t = 0; t < tiles.count; ++t) {
      const int q = tiles.first(t);
      with_rows<kDotRows>(tiles.rows(t), [&](auto height) {
        score_keys<height.value>(args.quantized + q, args.layer.head_dim, columns,
                                 args.scores + q * weights.stride + first, weights.stride);
      });
    }
  }
}

PACELINE_INLINE float largest_lane(Floats values) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  store(quads, values);
  PACELINE_UNROLL for (int i = 1; i < kLanes / 4; ++i) quads[0] = larger(quads[0], quads[i]);
  return larger(larger<float>(quads[0][0], quads[0][1]), larger<float>(quads[0][2], quads[0][3]));
}

// Rounds one group's weights times their values' scales, and returns the group's scale. The scale of a masked slot
// may be anything, NaN included.
PACELINE_INLINE float quantize_weights(const float* weights, const float* value_scales, uint8_t* __restrict codes) {
  constexpr int kVectors = kWeightGroup / kLanes;
  Floats products[kVectors], peaks{};
  PACELINE_UNROLL for (int i = 0; i < kVectors; ++i) {
    const Floats weight = load<Floats>(weights + i * kLanes);
    products[i] = weight == 0 ? Floats{} : weight * load<Floats>(value_scales + i * kLanes);
    peaks = larger(peaks, products[i]);
  }
  const float peak = larger(largest_lane(peaks), kMinKvScale), inverse = kMaxWeightCode / peak;
  int32_t rounded[kWeightGroup];
  PACELINE_UNROLL for (int i = 0; i < kVectors; ++i)
    store(rounded + i * kLanes, multiply_add(products[i], splat<Floats>(inverse), splat<Floats>(kRoundingShift)));
  for (int i = 0; i < kWeightGroup; ++i) codes[i] = uint8_t(rounded[i]);
  return peak * (1.f / kMaxWeightCode);
}

constexpr int group_start(int position) { return position / kWeightGroup * kWeightGroup; }

// Rounds the groups in which a query's positions are its slots. The others stay zero, and are left to `mix_path`.
void weigh_int8_query(AttentionArgs& args, int q) {
  weigh_query(args, q);
  const Int8Weights weights(args);
  const Visible& visible = args.queries[q].visible;
  const int first = group_start(args.first_slot), end = round_up(args.slots, kWeightGroup);
  const int in_place_end = visible.path_length ? group_start(visible.path_position) : end;
  float* row = args.scores + q * weights.stride;
  for (int i = first; i < args.first_slot; ++i) row[i] = 0;
  for (int i = args.slots; i < end; ++i) row[i] = 0;
  for (int slot = first; slot < end; slot += kWeightGroup) {
    uint8_t* codes = weights.codes + q * weights.stride + slot;
    weights.scales[q * weights.scale_stride + slot / kWeightGroup] =
        slot < in_place_end ? quantize_weights(row + slot, weights.value_scales + slot, codes) : 0;
  }
}

// One group's weights for some queries, on the pages from `first_slot` to `end_slot`.
struct WeightTile {
  const uint8_t* codes;  // from `first_slot` on
  size_t stride;
  const float* scales;
  size_t scale_stride;
  int first_slot, end_slot;
};

template <int kRows>
__attribute__((noinline)) PACELINE_FLATTEN void mix_codes(const AttentionArgs& args, const WeightTile& tile,
                                                          int first_column, int end_column, float* outputs) {
  const size_t quad_bytes = 4 * round_up(args.layer.head_dim, kStrip), stride = tile.stride;
  for (int d = first_column; d < end_column; d += kDotColumns * kLanes) {
    Ints sums[kRows][kDotColumns];
    for_each_sum<kRows>([&](int r, int c) { sums[r][c] = Ints{}; });
    const uint8_t* codes = tile.codes;
    for (int slot = tile.first_slot; slot < tile.end_slot; slot += kPageTokens) {
      const std::byte* values = page_near(args, slot).values + 4 * d;
      const ptrdiff_t to_later = page_near(args, slot + kWeightGroup).values + 4 * d - values;
      for (const uint8_t* end = codes + kPageTokens; codes < end; codes += 4, values += quad_bytes) {
        Ints columns[kDotColumns];
        PACELINE_UNROLL for (int c = 0; c < kDotColumns; ++c) {
          if (c * sizeof(Ints) % kLine == 0) prefetch(values + to_later + c * sizeof(Ints));
          columns[c] = load<Ints>(values + c * sizeof(Ints));
        }
        for_each_sum<kRows>([&](int r, int c) {
          sums[r][c] = add_dot(sums[r][c], splat<Ints>(load<int32_t>(codes + r * stride)), columns[c]);
        });
      }
    }
    for_each_sum<kRows>([&](int r, int c) {
      float* output = outputs + r * kHeadStride + d + c * kLanes;
      const Floats scale = splat<Floats>(tile.scales[r * tile.scale_stride]);
      store(output, multiply_add(__builtin_convertvector(sums[r][c], Floats), scale, load<Floats>(output)));
    });
  }
}

// Adds the groups of one query that have nodes of a tree in them.
void mix_path(const AttentionArgs& args, int q, int first_column, int end_column, float* output) {
  const Int8Weights weights(args);
  const Visible& visible = args.queries[q].visible;
  const int end = visible.path_position + visible.path_length;
  for (int start = group_start(visible.path_position); start < end; start += kWeightGroup) {
    const int first = larger(start, lesser(visible.first, visible.path_position));
    const int last = lesser(start + kWeightGroup, end) - 1;
    const auto slot_of = [&](int at) {
      return at < visible.path_position ? at : visible.path[at - visible.path_position];
    };
    float gathered[kWeightGroup] = {}, value_scales[kWeightGroup] = {};
    for (int at = first; at <= last; ++at) {
      gathered[at - start] = args.scores[q * weights.stride + slot_of(at)];
      value_scales[at - start] = weights.value_scales[slot_of(at)];
    }
    uint8_t codes[kWeightGroup], by_slot[kMaxTreeNodes + 2 * kWeightGroup];
    const float scale = quantize_weights(gathered, value_scales, codes);
    const WeightTile tile{by_slot, 0, &scale, 0, slot_of(first) / kPageTokens * kPageTokens, slot_of(last) + 1};
    __builtin_memset(by_slot, 0, round_up(tile.end_slot - tile.first_slot, kPageTokens));
    for (int at = first; at <= last; ++at) by_slot[slot_of(at) - tile.first_slot] = codes[at - start];
    mix_codes<1>(args, tile, first_column, end_column, output);
  }
}

void mix_int8_columns(const AttentionArgs& args, int first_column, int end_column) {
  const Int8Weights weights(args);
  const RowTiles tiles(args.query_count, kDotRows);
  ValueSums sums(args, first_column, end_column);
  for (int start = group_start(args.first_slot); start < args.slots; start += kWeightGroup) {
    const int first = larger(start, args.first_slot), end = lesser(start + kWeightGroup, args.slots);
    for (int t = 0; t < tiles.count; ++t) {
      const int q = tiles.first(t);
      const float* scales = weights.scales + q * weights.scale_stride + start / kWeightGroup;
      const WeightTile tile{
          weights.codes + q * weights.stride + first, weights.stride, scales, weights.scale_stride, first, end};
      with_rows<kDotRows>(tiles.rows(t), [&](auto height) {
        mix_codes<height.value>(args, tile, first_column, end_column, sums.rows[q]);
      });
    }
  }
  for (int q = 0; q < args.query_count; ++q) {
    if (args.queries[q].visible.path_length) mix_path(args, q, first_column, end_column, sums.rows[q]);
  }
  sums.write(args, first_column, end_column);
}

// A summary is that of the keys before their rotation. Its maxima and its minima are each stored as a key is.
void summarize_int8(const KvLayer& layer, int kv_head, int page, int summary_page, int offset) {
  const int dim = layer.head_dim;
  const Int8Page source(keys_of(layer, kv_head, page), dim), target(keys_of(layer, kv_head, summary_page), dim);
  float rotated[kMaxHeadDim], key[kMaxHeadDim], maxima[kMaxHeadDim], minima[kMaxHeadDim];
  for (int t = 0; t < kPageTokens; ++t) {
    for (int i = 0; i < dim; ++i)
      rotated[i] = float(int(source.keys[i / 4 * kLine + t * 4 + i % 4]) - 128) * source.key_scales[t];
    hadamard(rotated, dim, key);
    for (int i = 0; i < dim; ++i) {
      maxima[i] = t ? larger(maxima[i], key[i]) : key[i];
      minima[i] = t ? smaller(minima[i], key[i]) : key[i];
    }
  }
  target.key_scales[offset] = write_key(maxima, dim, target.keys, offset);
  target.value_scales[offset] = write_key(minima, dim, target.values, offset);
}

void score_int8_summaries(const AttentionArgs& args, int q, int summary_page, float* scores) {
  const Int8Page page(keys_of(args.layer, args.kv_head, summary_page), args.layer.head_dim);
  for (int t = 0; t < kPageTokens; t += kLanes) {
    float both[2 * kLanes];
    const KeyColumn maxima{page.keys + 4 * t, page.key_scales + t, page.keys};
    const KeyColumn minima{page.values + 4 * t, page.value_scales + t, page.values};
    score_keys<1>(args.quantized + q, args.layer.head_dim, {maxima, minima}, both, 0);
    store(scores + t, larger(load<Floats>(both), load<Floats>(both + kLanes)));
  }
}

}  // namespace
}  // namespace paceline
