// The gated delta rule, a token at a time. Prefill, decoding and trees take the same steps, so they give the same bits.
#pragma once

namespace paceline {
namespace {

constexpr int kTileVectors = kStrip / kLanes;
constexpr int kTileSums = kTileVectors < 4 ? 2 : 1;  // chains of additions for each vector, which hide their latency

void write_inputs(const float* source, int size, Format format, std::byte* target) {
  with_float_format(format, [&](auto tag) {
    for (int i = 0; i < size; i += kLanes)
      narrow<tag.value>(target + i * element_bytes(tag.value), load<Floats>(source + i));
  });
}

// Applies the causal convolution and SiLU to `count` channels. It writes whole strips.
template <Format kFormat>
void convolve(const DeltaArgs& args, const DeltaStep& step, int first_channel, int count, float* output) {
  const DeltaNetWeights& net = args.net;
  for (int i = 0; i < round_up(count, kStrip); i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < net.conv_width; ++tap) {
      if (step.taps[tap] < 0) break;
      const size_t element = step.taps[tap] * args.input_stride + first_channel + i;
      const Floats weights = load<Floats>(net.conv + tap * net.conv_stride + first_channel + i);
      sum = multiply_add(widen<kFormat>(args.inputs + element * element_bytes(kFormat)), weights, sum);
    }
    store(output + i, silu(sum));
  }
}

float dot(const float* a, const float* b, int size) {
  Floats sums{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) sums = multiply_add(load<Floats>(a + i), load<Floats>(b + i), sums);
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  for (; i < size; ++i) total += a[i] * b[i];
  return total;
}

void scale_to_length(float* vector, int size, float length) {
  const float scale = length / __builtin_sqrtf(dot(vector, vector, size) + 1e-6f);
  for (int i = 0; i < size; ++i) vector[i] *= scale;
}

// One step's operands for one value head, in scratch memory.
struct DeltaToken {
  float *query, *key, *value, *scalars;  // the scalars are the decay, beta, and query . key

  DeltaToken(const DeltaNetWeights& net, float* memory)
      : query(memory),
        key(query + round_up(net.key_dim, kStrip)),
        value(key + round_up(net.key_dim, kStrip)),
        scalars(value + round_up(net.value_dim, kStrip)) {}
};

template <Format kFormat>
void prepare_token(const DeltaArgs& args, const DeltaStep& step, const DeltaToken& token) {
  const DeltaNetWeights& net = args.net;
  const int key_width = net.key_heads * net.key_dim,
            key_start = args.head / (net.value_heads / net.key_heads) * net.key_dim;
  convolve<kFormat>(args, step, key_width + key_start, net.key_dim, token.key);
  scale_to_length(token.key, net.key_dim, 1.f);
  convolve<kFormat>(args, step, 2 * key_width + args.head * net.value_dim, net.value_dim, token.value);
  const auto gate_input = [&](int which) {
    const int channel = 2 * key_width + net.value_heads * (net.value_dim + which) + args.head;
    return widen<kFormat>(args.inputs + (step.taps[0] * args.input_stride + channel) * element_bytes(kFormat))[0];
  };
  const float time = gate_input(1) + net.decay_biases[args.head];
  const float softplus = time > 20 ? time : __builtin_log1pf(__builtin_expf(time));
  token.scalars[0] = __builtin_expf(-net.decay_rates[args.head] * softplus);
  token.scalars[1] = 1 / (1 + __builtin_expf(-gate_input(0)));
  if (step.row < 0) return;
  convolve<kFormat>(args, step, key_start, net.key_dim, token.query);
  scale_to_length(token.query, net.key_dim, 1 / __builtin_sqrtf(float(net.key_dim)));
  token.scalars[2] = dot(token.query, token.key, net.key_dim);
}

// Multiplies a tile of the state by kCount vectors.
template <int kCount>
PACELINE_INLINE void read_tile(const float* tile, int key_dim, const float* const (&vectors)[kCount],
                               Floats (&results)[kCount][kTileVectors]) {
  Floats sums[kTileSums][kCount][kTileVectors] = {};
  for (int i = 0; i < key_dim; i += kTileSums) {
    PACELINE_UNROLL for (int s = 0; s < kTileSums; ++s) {
      PACELINE_UNROLL for (int c = 0; c < kTileVectors; ++c) {
        const Floats state = load<Floats>(tile + (i + s) * kStrip + c * kLanes);
        PACELINE_UNROLL for (int v = 0; v < kCount; ++v) {
          sums[s][v][c] = multiply_add(state, splat<Floats>(vectors[v][i + s]), sums[s][v][c]);
        }
      }
    }
  }
  PACELINE_UNROLL for (int v = 0; v < kCount; ++v) {
    PACELINE_UNROLL for (int c = 0; c < kTileVectors; ++c) {
      results[v][c] = kTileSums == 1 ? sums[0][v][c] : sums[0][v][c] + sums[kTileSums - 1][v][c];
    }
  }
}

// The output is worked out from the state before the token, so the leaves of a tree write no state.
void step_tile(const DeltaToken& token, int key_dim, int column, const float* before, float* after, float* output) {
  const Floats decay = splat<Floats>(token.scalars[0]);
  Floats recalled[2][kTileVectors], change[kTileVectors];
  if (output) {
    read_tile<2>(before, key_dim, {token.key, token.query}, recalled);
  } else {
    Floats by_key[1][kTileVectors];
    read_tile<1>(before, key_dim, {token.key}, by_key);
    for (int c = 0; c < kTileVectors; ++c) recalled[0][c] = by_key[0][c];
  }
  for (int c = 0; c < kTileVectors; ++c) {
    change[c] = (load<Floats>(token.value + column + c * kLanes) - decay * recalled[0][c]) * token.scalars[1];
    if (output) store(output + c * kLanes, decay * recalled[1][c] + change[c] * token.scalars[2]);
  }
  for (int i = 0; after && i < key_dim; ++i) {
    const Floats key = splat<Floats>(token.key[i]);
    PACELINE_UNROLL for (int c = 0; c < kTileVectors; ++c) {
      const int at = i * kStrip + c * kLanes;
      store(after + at, multiply_add(key, change[c], decay * load<Floats>(before + at)));
    }
  }
}

// The value columns of a state are independent. So one tile takes all the steps, and stays in the first-level cache.
void delta_rule(const DeltaArgs& args) {
  const DeltaNetWeights& net = args.net;
  const size_t token_floats = delta_token_floats(net), tile_floats = net.key_dim * kStrip;
  float* tiles = args.scratch + args.step_count * token_floats;
  with_float_format(args.format, [&](auto tag) {
    for (int s = 0; s < args.step_count; ++s)
      prepare_token<tag.value>(args, args.steps[s], {net, args.scratch + s * token_floats});
  });
  for (int column = 0; column < net.value_dim; column += kStrip) {
    const auto stored = [&](int state) { return args.states + state * args.state_stride + column * net.key_dim; };
    if (args.source < 0)
      __builtin_memset(tiles, 0, tile_floats * sizeof(float));
    else
      __builtin_memcpy(tiles, stored(args.source), tile_floats * sizeof(float));
    for (int s = 0; s < args.step_count; ++s) {
      const DeltaStep& step = args.steps[s];
      float* after = step.after < 0 ? nullptr : tiles + step.after * tile_floats;
      float output[kStrip];
      step_tile({net, args.scratch + s * token_floats}, net.key_dim, column, tiles + step.before * tile_floats, after,
                step.row < 0 ? nullptr : output);
      if (step.save >= 0) __builtin_memcpy(stored(step.save), after, tile_floats * sizeof(float));
      if (step.row >= 0) {
        float* target = args.output + step.row * args.output_stride + args.head * net.value_dim + column;
        __builtin_memcpy(target, output, lesser(kStrip, net.value_dim - column) * sizeof(float));
      }
    }
  }
}

}  // namespace
}  // namespace paceline
