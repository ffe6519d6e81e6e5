// Quantizes weights to Q4_K or Q5_K. backends/k_quant.py is the same search in torch, and explains it.
// Each lane works on an output of its own, so there are no horizontal operations.
#pragma once

namespace paceline {
namespace {

constexpr float kMaxField = 63;
constexpr float kStretches[] = {-0.75f, -0.5f, -0.25f, 0.f, 0.25f, 0.5f, 0.75f, 1.f};

PACELINE_INLINE Floats magnitude(Floats x) { return Floats(Words(x) & INT32_MAX); }
PACELINE_INLINE Floats reciprocal(Floats x) { return x > kMinScale ? 1.f / x : Floats{}; }
PACELINE_INLINE Floats round_within(Floats x, float limit) {
  return smaller(larger(x, Floats{}), splat<Floats>(limit)) + kRoundingShift - kRoundingShift;
}

// The levels of a block: weight = scale * code - min.
struct Levels {
  Floats scale, min;
};

// Keeps, in each lane, the levels that have had the least error.
struct BestLevels {
  Levels levels{};
  Floats error = splat<Floats>(__builtin_inff());

  PACELINE_INLINE void offer(const Levels& other, Floats other_error) {
    const auto is_better = other_error < error;
    levels = {is_better ? other.scale : levels.scale, is_better ? other.min : levels.min};
    error = is_better ? other_error : error;
  }
};

class BlockToQuantize {
 public:
  BlockToQuantize(const Floats* values, float max_code) : values_(values), max_code_(max_code) {
    Floats squares{};
    for (int i = 0; i < kBlock; ++i) squares += values[i] * values[i];
    for (int lane = 0; lane < kLanes; ++lane) rms_[lane] = __builtin_sqrtf(squares[lane] / kBlock);
  }

  PACELINE_INLINE Floats code(int i, Floats min, Floats inverse_scale) const {
    return round_within((values_[i] + min) * inverse_scale, max_code_);
  }

  Floats error(const Levels& levels) const {
    const Floats inverse_scale = reciprocal(levels.scale);
    Floats total{};
    for (int i = 0; i < kBlock; ++i) {
      const Floats difference = levels.scale * code(i, levels.min, inverse_scale) - levels.min - values_[i];
      total += importance(i) * difference * difference;
    }
    return total;
  }

  Levels search() const {
    Floats low{}, high{}, total{}, value_total{};
    for (int i = 0; i < kBlock; ++i) {
      low = smaller(low, values_[i]);
      high = larger(high, values_[i]);
      total += importance(i);
      value_total += importance(i) * values_[i];
    }
    const Floats inverse_total = reciprocal(total), mean_value = value_total * inverse_total;
    BestLevels best;
    const Levels plain{(high - low) / max_code_, -low};
    best.offer(plain, error(plain));
    for (float stretch : kStretches) {
      const Floats inverse_scale = (max_code_ + stretch) * reciprocal(high - low);
      Floats codes{}, squares{}, products{};
      for (int i = 0; i < kBlock; ++i) {
        const Floats rounded = code(i, -low, inverse_scale), weighted = importance(i) * rounded;
        codes += weighted;
        squares += weighted * rounded;
        products += weighted * values_[i];
      }
      const Floats mean_code = codes * inverse_total;
      const Floats scale = larger((products - codes * mean_value) * reciprocal(squares - codes * mean_code), Floats{});
      const Levels fitted{scale, larger(scale * mean_code - mean_value, Floats{})};
      best.offer(fitted, error(fitted));
    }
    return best.levels;
  }

 private:
  PACELINE_INLINE Floats importance(int i) const { return rms_ + magnitude(values_[i]); }

  const Floats* values_;
  float max_code_;
  Floats rms_{};
};

// Stores the float16 factor that takes the largest field to `largest`, and returns its value.
PACELINE_INLINE Floats store_factor(Floats largest, uint16_t* target) {
  narrow<Format::float16>(reinterpret_cast<std::byte*>(target), largest / kMaxField);
  return widen_float16(target);
}

// Quantizes one chunk for the outputs from `first_lane` on.
void quantize_lanes(const Floats* values, float max_code, int first_lane, KQuantPanel& output) {
  constexpr int kBlocks = kChunk / kBlock;
  Levels wanted[kBlocks], largest{};
  for (int b = 0; b < kBlocks; ++b) {
    wanted[b] = BlockToQuantize(values + b * kBlock, max_code).search();
    largest = {larger(largest.scale, wanted[b].scale), larger(largest.min, wanted[b].min)};
  }
  const Levels factors{store_factor(largest.scale, &output.factors[0][first_lane]),
                       store_factor(largest.min, &output.factors[1][first_lane])};
  const auto to_words = [](Floats whole_numbers) { return Words(whole_numbers + kRoundingShift) & 0xff; };
  for (int b = 0; b < kBlocks; ++b) {
    const BlockToQuantize block(values + b * kBlock, max_code);
    BestLevels fields;
    for (int corner = 0; corner < 4; ++corner) {
      const Levels nearby{round_within(wanted[b].scale * reciprocal(factors.scale) + (corner / 2 - 0.5f), kMaxField),
                          round_within(wanted[b].min * reciprocal(factors.min) + (corner % 2 - 0.5f), kMaxField)};
      fields.offer(nearby, block.error({nearby.scale * factors.scale, nearby.min * factors.min}));
    }
    store(&output.fields[b][first_lane], to_words(fields.levels.scale));
    store(&output.fields[kBlocks + b][first_lane], to_words(fields.levels.min));
    const Floats min = fields.levels.min * factors.min, inverse_scale = reciprocal(fields.levels.scale * factors.scale);
    for (int i = 0; i < kBlock; i += 4) {
      Words quad{};
      for (int j = 0; j < 4; ++j) quad |= to_words(block.code(i + j, min, inverse_scale)) << 8 * j;
      store(&output.quads[(b * kBlock + i) / 4][first_lane], quad);
    }
  }
}

// Quantizes `inputs` weights, which are at most a chunk, of each of `rows` outputs, which are at most a panel.
void quantize_k(const FloatRows& source, int rows, int inputs, Format format, KQuantPanel& output) {
  const size_t source_bytes = element_bytes(source.format);
  for (int first_lane = 0; first_lane < rows; first_lane += kLanes) {
    Floats values[kChunk] = {};
    for (int lane = 0; lane < lesser(kLanes, rows - first_lane); ++lane) {
      std::byte raw[kChunk * sizeof(float)];
      float row[kChunk];
      copy_padded(raw, source.data + (first_lane + lane) * source.row_bytes, inputs, source_bytes);
      with_float_format(source.format, [&](auto tag) { widen_all<tag.value>(raw, inputs, row); });
      for (int i = 0; i < inputs; ++i) values[i][lane] = row[i];
    }
    quantize_lanes(values, format == Format::q4_k ? 15 : 31, first_lane, output);
  }
}

}  // namespace
}  // namespace paceline
