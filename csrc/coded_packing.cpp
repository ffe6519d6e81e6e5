#include "coded_packing.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <initializer_list>

namespace paceline {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int kQuads = kBlock / 4;
constexpr uint32_t kBytes = 0x01010101;  // times a byte, repeats it for each code of a quad

uint32_t read_word(const uint8_t* source) {
  uint32_t word;
  std::memcpy(&word, source, sizeof(word));
  return word;
}

float read_float16(const uint8_t* source) {
  const int bits = source[0] | source[1] << 8;
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = exponent ? std::ldexp(float(1024 + fraction), exponent - 25) : std::ldexp(float(fraction), -24);
  if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}

// One output's place in a chunk of a panel.
class Lane {
 public:
  Lane(const PackedMatrix& matrix, int packed_row, int first_input) : lane_(packed_row % kPanel) {
    const CodedLayout layout = coded_layout(matrix.format);
    const int inputs = lesser(kChunk, matrix.inputs - first_input);
    scales_ = matrix.data + coded_chunk_offset(layout, matrix.inputs, packed_row / kPanel, first_input);
    codes_ = scales_ + scale_bytes(layout, inputs);
    blocks_ = ceil_div(inputs, kBlock);
  }

  void set_float16(int index, const void* value) { std::memcpy(scales_ + (index * kPanel + lane_) * 2, value, 2); }
  void set_scale_word(int line, uint32_t word) { write(scales_, line, word); }
  void set_scale_byte(int index, uint8_t value) {
    scales_[index / 4 * kLine + lane_ * 4 + index % 4] = std::byte{value};
  }

  // Packs 8 scales and 8 minima of 6 bits each.
  void set_six_bit_pairs(const uint32_t* fields) {
    for (int line = 0; line < 3; ++line) {
      uint32_t word = fields[15] >> 2 * line << 30;
      for (int i = 0; i < 5; ++i) word |= fields[5 * line + i] << 6 * i;
      set_scale_word(1 + line, word);
    }
  }

  // Packs one block, unless it lies past the matrix's inputs. `quad(q)` gives the codes of quad q, one to a byte.
  template <Codes kCodes, class Quad>
  void set_codes(int block, Quad quad) {
    if (block >= blocks_) return;
    uint32_t quads[kQuads];
    for (int q = 0; q < kQuads; ++q) quads[q] = quad(q);
    int line = block * block_lines(kCodes);
    if constexpr (kCodes == Codes::bits8) {
      for (uint32_t codes : quads) write(codes_, line++, codes);
    } else if constexpr (kCodes == Codes::bits2) {
      for (int q = 0; q < kQuads; q += 4)
        write(codes_, line++, quads[q] | quads[q + 1] << 2 | quads[q + 2] << 4 | quads[q + 3] << 6);
    } else if constexpr (kCodes == Codes::bits3) {
      uint32_t shared = 0;
      for (int q = 0; q < kQuads; q += 4) {
        const uint32_t nibbles = quads[q + 3] << 1 | ((quads[q + 2] ^ quads[q + 1] >> 2) & kBytes);
        write(codes_, line++, quads[q] | quads[q + 1] << 3 | ((quads[q + 2] ^ nibbles) & 6 * kBytes) << 5);
        shared |= nibbles << q;
      }
      write(codes_, line, shared);
    } else if constexpr (kCodes == Codes::bits6) {
      for (int q = 0; q < kQuads; q += 4) {
        for (int j = 0; j < 3; ++j) write(codes_, line++, quads[q + j] | (quads[q + 3] >> 2 * j & 3 * kBytes) << 6);
      }
    } else {
      for (int q = 0; q < kQuads; q += 2)
        write(codes_, line++, (quads[q] & 15 * kBytes) | (quads[q + 1] & 15 * kBytes) << 4);
      if constexpr (kCodes == Codes::bits5) {
        uint32_t fifth_bits = 0;
        for (int q = 0; q < kQuads; ++q) fifth_bits |= (quads[q] >> 4 & kBytes) << q;
        write(codes_, line, fifth_bits);
      }
    }
  }

 private:
  void write(std::byte* lines, int line, uint32_t word) { std::memcpy(lines + line * kLine + lane_ * 4, &word, 4); }

  std::byte* scales_;
  std::byte* codes_;
  int lane_;
  int blocks_;
};

// One quad of 32 codes in 16 bytes, whose low nibbles are the first 16 codes.
uint32_t split_nibbles(const uint8_t* source, int quad) {
  return read_word(source + quad % 4 * 4) >> (quad / 4 * 4) & 15 * kBytes;
}

// One quad of signed bytes, offset by 128.
uint32_t signed_bytes(const uint8_t* source, int quad) { return read_word(source + 4 * quad) ^ 128 * kBytes; }

// Each function below packs one of a checkpoint's blocks, which has 32 to 256 inputs. `index` counts such blocks
// within the chunk.

// A float16 scale, in Q4_1 an offset too, and 16 bytes of nibbles. IQ4_NL has the bits of Q4_0.
template <int kFloats>
void pack_q4(const uint8_t* source, int index, Lane lane) {
  for (int i = 0; i < kFloats; ++i, source += 2) lane.set_float16(index * kFloats + i, source);
  lane.set_codes<Codes::bits4>(index, [&](int q) { return split_nibbles(source, q); });
}

// The same, but before the nibbles is a word whose bit i is the fifth bit of code i.
template <int kFloats>
void pack_q5(const uint8_t* source, int index, Lane lane) {
  for (int i = 0; i < kFloats; ++i, source += 2) lane.set_float16(index * kFloats + i, source);
  lane.set_codes<Codes::bits5>(index, [&](int q) {
    const uint32_t fifth_bits = (read_word(source) >> 4 * q & 15) * 0x00204081 & kBytes;  // one to a byte
    return split_nibbles(source + 4, q) | fifth_bits << 4;
  });
}

// A float16 scale and 32 signed bytes.
void pack_q8_0(const uint8_t* source, int index, Lane lane) {
  lane.set_float16(index, source);
  lane.set_codes<Codes::bits8>(index, [&](int q) { return signed_bytes(source + 2, q); });
}

// One quad of 256 codes in 64 bytes, where each 32 bytes hold four blocks, from their lowest 2 bits up.
uint32_t bit_pairs(const uint8_t* source, int block, int quad) {
  return read_word(source + block / 4 * 32 + 4 * quad) >> (block % 4 * 2) & 3 * kBytes;
}

// 16 bytes with a scale below a minimum, 64 bytes of codes, and two float16 factors.
void pack_q2_k(const uint8_t* source, int, Lane lane) {
  for (int index : {0, 1}) lane.set_float16(index, source + 80 + 2 * index);
  for (int line = 0; line < 4; ++line) lane.set_scale_word(1 + line, read_word(source + 4 * line));
  for (int b = 0; b < kChunk / kBlock; ++b)
    lane.set_codes<Codes::bits2>(b, [&](int q) { return bit_pairs(source + 16, b, q); });
}

// 32 bytes whose bit b is a third bit of block b, and 64 bytes of the low 2 bits. Then the nibbles and the top 2 bits
// of 16 scales that are offset by 32, and a float16 factor.
void pack_q3_k(const uint8_t* source, int, Lane lane) {
  lane.set_scale_word(0, std::bit_cast<uint32_t>(read_float16(source + 108)));
  for (int g = 0; g < kMaxGroups; ++g) {
    const int low = source[96 + g % 8] >> (g / 8 * 4) & 15, high = source[104 + g % 4] >> (g / 4 * 2) & 3;
    lane.set_scale_byte(4 + g, uint8_t((low | high << 4) - 32));
  }
  for (int b = 0; b < kChunk / kBlock; ++b) {
    lane.set_codes<Codes::bits3>(
        b, [&](int q) { return bit_pairs(source + 32, b, q) | (read_word(source + 4 * q) >> b & kBytes) << 2; });
  }
}

// The first 16 bytes of Q4_K and Q5_K: two float16 factors, then 8 scales and 8 minima of 6 bits. The first four of
// each have a byte, whose top 2 bits complete a nibble of the last four.
void pack_six_bit_pairs(const uint8_t* source, Lane lane) {
  lane.set_float16(0, source);
  lane.set_float16(1, source + 2);
  const uint8_t* bits = source + 4;
  uint32_t fields[16];
  for (int i = 0; i < 4; ++i) {
    fields[i] = bits[i] & 63;
    fields[4 + i] = (bits[8 + i] & 15) | bits[i] >> 6 << 4;
    fields[8 + i] = bits[4 + i] & 63;
    fields[12 + i] = bits[8 + i] >> 4 | bits[4 + i] >> 6 << 4;
  }
  lane.set_six_bit_pairs(fields);
}

// One quad of 256 codes in 128 bytes, where each 32 bytes hold one block in their low nibbles and the next above.
uint32_t paired_nibbles(const uint8_t* source, int block, int quad) {
  return read_word(source + block / 2 * 32 + 4 * quad) >> (block % 2 * 4) & 15 * kBytes;
}

void pack_q4_k(const uint8_t* source, int, Lane lane) {
  pack_six_bit_pairs(source, lane);
  for (int b = 0; b < kChunk / kBlock; ++b)
    lane.set_codes<Codes::bits4>(b, [&](int q) { return paired_nibbles(source + 16, b, q); });
}

// Between the scales and the nibbles are 32 bytes, whose bit b is a fifth bit of block b.
void pack_q5_k(const uint8_t* source, int, Lane lane) {
  pack_six_bit_pairs(source, lane);
  for (int b = 0; b < kChunk / kBlock; ++b) {
    lane.set_codes<Codes::bits5>(b, [&](int q) {
      return paired_nibbles(source + 48, b, q) | (read_word(source + 16 + 4 * q) >> b & kBytes) << 4;
    });
  }
}

// 128 bytes of nibbles, 64 bytes of the top 2 bits, 16 signed scales and a float16 factor. Each four blocks share
// 64 bytes of the first and 32 of the second.
void pack_q6_k(const uint8_t* source, int, Lane lane) {
  lane.set_scale_word(0, std::bit_cast<uint32_t>(read_float16(source + 208)));
  for (int line = 0; line < 4; ++line) lane.set_scale_word(1 + line, read_word(source + 192 + 4 * line));
  for (int b = 0; b < kChunk / kBlock; ++b) {
    lane.set_codes<Codes::bits6>(b, [&](int q) {
      const uint32_t low = read_word(source + b / 4 * 64 + b % 2 * 32 + 4 * q) >> (b % 4 / 2 * 4) & 15 * kBytes;
      return low | bit_pairs(source + 128, b, q) << 4;
    });
  }
}

// A float16 factor, the top 2 bits and then the nibbles of 8 scales that are offset by 32, and 8 blocks of nibbles.
void pack_iq4_xs(const uint8_t* source, int, Lane lane) {
  lane.set_scale_word(0, std::bit_cast<uint32_t>(read_float16(source)));
  uint8_t scales[kChunk / kBlock];
  for (int b = 0; b < kChunk / kBlock; ++b) {
    const uint32_t low = read_word(source + 4) >> 4 * b & 15, high = read_word(source + 2) >> 2 * b & 3;
    scales[b] = uint8_t((low | high << 4) - 32);
    lane.set_codes<Codes::table4>(b, [&](int q) { return split_nibbles(source + 8 + 16 * b, q); });
  }
  for (int line = 0; line < 2; ++line) lane.set_scale_word(1 + line, read_word(scales + 4 * line));
}

// An exponent and 16 bytes of nibbles.
void pack_mxfp4(const uint8_t* source, int index, Lane lane) {
  lane.set_scale_byte(index, source[0]);
  lane.set_codes<Codes::table4>(index, [&](int q) { return split_nibbles(source + 1, q); });
}

// A float32 factor, a signed byte for each group, and 8 blocks of nibbles.
template <Codes kCodes>
void pack_levels(const uint8_t* source, int, Lane lane) {
  constexpr int kLines = 1 + kChunk / group_inputs(kCodes) / 4;
  constexpr uint32_t kMask = ((1 << block_lines(kCodes)) - 1) * kBytes;
  for (int line = 0; line < kLines; ++line, source += 4) lane.set_scale_word(line, read_word(source));
  for (int b = 0; b < kChunk / kBlock; ++b)
    lane.set_codes<kCodes>(b, [&](int q) { return split_nibbles(source + 16 * b, q) & kMask; });
}

// A float32 scale, and then for each 32 inputs the codes as Q4_0 or Q8_0 has them.
template <Codes kCodes, int kInputs>
void pack_group(const uint8_t* source, int index, Lane lane) {
  lane.set_scale_word(index, read_word(source));
  for (int b = 0; b < kInputs / kBlock; ++b) {
    lane.set_codes<kCodes>(index * kInputs / kBlock + b, [&](int q) {
      return kCodes == Codes::bits4 ? split_nibbles(source + 4 + 16 * b, q) : signed_bytes(source + 4 + 32 * b, q);
    });
  }
}

struct SourceBlock {
  int inputs;
  size_t bytes;
  void (*pack)(const uint8_t* source, int index, Lane lane);
};

const SourceBlock& source_block(Format format) {
  static constexpr SourceBlock kBlocks[] = {
      {32, 18, pack_q4<1>},
      {32, 20, pack_q4<2>},
      {32, 22, pack_q5<1>},
      {32, 24, pack_q5<2>},
      {32, 34, pack_q8_0},
      {256, 84, pack_q2_k},
      {256, 110, pack_q3_k},
      {256, 144, pack_q4_k},
      {256, 176, pack_q5_k},
      {256, 210, pack_q6_k},
      {32, 18, pack_q4<1>},  // iq4_nl
      {256, 136, pack_iq4_xs},
      {32, 17, pack_mxfp4},
      {256, 148, pack_levels<Codes::bits3>},  // iq1
      {256, 148, pack_levels<Codes::bits3>},  // iq2
      {256, 140, pack_levels<Codes::bits4>},  // iq3xxs
      {256, 140, pack_levels<Codes::bits4>},  // iq3s
      {32, 20, pack_group<Codes::bits4, 32>},
      {128, 68, pack_group<Codes::bits4, 128>},
      {32, 36, pack_group<Codes::bits8, 32>},
      {128, 132, pack_group<Codes::bits8, 128>},
  };
  return kBlocks[int(format) - int(Format::q4_0)];
}

}  // namespace

size_t coded_row_bytes(Format format, int inputs) {
  return ceil_div(inputs, source_block(format).inputs) * source_block(format).bytes;
}

void pack_coded_row(const PackedMatrix& matrix, int packed_row, const uint8_t* blocks) {
  const SourceBlock& block = source_block(matrix.format);
  for (int start = 0; start < matrix.inputs; start += kChunk) {
    const Lane lane(matrix, packed_row, start);
    const int count = ceil_div(lesser(kChunk, matrix.inputs - start), block.inputs);
    for (int index = 0; index < count; ++index, blocks += block.bytes) block.pack(blocks, index, lane);
  }
}

void pack_quantized_chunk(const PackedMatrix& matrix, int packed_row, int first_input, const KQuantPanel& panel,
                          int lane) {
  Lane target(matrix, packed_row, first_input);
  for (int index : {0, 1}) target.set_float16(index, &panel.factors[index][lane]);
  uint32_t fields[16];
  for (int i = 0; i < 16; ++i) fields[i] = panel.fields[i][lane];
  target.set_six_bit_pairs(fields);
  for (int b = 0; b < kChunk / kBlock; ++b) {
    const auto quad = [&](int q) { return panel.quads[b * kQuads + q][lane]; };
    if (matrix.format == Format::q4_k)
      target.set_codes<Codes::bits4>(b, quad);
    else
      target.set_codes<Codes::bits5>(b, quad);
  }
}

}  // namespace paceline
