// How weights, activations and KV lie in memory. The same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paceline {

// clang-format off
enum class Format {
  float32, float16, bfloat16, int8,
  // The rest are the coded formats. These are named after the ggml types whose values they hold exactly.
  q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4,
  // These hold the values of ggml's IQ1, IQ2 and IQ3 types, with a code for each weight in place of their codebooks.
  iq1, iq2, iq3xxs, iq3s,
  // These hold AWQ, GPTQ and compressed-tensors weights, of 4 or 8 bits, in groups of 32 or 128.
  w4_g32, w4_g128, w8_g32, w8_g128,
};
// clang-format on

// A weight matrix is cut into panels of 16 outputs. A panel holds its inputs in order, so a kernel streams it
// once and broadcasts activations against it: no horizontal sums, and one summation order for any row count.
//   float32, float16   [input][16 outputs]
//   bfloat16           [input pair][16 outputs][2], which widens by one shift or one mask
//   int8               per chunk: 16 float scales, then [input quad][16 outputs][4], each byte offset by 128
// The two panels of a strip alternate chunk by chunk, since a core reads one stream much faster than two.
constexpr int kPanel = 16;
constexpr int kStrip = 2 * kPanel;  // the unit of work; a gated strip is one gate panel and one up panel
constexpr int kChunk = 256;         // inputs that share an int8 weight scale, and the unit of cache blocking
constexpr int kBlock = 32;          // inputs that share an int8 activation scale; inputs are padded to this

// Without a dot-product instruction, int8 is fast only if products are summed in 16 bits. One such lane takes
// half a block: inputs 0 and 1, or 2 and 3, of each quad. Scales are chosen to bound the Euclidean norm of
// every half, so by Cauchy-Schwarz the sum always fits and the arithmetic is exact.
constexpr int kWeightNorm = 222;
constexpr int kActivationNorm = 147;
static_assert(kWeightNorm * kActivationNorm <= INT16_MAX);
// x86 adds two unsigned-by-signed products with saturation, so |a0| + |a1| is bounded too.
constexpr int kActivationPair = 128;
static_assert(UINT8_MAX * kActivationPair <= INT16_MAX);
// A block's scale is an integer multiple of its chunk's, so a chunk is summed in 32 bits.
constexpr int kMaxMultiplier = 4095;
static_assert(int64_t{INT16_MAX} * kMaxMultiplier * 2 * (kChunk / kBlock) <= INT32_MAX);

struct alignas(64) QuantizedChunk {
  int8_t values[kChunk];
  int32_t offsets[kChunk / kBlock];      // cancels the weights' offset of 128; encoded by the instruction set
  int32_t multipliers[kChunk / kBlock];  // encoded by the instruction set
  float scale;
};

// A coded matrix keeps the integer codes and the scales of a checkpoint that is already quantized, so no weight is
// rounded again. Within a group of inputs, weight = scale * (code - zero) + offset. Panels, strips and chunks are as
// above, and a chunk of a panel holds its scales and then its codes. Both are made of lines of 64 bytes. A line of
// codes is [16 outputs][4 inputs], so shifts and masks alone turn it into the operand of a dot product.
//
// How the codes lie and how the scales lie are separate choices. Only the codes select a kernel. The scales are
// expanded to floats once a chunk, so another kind of scale costs no kernel.
constexpr int kLine = 4 * kPanel;

// The lines of one block. Quad q is the block's inputs 4q to 4q + 3.
enum class Codes {
  bits2,  // a line for each group of 16, with quad j in bits 2j and 2j + 1
  // A line for each group of 16, with quads 0 and 1 in its low 6 bits. Then a line with a nibble for each group, whose
  // top 3 bits are quad 3. Quad 2 is the nibble's low 3 bits XOR the line's top 3, so one mask serves all four.
  bits3,
  bits4,   // 4 lines: line j has quad 2j in its low nibbles and quad 2j + 1 in its high ones
  bits5,   // those 4 lines, then a line whose bit q is the fifth bit of quad q
  bits6,   // 3 lines for each group of 16: line j has quad j in its low 6 bits, and bits 2j and 2j + 1 of quad 3 above
  bits8,   // 8 lines, each byte offset by 128
  table3,  // as bits3, but a code is an index into a table of levels
  table4,  // as bits4, and likewise
};

// The scales of one chunk. The K-quants keep their two levels: a product of the two needs a float32, and one for
// each group would make the matrix a quarter larger.
enum class Scales {
  // [block][16 outputs], padded to a line. Codes of 4 or 5 bits get the offset that centres them.
  float16,
  // A line for each block: 16 float16 scales, then 16 offsets.
  float16_pairs,
  // A line of 16 float16 factors for the scales and 16 for the offsets. Then 3 lines of [16 outputs] words, which
  // hold 8 scales and then 8 negated offsets of 6 bits each: five to a word, and the last in the words' top 2 bits.
  six_bit_pairs,
  // The same line of factors. Then bytes as [group quad][16 outputs][4], with a scale below a negated offset.
  nibble_pairs,
  // A line of 16 float32 factors, then signed bytes as [group quad][16 outputs][4].
  signed_bytes,
  // A line of float32 scales for each block, or for each 128 inputs. With 4-bit codes, the lowest 4 bits of a scale
  // are its group's zero point instead. Checkpoints have scales of 16 bits, so nothing is lost.
  float32_by_block,
  float32_by_128,
  // Bytes as [block quad][16 outputs][4]. A byte e stands for 2^(e - 128), except that 0 stands for zero.
  exponents,
};

// The levels that the codes of a table stand for. A kernel reads them at run time, so another table costs no kernel.
enum class Table { none, iq1, iq2, iq3xxs, iq3s, iq4, fp4 };
constexpr int8_t kTables[][16] = {
    {},
    {-9, -7, -1, 1, 7, 9},
    {-43, -25, -8, 8, 25, 43},
    {-31, -26, -22, -18, -14, -10, -6, -2, 2, 6, 10, 14, 18, 22, 26, 31},
    {-15, -13, -11, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 11, 13, 15},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12},  // E2M1, doubled
};

struct CodedLayout {
  Codes codes;
  Scales scales;
  Table table = Table::none;
};

// Activations for a coded matrix. A checkpoint's codes obey no bound on their norm, so the bounds that keep sums
// exact without a dot-product instruction are on the activations alone:
//   bits2, 3, 4 and 6   Any int8 values will do, and half of a group is summed in 16 bits.
//   bits5, table3       The same sum fits if |a0| + |a1| is at most kActivationPair.
//   bits8, table4       That bound keeps one pair from saturating, and pairs are summed in 32 bits.
static_assert(15 * INT8_MAX * (kBlock / 2) <= INT16_MAX && 32 * INT8_MAX * (kBlock / 4) <= INT16_MAX);
static_assert(31 * kActivationPair * (kBlock / 4) <= INT16_MAX && 43 * kActivationPair * (kBlock / 8) <= INT16_MAX);
// A block's scale is its chunk's times a power of two, which simd/wide_sum.h applies at no cost.
constexpr int kMaxGroupMultiplier = 1 << 14;
constexpr int kMaxGroups = kChunk / 16;

struct alignas(64) GroupedChunk {
  int8_t values[kChunk];
  union {
    float sums[kMaxGroups];      // for codes with offsets: the sum of each group's values, times its multiplier
    int32_t starts[kMaxGroups];  // for the others: cancels the codes' zero; encoded by the instruction set
  };
  int32_t multipliers[kChunk / kBlock];  // encoded by the instruction set
  float scale;
};

// For each layer, page and KV head: keys as [head_dim][16 tokens], which is a panel, then values as
// [16 tokens][head_dim padded to a strip]. A recurrent layer's page is [16 tokens][input_stride].
//
// An int8 page has 16 float scales for the keys and 16 for the values. Each product then finds four consecutive terms
// of its sum in a lane: the keys lie as [head_dim quad][16 tokens][4], each byte offset by 128, and the values as
// [token quad][head_dim padded to a strip][4]. The keys are rotated first; backends/kv_formats.py says why.
constexpr int kPageTokens = kPanel;

// Internal linkage: a copy compiled for a wider instruction set must never be the one that the linker keeps.
namespace {

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }
constexpr int lesser(int a, int b) { return a < b ? a : b; }

constexpr size_t element_bytes(Format format) { return format == Format::float32 ? 4 : format == Format::int8 ? 1 : 2; }

// The bytes that the first `inputs` inputs of a panel take.
constexpr size_t panel_bytes(Format format, int inputs) {
  const size_t scales = format == Format::int8 ? ceil_div(inputs, kChunk) * sizeof(float) : 0;
  return kPanel * (round_up(inputs, kBlock) * element_bytes(format) + scales);
}

constexpr bool is_float(Format format) { return format < Format::int8; }
constexpr bool is_coded(Format format) { return format > Format::int8; }

// The bytes that one row of activations takes for each chunk.
constexpr size_t activation_bytes(Format format) {
  if (is_float(format)) return kChunk * sizeof(float);
  return is_coded(format) ? sizeof(GroupedChunk) : sizeof(QuantizedChunk);
}

constexpr CodedLayout coded_layout(Format format) {
  constexpr CodedLayout kLayouts[] = {
      {Codes::bits4, Scales::float16},                       // q4_0
      {Codes::bits4, Scales::float16_pairs},                 // q4_1
      {Codes::bits5, Scales::float16},                       // q5_0
      {Codes::bits5, Scales::float16_pairs},                 // q5_1
      {Codes::bits8, Scales::float16},                       // q8_0
      {Codes::bits2, Scales::nibble_pairs},                  // q2_k
      {Codes::bits3, Scales::signed_bytes},                  // q3_k
      {Codes::bits4, Scales::six_bit_pairs},                 // q4_k
      {Codes::bits5, Scales::six_bit_pairs},                 // q5_k
      {Codes::bits6, Scales::signed_bytes},                  // q6_k
      {Codes::table4, Scales::float16, Table::iq4},          // iq4_nl
      {Codes::table4, Scales::signed_bytes, Table::iq4},     // iq4_xs
      {Codes::table4, Scales::exponents, Table::fp4},        // mxfp4
      {Codes::table3, Scales::signed_bytes, Table::iq1},     // iq1
      {Codes::table3, Scales::signed_bytes, Table::iq2},     // iq2
      {Codes::table4, Scales::signed_bytes, Table::iq3xxs},  // iq3xxs
      {Codes::table4, Scales::signed_bytes, Table::iq3s},    // iq3s
      {Codes::bits4, Scales::float32_by_block},              // w4_g32
      {Codes::bits4, Scales::float32_by_128},                // w4_g128
      {Codes::bits8, Scales::float32_by_block},              // w8_g32
      {Codes::bits8, Scales::float32_by_128},                // w8_g128
  };
  return kLayouts[int(format) - int(Format::q4_0)];
}

struct CodeTraits {
  int bits;
  int group_inputs;
  // Codes have either a zero, which costs nothing since it only starts the integer sum, or an offset for each group.
  int zero;
};
constexpr CodeTraits kCodeTraits[] = {
    {2, 16, 0},    // bits2
    {3, 16, 4},    // bits3
    {4, 32, 0},    // bits4
    {5, 32, 0},    // bits5
    {6, 16, 32},   // bits6
    {8, 32, 128},  // bits8
    {3, 16, 64},   // table3
    {4, 32, 128},  // table4
};

constexpr int block_lines(Codes codes) { return kCodeTraits[int(codes)].bits; }
constexpr int group_inputs(Codes codes) { return kCodeTraits[int(codes)].group_inputs; }
constexpr int code_zero(Codes codes) { return kCodeTraits[int(codes)].zero; }
constexpr bool unpacks_to_8_bits(Codes codes) { return code_zero(codes) == 128; }
constexpr bool has_offsets(Codes codes) { return code_zero(codes) == 0; }

// The bytes of a panel's scales in a chunk of `inputs` inputs.
constexpr size_t scale_bytes(CodedLayout layout, int inputs) {
  if (layout.scales == Scales::float16) return ceil_div(inputs, 2 * kBlock) * kLine;
  if (layout.scales == Scales::float32_by_block || layout.scales == Scales::float16_pairs)
    return ceil_div(inputs, kBlock) * kLine;
  if (layout.scales == Scales::float32_by_128 || layout.scales == Scales::exponents)
    return ceil_div(inputs, 128) * kLine;
  return layout.scales == Scales::six_bit_pairs ? 4 * kLine : kLine + kChunk / group_inputs(layout.codes) * kPanel;
}

// The bytes that the first `inputs` inputs of a coded panel take.
constexpr size_t coded_panel_bytes(CodedLayout layout, int inputs) {
  const size_t last_scales = inputs % kChunk ? scale_bytes(layout, inputs % kChunk) : 0;
  const size_t scales = inputs / kChunk * scale_bytes(layout, kChunk) + last_scales;
  return scales + size_t(ceil_div(inputs, kBlock)) * block_lines(layout.codes) * kLine;
}

// Where the chunk of `panel` that begins at `first_input` lies, in a coded matrix of `inputs` inputs.
constexpr size_t coded_chunk_offset(CodedLayout layout, int inputs, int panel, int first_input) {
  const size_t beside = panel % 2 * coded_panel_bytes(layout, lesser(kChunk, inputs - first_input));
  return 2 * (panel / 2 * coded_panel_bytes(layout, inputs) + coded_panel_bytes(layout, first_input)) + beside;
}

// The extra strip lets a kernel read whole strips from any input on.
constexpr size_t input_stride(int inputs) { return round_up(inputs, kStrip) + kStrip; }
constexpr size_t key_bytes(Format format, int head_dim) {
  return kPageTokens * (format == Format::int8 ? round_up(head_dim, 4) : head_dim * element_bytes(format));
}
constexpr size_t head_page_bytes(Format format, int head_dim) {
  const size_t scales = format == Format::int8 ? 2 * kPageTokens * sizeof(float) : 0;
  return scales + key_bytes(format, head_dim) + key_bytes(format, round_up(head_dim, kStrip));
}

struct Int8Page {
  float *key_scales, *value_scales;
  std::byte *keys, *values;

  Int8Page(std::byte* start, int head_dim)
      : key_scales(reinterpret_cast<float*>(start)),
        value_scales(key_scales + kPageTokens),
        keys(start + 2 * kPageTokens * sizeof(float)),
        values(keys + key_bytes(Format::int8, head_dim)) {}

  // The first code of a token's value. The others follow four bytes apart.
  std::byte* value(int offset, int padded_dim) const { return values + offset / 4 * 4 * padded_dim + offset % 4; }
};

}  // namespace
}  // namespace paceline
