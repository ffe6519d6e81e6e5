// Puts weights and activations into the layouts of layout.h, quantizing them for int8.
#pragma once

namespace paceline {
namespace {

using Quad = float __attribute__((vector_size(16)));
using QuadBits = int32_t __attribute__((vector_size(16)));

// The measures of a block that its int8 scale must keep within the bounds of layout.h.
struct BlockMagnitude {
  float half_norm;  // the larger Euclidean norm of the block's two halves
  float pair;       // the largest |x0| + |x1|
  float element;    // the largest |x|
};

PACELINE_INLINE BlockMagnitude measure_block(const float* block) {
  Quad squares{}, pairs{}, elements{};
  PACELINE_UNROLL for (int i = 0; i < kBlock; i += 4) {
    const Quad x = Quad(load<QuadBits>(block + i) & INT32_MAX);
    squares += x * x;
    pairs = larger(pairs, x + Quad{x[1], x[0], x[3], x[2]});
    elements = larger(elements, x);
  }
  return {__builtin_sqrtf(larger(squares[0] + squares[1], squares[2] + squares[3])), larger(pairs[0], pairs[2]),
          larger(larger(elements[0], elements[1]), larger(elements[2], elements[3]))};
}

// Rounding sixteen values adds at most 2 to their norm, and at most 1 to a pair.
constexpr float kNormSlack = 2.01f, kPairSlack = 1.01f;
// Below this a square underflows and the norm would not bound anything.
constexpr float kMinScale = 1e-18f;

// Scales and rounds a block. The low byte of each result is the int8 value.
PACELINE_INLINE void round_block(const float* block, float inverse_scale, int32_t* rounded) {
  PACELINE_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
    store(rounded + i, load<Floats>(block + i) * inverse_scale + kRoundingShift);
  }
}

void quantize_activations(const float* input, int blocks, QuantizedChunk& output) {
  float needed[kChunk / kBlock], largest = kMinScale;
  for (int b = 0; b < blocks; ++b) {
    const BlockMagnitude size = measure_block(input + b * kBlock);
    needed[b] =
        larger(size.half_norm * (1 / (kActivationNorm - kNormSlack)), size.pair * (1 / (kActivationPair - kPairSlack)));
    largest = larger(needed[b], largest);
  }
  output.scale = largest / (kMaxMultiplier - 1);
  for (int b = 0; b < blocks; ++b) {
    const int multiplier = int(smaller(needed[b] / output.scale, float(kMaxMultiplier - 1))) + 1;
    int32_t rounded[kBlock];
    round_block(input + b * kBlock, 1 / (output.scale * float(multiplier)), rounded);
    for (int i = 0; i < kBlock; ++i) output.values[b * kBlock + i] = int8_t(rounded[i]);
    QuadBits sums{};
    PACELINE_UNROLL for (int i = 0; i < kBlock; i += 4) sums += load<QuadBits>(rounded + i) & 0xffff;
    output.offsets[b] = BlockSum::encode_offset(int16_t(sums[0] + sums[1]), int16_t(sums[2] + sums[3]));
    output.multipliers[b] = BlockSum::encode_multiplier(multiplier);
  }
}

// Copies `size` elements, and pads them with zeros to a whole block.
PACELINE_INLINE void copy_padded(void* target, const void* source, int size, size_t bytes_each) {
  __builtin_memcpy(target, source, size * bytes_each);
  __builtin_memset(static_cast<std::byte*>(target) + size * bytes_each, 0,
                   (round_up(size, kBlock) - size) * bytes_each);
}

// Returns `values` if `count` of them make whole blocks, and otherwise a padded copy in `buffer`.
PACELINE_INLINE const float* in_whole_blocks(const float* values, int count, float* buffer) {
  if (count % kBlock == 0) return values;
  copy_padded(buffer, values, count, sizeof(float));
  return buffer;
}

// Writes one input row in the form that weights of `format` are multiplied with.
void prepare_row(const float* input, int size, Format format, const Activations& output, int row) {
  for (int start = 0; start < size; start += kChunk) {
    const int count = lesser(kChunk, size - start);
    const size_t index = size_t(start / kChunk) * output.rows + row;
    if (format == Format::int8) {
      float padded[kChunk];
      quantize_activations(in_whole_blocks(input + start, count, padded), ceil_div(count, kBlock),
                           reinterpret_cast<QuantizedChunk*>(output.data)[index]);
    } else {
      copy_padded(reinterpret_cast<float*>(output.data) + index * kChunk, input + start, count, sizeof(float));
    }
  }
}

// Where an input's weight lies within a chunk of a panel, for the output in `lane`.
template <Format kFormat>
constexpr size_t weight_offset(int input, int lane) {
  constexpr int kRun = kFormat == Format::int8 ? 4 : kFormat == Format::bfloat16 ? 2 : 1;
  constexpr size_t kScales = kFormat == Format::int8 ? kPanel * sizeof(float) : 0;
  return kScales + ((input / kRun * kPanel + lane) * kRun + input % kRun) * element_bytes(kFormat);
}

// The address of the chunk of `panel` that begins at `first_input`.
PACELINE_INLINE std::byte* chunk_of(const PackedMatrix& matrix, int panel, int first_input) {
  const size_t strip = panel / 2 * panel_bytes(matrix.format, matrix.inputs);
  const size_t beside = panel % 2 * panel_bytes(matrix.format, lesser(kChunk, matrix.inputs - first_input));
  return matrix.data + 2 * (strip + panel_bytes(matrix.format, first_input)) + beside;
}

void quantize_weights(const float* values, int count, std::byte* chunk, int lane) {
  float scale = kMinScale;
  for (int i = 0; i < count; i += kBlock) {
    const BlockMagnitude size = measure_block(values + i);
    scale = larger(scale, larger(size.half_norm / (kWeightNorm - kNormSlack), size.element / INT8_MAX));
  }
  store(chunk + lane * sizeof(float), scale);
  for (int i = 0; i < count; i += kBlock) {
    int32_t rounded[kBlock];
    uint8_t bytes[kBlock];
    round_block(values + i, 1 / scale, rounded);
    for (int j = 0; j < kBlock; ++j) bytes[j] = uint8_t(rounded[j] + 128);
    for (int j = 0; j < kBlock; j += 4)
      __builtin_memcpy(chunk + weight_offset<Format::int8>(i + j, lane), bytes + j, 4);
  }
}

template <Format kFormat>
void scatter_weights(const float* values, int count, std::byte* chunk, int lane) {
  constexpr size_t kBytes = element_bytes(kFormat);
  std::byte narrowed[kChunk * kBytes];
  for (int i = 0; i < count; i += kLanes) narrow<kFormat>(narrowed + i * kBytes, load<Floats>(values + i));
  for (int i = 0; i < count; i += 2) {
    __builtin_memcpy(chunk + weight_offset<kFormat>(i, lane), narrowed + i * kBytes, kBytes);
    __builtin_memcpy(chunk + weight_offset<kFormat>(i + 1, lane), narrowed + (i + 1) * kBytes, kBytes);
  }
}

template <Format kFormat>
void widen_all(const std::byte* source, int count, float* output) {
  for (int i = 0; i < count; i += kLanes) store(output + i, widen<kFormat>(source + i * element_bytes(kFormat)));
}

// Converts one output's weights to the matrix's format, and writes them into their lane of a panel.
void pack_row(const PackedMatrix& matrix, int packed_row, const void* source, Format source_format) {
  const size_t source_bytes = element_bytes(source_format);
  const int lane = packed_row % kPanel;
  for (int start = 0; start < matrix.inputs; start += kChunk) {
    const int count = lesser(kChunk, matrix.inputs - start), padded = round_up(count, kBlock);
    std::byte raw[kChunk * sizeof(float)];
    float values[kChunk];
    copy_padded(raw, static_cast<const std::byte*>(source) + start * source_bytes, count, source_bytes);
    with_float_format(source_format, [&](auto tag) { widen_all<tag.value>(raw, padded, values); });
    std::byte* chunk = chunk_of(matrix, packed_row / kPanel, start);
    if (matrix.format == Format::int8)
      quantize_weights(values, padded, chunk, lane);
    else
      with_float_format(matrix.format, [&](auto tag) { scatter_weights<tag.value>(values, padded, chunk, lane); });
  }
}

// Reads one output's weights back as floats, for an embedding. It writes whole blocks, so `output` must be padded.
void unpack_row(const PackedMatrix& matrix, int packed_row, float* output) {
  const int lane = packed_row % kPanel;
  for (int start = 0; start < matrix.inputs; start += kChunk) {
    const int count = round_up(lesser(kChunk, matrix.inputs - start), kBlock);
    const std::byte* chunk = chunk_of(matrix, packed_row / kPanel, start);
    if (matrix.format == Format::int8) {
      const float scale = load<float>(chunk + lane * sizeof(float));
      for (int i = 0; i < count; ++i) {
        output[start + i] = scale * float(load<uint8_t>(chunk + weight_offset<Format::int8>(i, lane)) - 128);
      }
      continue;
    }
    with_float_format(matrix.format, [&](auto tag) {
      constexpr size_t kBytes = element_bytes(tag.value);
      std::byte raw[kChunk * kBytes];
      for (int i = 0; i < count; ++i)
        __builtin_memcpy(raw + i * kBytes, chunk + weight_offset<tag.value>(i, lane), kBytes);
      widen_all<tag.value>(raw, count, output + start);
    });
  }
}

}  // namespace
}  // namespace paceline
