// Computes from the coded layouts of layout.h.
//
// For each chunk of a strip, the scales are expanded to floats once for all rows. A few rows then unpack the codes in
// registers. For many rows the codes are unpacked to bytes first, into a buffer that stays in the L1 cache. The
// arithmetic is the same either way, so a row's result does not depend on its batch.
#pragma once

namespace paceline {
namespace {

template <bool kIsWide>
struct SumChoice {
  using Type = NarrowSum;
};
template <>
struct SumChoice<true> {
  using Type = WideSum;
};
template <Codes kCodes>
using GroupSum = typename SumChoice<unpacks_to_8_bits(kCodes)>::Type;

// The codes that are multiplied as `codes` are, once both are bytes.
constexpr Codes multiplied_as(Codes codes) {
  if (codes == Codes::bits3 || codes == Codes::table3) return Codes::bits6;
  return codes == Codes::bits5 ? Codes::bits4 : codes == Codes::table4 ? Codes::bits8 : codes;
}

// A dot product of signed bytes takes codes of 8 bits with their zero already removed.
constexpr bool centres_codes(Codes codes) { return kDotTakesSignedCodes && unpacks_to_8_bits(codes); }

template <Codes kCodes>
struct CodesTag {
  static constexpr Codes value = kCodes;
};

// Calls body(CodesTag<codes>), which turns codes that are known at run time into a template argument.
template <class Body>
PACELINE_INLINE void with_codes(Codes codes, Body body) {
  switch (codes) {
    case Codes::bits2:
      return body(CodesTag<Codes::bits2>{});
    case Codes::bits3:
      return body(CodesTag<Codes::bits3>{});
    case Codes::bits4:
      return body(CodesTag<Codes::bits4>{});
    case Codes::bits5:
      return body(CodesTag<Codes::bits5>{});
    case Codes::bits6:
      return body(CodesTag<Codes::bits6>{});
    case Codes::bits8:
      return body(CodesTag<Codes::bits8>{});
    case Codes::table3:
      return body(CodesTag<Codes::table3>{});
    case Codes::table4:
      return body(CodesTag<Codes::table4>{});
  }
}

PACELINE_INLINE float next_power_of_two(float x) {
  return __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, x) + 0x007fffff) & 0x7f800000);
}

// Quantizes one chunk of a row. The block with the largest values gets just the scale that it needs.
template <class Sum>
void quantize_groups(const float* input, int blocks, Codes codes, GroupedChunk& output) {
  const bool bounds_pairs = codes == Codes::bits5 || codes == Codes::table3 || unpacks_to_8_bits(codes);
  const int zero = centres_codes(codes) ? 0 : code_zero(codes);
  float needed[kChunk / kBlock], largest = kMinScale;
  for (int b = 0; b < blocks; ++b) {
    const BlockMagnitude size = measure_block(input + b * kBlock);
    needed[b] = bounds_pairs ? size.pair * (1 / (kActivationPair - kPairSlack)) : size.element * (1.f / INT8_MAX);
    largest = larger(needed[b], largest);
  }
  output.scale = largest / kMaxGroupMultiplier;
  for (int b = 0; b < blocks; ++b) {
    const float wanted = larger(smaller(needed[b] / output.scale, float(kMaxGroupMultiplier)), 1.f);
    const int multiplier = int(next_power_of_two(wanted));
    int32_t rounded[kBlock];
    round_block(input + b * kBlock, 1 / (output.scale * float(multiplier)), rounded);
    for (int i = 0; i < kBlock; ++i) output.values[b * kBlock + i] = int8_t(rounded[i]);
    output.multipliers[b] = Sum::encode_multiplier(multiplier);

    QuadBits sums[2] = {};  // of the block's first and last 16 inputs
    PACELINE_UNROLL for (int i = 0; i < kBlock; i += 4) sums[i / 16] += load<QuadBits>(rounded + i) & 0xffff;
    const int groups = kBlock / group_inputs(codes);
    if (groups == 1) sums[0] += sums[1];
    for (int g = 0; g < groups; ++g) {
      const int first_half = int16_t(sums[g][0] + sums[g][1]), second_half = int16_t(sums[g][2] + sums[g][3]);
      if (has_offsets(codes))
        output.sums[b * groups + g] = float((first_half + second_half) * multiplier);
      else
        output.starts[b * groups + g] = Sum::encode_offset(-zero * first_half, -zero * second_half, multiplier);
    }
  }
}

// Writes one input row in the form that weights of `format` are multiplied with.
void prepare_coded_row(const float* input, int size, Format format, const Activations& output, int row) {
  const Codes codes = coded_layout(format).codes;
  const auto quantize = unpacks_to_8_bits(codes) ? quantize_groups<WideSum> : quantize_groups<NarrowSum>;
  GroupedChunk* chunk = reinterpret_cast<GroupedChunk*>(output.data) + row;
  for (int start = 0; start < size; start += kChunk) {
    const int count = lesser(kChunk, size - start);
    float padded[kChunk];
    quantize(in_whole_blocks(input + start, count, padded), ceil_div(count, kBlock), codes,
             chunk[start / kChunk * size_t(output.rows)]);
  }
}

// One chunk of a panel with its scales as floats, and its codes as bytes unless a kernel reads them where they lie.
struct alignas(64) ExpandedChunk {
  float scales[kMaxGroups][kPanel];
  float offsets[kMaxGroups][kPanel];
  std::byte codes[kChunk * kPanel];
};

// Every stage of a chunk takes a share of the prefetching, so memory is never idle.
constexpr int kScalePrefetches = 4;  // for a whole chunk of one panel

template <Codes kCodes>
PACELINE_INLINE void expand_scales(Scales kind, const std::byte* source, int blocks, ExpandedChunk& output,
                                   WeightPrefetcher& prefetcher) {
  constexpr bool kHasBlockScales = group_inputs(kCodes) == kBlock;  // Branches that cannot run are not compiled.
  const auto to_floats = [](auto integers) { return __builtin_convertvector(Ints(integers), Floats); };
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const auto words = [&](int line) { return load<Words>(source + line * kLine + lane * 4); };
    const auto halves = [&](int index) { return widen_float16(source + (index * kPanel + lane) * 2); };
    if constexpr (kCodes == Codes::bits2) {  // Scales::nibble_pairs
      const Floats scale_factor = halves(0), offset_factor = -halves(1);
      PACELINE_UNROLL for (int g = 0; g < kMaxGroups; ++g) {
        if (lane == 0 && g % (kMaxGroups / kScalePrefetches) == 0) prefetcher.advance();
        const Words pairs = words(1 + g / 4);
        store(&output.scales[g][lane], scale_factor * to_floats(pairs >> (g % 4 * 8) & 15));
        store(&output.offsets[g][lane], offset_factor * to_floats(pairs >> (g % 4 * 8 + 4) & 15));
      }
    } else if (kHasBlockScales && kind == Scales::float16) {
      constexpr float kCentre = kCodes == Codes::bits4 ? 8 : 16;
      for (int b = 0; b < blocks; ++b) {
        if (lane == 0 && b % 2 == 0) prefetcher.advance();
        const Floats scale = halves(b);
        store(&output.scales[b][lane], scale);
        if constexpr (has_offsets(kCodes)) store(&output.offsets[b][lane], scale * -kCentre);
      }
    } else if (has_offsets(kCodes) && kind == Scales::float16_pairs) {
      for (int b = 0; b < blocks; ++b) {
        if (lane == 0 && b % 2 == 0) prefetcher.advance();
        store(&output.scales[b][lane], halves(2 * b));
        store(&output.offsets[b][lane], halves(2 * b + 1));
      }
    } else if (kHasBlockScales && (kind == Scales::float32_by_block || kind == Scales::float32_by_128)) {
      for (int b = 0; b < blocks; ++b) {
        if (lane == 0 && b % 2 == 0) prefetcher.advance();
        const Words word = words(kind == Scales::float32_by_block ? b : b / (128 / kBlock));
        const Floats scale = Floats(has_offsets(kCodes) ? word & ~15u : word);
        store(&output.scales[b][lane], scale);
        if constexpr (has_offsets(kCodes)) store(&output.offsets[b][lane], -scale * to_floats(word & 15));
      }
    } else if (kCodes == Codes::table4 && kind == Scales::exponents) {
      for (int b = 0; b < blocks; ++b) {
        if (lane == 0 && b % 2 == 0) prefetcher.advance();
        store(&output.scales[b][lane], Floats((words(b / 4) >> (b % 4 * 8) & 0xff) << 23) * 0.5f);
      }
    } else if constexpr (has_offsets(kCodes)) {
      const Floats scale_factor = halves(0), offset_factor = -halves(1);
      const Words packed[] = {words(1), words(2), words(3)};
      const auto field = [&](int index) {
        if (index < 15) return to_floats(packed[index / 5] >> (index % 5 * 6) & 63);
        return to_floats(packed[0] >> 30 | packed[1] >> 30 << 2 | packed[2] >> 30 << 4);
      };
      PACELINE_UNROLL for (int b = 0; b < kChunk / kBlock; ++b) {
        if (lane == 0 && b % 2 == 0) prefetcher.advance();
        store(&output.scales[b][lane], scale_factor * field(b));
        store(&output.offsets[b][lane], offset_factor * field(kChunk / kBlock + b));
      }
    } else {
      constexpr int kGroups = kChunk / group_inputs(kCodes);
      const Floats factor = Floats(words(0));
      PACELINE_UNROLL for (int g = 0; g < kGroups; ++g) {
        if (lane == 0 && g % (kGroups / kScalePrefetches) == 0) prefetcher.advance();
        store(&output.scales[g][lane], factor * to_floats(Ints(words(1 + g / 4) << (24 - g % 4 * 8)) >> 24));
      }
    }
  }
}

// The layout's levels plus its zero, once for every 16 bytes of a register.
PACELINE_INLINE Ints repeated_table(CodedLayout layout) {
  using Bytes = uint8_t __attribute__((vector_size(sizeof(Ints))));
  Words table{};
  PACELINE_UNROLL for (int i = 0; i < kLanes; ++i) table[i] = load<uint32_t>(kTables[int(layout.table)] + i % 4 * 4);
  return Ints(Bytes(table) + uint8_t(code_zero(layout.codes)));
}

// Returns one quad of a block's first or second 16 inputs as bytes, for the outputs whose lanes begin at `block`.
template <Codes kCodes>
PACELINE_INLINE Ints unpack_quad(const std::byte* block, size_t half, int quad, Ints table) {
  constexpr uint32_t kBytes = 0x01010101;
  const auto line = [&](size_t index) { return load<Words>(block + index * kLine); };
  if constexpr (kCodes == Codes::bits8) {
    return Ints(line(4 * half + quad));
  } else if constexpr (kCodes == Codes::bits2) {
    return Ints(line(half) >> 2 * quad & 3 * kBytes);
  } else if constexpr (kCodes == Codes::bits3) {
    if (quad < 2) return Ints(line(half) >> 3 * quad & 7 * kBytes);
    const Words shared = line(2) >> uint32_t(4 * half);
    return Ints((quad == 3 ? shared >> 1 : shared ^ line(half) >> 5) & 7 * kBytes);
  } else if constexpr (kCodes == Codes::table3) {
    return look_up_bytes(table, unpack_quad<Codes::bits3>(block, half, quad, table));
  } else if constexpr (kCodes == Codes::bits6) {
    const size_t first = 3 * half;
    if (quad < 3) return Ints(line(first + quad) & 0x3f * kBytes);
    return Ints((line(first) >> 6 & 0x03 * kBytes) | (line(first + 1) >> 4 & 0x0c * kBytes) |
                (line(first + 2) >> 2 & 0x30 * kBytes));
  } else {
    const Words nibbles = line(2 * half + quad / 2) >> (quad % 2 * 4) & 0x0f * kBytes;
    if constexpr (kCodes == Codes::table4) return look_up_bytes(table, Ints(nibbles));
    if constexpr (kCodes == Codes::bits5)
      return Ints(nibbles | ((half ? line(4) >> quad : line(4) << (4 - quad)) & 0x10 * kBytes));
    return Ints(nibbles);
  }
}

// Expands one chunk of a panel: its scales, and its codes too if `unpacks`.
template <Codes kCodes>
__attribute__((noinline)) void expand_chunk(Scales scales, const Ints& __restrict table,
                                            const std::byte* __restrict source, int blocks, bool unpacks,
                                            ExpandedChunk& __restrict output, WeightPrefetcher& shared_prefetcher) {
  WeightPrefetcher prefetcher = shared_prefetcher;
  expand_scales<kCodes>(scales, source, blocks, output, prefetcher);
  source += scale_bytes({kCodes, scales}, blocks * kBlock);
  for (int b = 0; unpacks && b < blocks; ++b, source += block_lines(kCodes) * kLine) {
    for (int at = 0; at < kLine; at += sizeof(Ints)) {
      Ints quads[kBlock / 4];
      PACELINE_UNROLL for (int q = 0; q < kBlock / 4; ++q) quads[q] =
          unpack_quad<kCodes>(source + at, q / 4, q % 4, table);
      PACELINE_UNROLL for (int q = 0; q < kBlock / 4; ++q) {
        if (q % (4 * kPanelVectors) == 0) prefetcher.advance();
        store(output.codes + (b * kBlock / 4 + q) * kLine + at, quads[q]);
      }
    }
  }
  shared_prefetcher = prefetcher;
}

// The operands of one tile over one chunk of inputs. The product is added to `sums`, whose rows are a strip apart.
struct CodedProduct {
  const GroupedChunk* activations;
  const ExpandedChunk* expanded;  // of the tile's first panel
  const std::byte* codes;
  ptrdiff_t panel_stride;  // of the codes
  const Ints* table;
  int blocks;
  float* sums;
};

// The prefetches that a tile makes for each block of each panel.
constexpr int tile_prefetches(Codes codes, Codes stored) {
  if (stored == Codes::bits5) return 3;
  return unpacks_to_8_bits(codes) || stored == Codes::bits6 ? 4 : 2;
}

// Multiplies by codes that have the arithmetic of `kCodes`, and lie as `kStored`.
template <Codes kCodes, Codes kStored, int kRows, int kPanels>
__attribute__((noinline)) PACELINE_FLATTEN void multiply_codes(const CodedProduct& __restrict product,
                                                               WeightPrefetcher& shared_prefetcher) {
  using Shape = Tile<kRows, kPanels>;
  constexpr int kQuads = group_inputs(kCodes) / 4, kGroupsPerBlock = kBlock / group_inputs(kCodes);
  constexpr int kPrefetches = tile_prefetches(kCodes, kStored) * kPanels / kGroupsPerBlock;  // for each group
  constexpr bool kTotalsInMemory = (2 * kRows + 1) * Shape::kColumns + 3 > kRegisters;
  WeightPrefetcher prefetcher = shared_prefetcher;
  const GroupedChunk* x = product.activations;
  const std::byte* const first_block = product.codes;
  const ptrdiff_t stride = product.panel_stride;
  const size_t groups = product.blocks * kGroupsPerBlock;
  const ExpandedChunk* expanded = product.expanded;
  const Ints table = *product.table;
  const auto lane = [](int c) { return c % kPanelVectors * kLanes; };

  // The offsets are a small product of their own, which has all the registers to itself here.
  Shape offsets;
  offsets.clear();
  for (size_t g = 0; has_offsets(kCodes) && g < groups; ++g) {
    offsets.add(&x->sums[g], sizeof(GroupedChunk) / sizeof(float),
                [&](int c) { return load<Floats>(&expanded[c / kPanelVectors].offsets[g][lane(c)]); });
  }
  Floats totals[kRows][Shape::kColumns];
  Shape::for_each([&](int r, int c) { totals[r][c] = offsets.sums[r][c]; });

  for (size_t g = 0; g < groups; ++g) {
    const std::byte* w = first_block + g / kGroupsPerBlock * block_lines(kStored) * kLine;
    GroupSum<kCodes> group[kRows][Shape::kColumns];
    if constexpr (!has_offsets(kCodes))
      Shape::for_each_register([&](int r, int c) { group[r][c].begin(x[r].starts[g]); });
    PACELINE_UNROLL for (int q = 0; q < kQuads; ++q) {
      PACELINE_UNROLL for (int i = q * kPrefetches / kQuads; i < (q + 1) * kPrefetches / kQuads; ++i) {
        prefetcher.advance();
      }
      Ints codes[Shape::kColumns];
      PACELINE_UNROLL for (int c = 0; c < Shape::kColumns; ++c) {
        codes[c] = unpack_quad<kStored>(w + Shape::column(c, stride, 4), g % kGroupsPerBlock + q / 4, q % 4, table);
        if constexpr (centres_codes(kCodes)) codes[c] ^= int32_t(0x80808080);
      }
      Shape::for_each_register([&](int r, int c) {
        const Ints quad = splat<Ints>(load<int32_t>(x[r].values + (g * kQuads + q) * 4));
        if (has_offsets(kCodes) && q == 0)
          group[r][c].begin(codes[c], quad, x[r].multipliers[g / kGroupsPerBlock]);
        else
          group[r][c].add(codes[c], quad);
      });
    }
    Floats scales[Shape::kColumns];
    PACELINE_UNROLL for (int c = 0; c < Shape::kColumns; ++c) {
      scales[c] = load<Floats>(&expanded[c / kPanelVectors].scales[g][lane(c)]);
    }
    int32_t multiplier = 0;  // read once for each row, since the compiler must assume that the asm below changes it
    Shape::for_each_register([&](int r, int c) {
      if (c == 0) multiplier = x[r].multipliers[g / kGroupsPerBlock];
      totals[r][c] = multiply_add(group[r][c].finish(multiplier), scales[c], totals[r][c]);
      if constexpr (kTotalsInMemory) asm volatile("" : "+m"(totals[r][c]));
    });
  }
  Shape::for_each([&](int r, int c) {
    float* sum = product.sums + r * kStrip + c * kLanes;
    store(sum, multiply_add(totals[r][c], splat<Floats>(x[r].scale), load<Floats>(sum)));
  });
  shared_prefetcher = prefetcher;
}

// Runs one tile of `rows` rows over both panels of a strip.
template <Codes kCodes, Codes kStored>
void multiply_coded_tile(CodedProduct& product, int rows, WeightPrefetcher& prefetcher) {
  with_rows<kCodedTileRows>(rows, [&](auto height) {
    constexpr int kPanels = panels_at_once(height.value);
    multiply_codes<kCodes, kStored, height.value, kPanels>(product, prefetcher);
    if constexpr (kPanels == 1) {
      product.expanded += 1;
      product.codes += product.panel_stride;
      product.sums += kPanel;
      multiply_codes<kCodes, kStored, height.value, kPanels>(product, prefetcher);
    }
  });
}

// Unpacking in registers is repeated for each tile of rows. Past this many tiles, unpacking once into the cache wins.
// Codes of 3 bits take the most work to unpack, and those of 2 bits so little that they get no second kernel.
constexpr int max_tiles_in_registers(Codes codes) { return block_lines(codes) != 3 ? 3 : kPanelVectors == 1 ? 2 : 1; }
constexpr bool may_unpack_once(Codes codes) { return codes != Codes::bits2 && codes != Codes::bits8; }

// The step at which a chunk's prefetches, which come in pairs, cover as many bytes as the chunk has.
constexpr size_t prefetch_step(CodedLayout layout, int tiles, bool unpacks) {
  const int per_tile = tile_prefetches(layout.codes, unpacks ? Codes::bits8 : layout.codes);
  const int prefetches = kScalePrefetches + kChunk / kBlock * ((unpacks ? 2 : 0) + tiles * per_tile);
  return ceil_div(int(coded_panel_bytes(layout, kChunk)), 2 * prefetches);
}

constexpr bool prefetches_every_line() {
  for (int format = int(Format::q4_0); format <= int(Format::w8_g128); ++format) {
    if (prefetch_step(coded_layout(Format(format)), 1, false) > kLine) return false;
  }
  return true;
}
static_assert(prefetches_every_line(), "a kernel would wait for memory at each line that is skipped");

// Adds the product of the input rows and one strip to `sums`.
void multiply_coded_strip(const LinearArgs& args, int strip, float* sums) {
  const CodedLayout layout = coded_layout(args.weight.format);
  const RowTiles tiles(args.input.rows, kCodedTileRows);
  const bool unpacks = may_unpack_once(layout.codes) && tiles.count > max_tiles_in_registers(layout.codes);
  auto expand = expand_chunk<Codes::bits4>;
  auto multiply = multiply_coded_tile<Codes::bits4, Codes::bits4>;
  with_codes(layout.codes, [&](auto tag) {
    expand = expand_chunk<tag.value>;
    constexpr Codes kArithmetic = multiplied_as(tag.value);
    multiply = multiply_coded_tile<kArithmetic, tag.value>;
    if constexpr (may_unpack_once(tag.value)) {
      if (unpacks) multiply = multiply_coded_tile<kArithmetic, Codes::bits8>;
    }
  });

  const size_t step = prefetch_step(layout, tiles.count, unpacks);
  const std::byte* weights = args.weight.data + coded_chunk_offset(layout, args.weight.inputs, 2 * strip, 0);
  const auto* activations = reinterpret_cast<const GroupedChunk*>(args.input.data);
  const Ints table = repeated_table(layout);
  ExpandedChunk expanded[2];
  for (int start = 0; start < args.weight.inputs; start += kChunk, activations += args.input.rows) {
    const int inputs = round_up(lesser(kChunk, args.weight.inputs - start), kBlock);
    const ptrdiff_t panel_size = coded_panel_bytes(layout, inputs);
    WeightPrefetcher prefetcher(weights, step);
    for (int p = 0; p < 2; ++p)
      expand(layout.scales, table, weights + p * panel_size, inputs / kBlock, unpacks, expanded[p], prefetcher);
    for (int t = 0; t < tiles.count; ++t) {
      CodedProduct product{.activations = activations + tiles.first(t),
                           .expanded = expanded,
                           .codes = unpacks ? expanded[0].codes : weights + scale_bytes(layout, inputs),
                           .panel_stride = unpacks ? ptrdiff_t{sizeof(ExpandedChunk)} : panel_size,
                           .table = &table,
                           .blocks = inputs / kBlock,
                           .sums = sums + tiles.first(t) * kStrip};
      multiply(product, tiles.rows(t), prefetcher);
    }
    weights += 2 * panel_size;
  }
}

// Reads one output's weights back as floats, for an embedding. It writes whole blocks, so `output` must be padded.
void unpack_coded_row(const PackedMatrix& matrix, int packed_row, float* output) {
  const CodedLayout layout = coded_layout(matrix.format);
  const int lane = packed_row % kPanel, zero = code_zero(layout.codes), group = group_inputs(layout.codes);
  const Ints table = repeated_table(layout);
  ExpandedChunk expanded;
  for (int start = 0; start < matrix.inputs; start += kChunk) {
    const int inputs = round_up(lesser(kChunk, matrix.inputs - start), kBlock);
    const std::byte* chunk = matrix.data + coded_chunk_offset(layout, matrix.inputs, packed_row / kPanel, start);
    WeightPrefetcher idle(chunk, 0);
    with_codes(layout.codes, [&](auto tag) {
      expand_chunk<tag.value>(layout.scales, table, chunk, inputs / kBlock, true, expanded, idle);
    });
    for (int g = 0; g < inputs / group; ++g) {
      const float offset = has_offsets(layout.codes) ? expanded.offsets[g][lane] : 0;
      for (int i = g * group; i < (g + 1) * group; ++i) {
        const int code = int(expanded.codes[i / 4 * kLine + lane * 4 + i % 4]);
        output[start + i] = expanded.scales[g][lane] * float(code - zero) + offset;
      }
    }
  }
}

}  // namespace
}  // namespace paceline
