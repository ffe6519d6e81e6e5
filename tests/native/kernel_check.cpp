// Checks every runnable instruction set against scalar formulas, with no Python, so that it runs under an emulator.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numbers>
#include <numeric>
#include <random>

#include "coded_packing.h"
#include "device.h"
#include "dispatch.h"

using namespace paceline;
using Values = std::vector<float>;

namespace {

void expect(bool condition, const char* what, Format format) {
  if (condition) return;
  std::printf("FAILED: %s, format %d\n", what, int(format));
  std::exit(1);
}

// Multiples of 1/64 below 2, which every floating-point format holds exactly.
Values random_values(size_t count) {
  static std::mt19937 random(0);
  Values values(count);
  for (float& value : values) value = float(int(random() % 255) - 127) / 64;
  return values;
}

double relative_error(const Values& actual, const std::vector<double>& expected) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

double activate(Activation activation, double x) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

void check_linear(Device& device, Format format, Activation activation) {
  constexpr int kColumns = 35, kInputs = 300, kRows = 14;
  const Values weights = random_values(2 * kColumns * kInputs), x = random_values(kRows * kInputs);
  auto weight = std::make_shared<Weight>(2 * kColumns, kInputs, format, activation);
  device.pack(*weight, 0, weights.data(), 2 * kColumns, kInputs, Format::float32);
  auto norm = std::make_shared<Norm>(Norm{Values(kInputs, 0.05f), 1e-5f});

  std::vector<double> expected;
  for (int row = 0; row < kRows; ++row) {
    for (int column = 0; column < kColumns; ++column) {
      double gate = 0, up = 0, squares = 0;
      for (int i = 0; i < kInputs; ++i) {
        const double value = x[row * kInputs + i];
        gate += value * weights[column * kInputs + i];
        up += value * weights[(kColumns + column) * kInputs + i];
        squares += value * value;
      }
      const double scale = 0.05 / std::sqrt(squares / kInputs + 1e-5);
      expected.push_back(activate(activation, gate * scale) * up * scale);
    }
  }
  const auto multiply = [&](int rows) {
    return device.download(*device.linear(Device::upload(x.data(), rows, kInputs), weight, norm, nullptr));
  };
  const Values all = multiply(kRows);
  expect(relative_error(all, expected) < (format == Format::int8 ? 0.025 : 1e-5), "linear", format);
  for (int rows = 1; rows < kRows; ++rows) {
    expect(!std::memcmp(multiply(rows).data(), all.data(), rows * kColumns * sizeof(float)), "same bits", format);
  }
  const Values row = device.download(*device.embed(weight, std::make_shared<Indices>(std::vector{0})));
  expect(relative_error(row, {weights.begin(), weights.begin() + kInputs}) < (format == Format::int8 ? 0.01 : 1e-9),
         "embed", format);
}

// The weights are read back as an embedding, which tests/backends checks against the gguf package.
void check_coded(Device& device, Device& portable, Format format) {
  constexpr int kOutputs = 35, kInputs = 320, kRows = 14;
  std::mt19937 random(0);
  std::vector<uint8_t> blocks(kOutputs * coded_row_bytes(format, kInputs));
  // Any odd byte may be the top of a scale, so it is kept to an exponent that neither overflows nor underflows.
  for (size_t i = 0; i < blocks.size(); ++i) blocks[i] = i % 2 ? 0x38 | (random() & 0x81) : random();
  for (size_t i = 0; format == Format::mxfp4 && i < blocks.size(); i += 17) blocks[i] = 120 + random() % 4;
  auto weight = std::make_shared<Weight>(kOutputs, kInputs, format, Activation::none);
  device.pack_coded(*weight, 0, blocks.data(), kOutputs, blocks.size() / kOutputs);
  std::vector<int32_t> outputs(kOutputs);
  std::iota(outputs.begin(), outputs.end(), 0);
  const auto every_row = std::make_shared<Indices>(outputs);
  const Values weights = portable.download(*portable.embed(weight, every_row)), x = random_values(kRows * kInputs);
  expect(device.download(*device.embed(weight, every_row)) == weights, "embed", format);

  std::vector<double> expected;
  for (const float* row = x.data(); row < x.data() + x.size(); row += kInputs) {
    for (int output : outputs)
      expected.push_back(std::inner_product(row, row + kInputs, &weights[output * kInputs], 0.));
  }
  const auto multiply = [&](int rows) {
    return device.download(*device.linear(Device::upload(x.data(), rows, kInputs), weight, nullptr, nullptr));
  };
  const Values all = multiply(kRows);
  expect(relative_error(all, expected) < 0.012, "linear", format);
  for (int rows = 1; rows < kRows; ++rows) {
    expect(!std::memcmp(multiply(rows).data(), all.data(), rows * kOutputs * sizeof(float)), "same bits", format);
  }
}

void check_quantizer(Device& device, Format format, double tolerance) {
  constexpr int kInputs = 300;
  const Values weights = random_values(kInputs);
  auto weight = std::make_shared<Weight>(1, kInputs, format, Activation::none);
  device.pack(*weight, 0, weights.data(), 1, kInputs, Format::float32);
  const Values row = device.download(*device.embed(weight, std::make_shared<Indices>(std::vector{0})));
  expect(relative_error(row, {weights.begin(), weights.end()}) < tolerance, "quantize", format);
}

void check_attention(Device& device, Format format, std::optional<int> window) {
  constexpr int kDim = 48, kRows = 70, kDecoy = kRows - 3;
  const Values qkv = random_values(kRows * 3 * kDim);
  auto cache = std::make_shared<KvCache>(1, 1, kDim, 5, format, false);
  const auto rope = std::make_shared<Rope>(Values(kDim / 2), 1.f, 0.f, 1);
  const Attention attention{1 / std::sqrt(float(kDim)), rope, {}, {}, {}, true};
  const auto attend = [&](int first, int rows, int length, std::vector<int32_t> parents) {
    const Segment segment{std::vector<int32_t>(rows), length, std::move(parents), {4, 1, 3, 0, 2}, 1, 1};
    auto plan = std::make_shared<AttentionPlan>(cache, 1, window, std::vector{segment}, 2);
    return device.download(*device.attend(Device::upload(&qkv[first * 3 * kDim], rows, 3 * kDim), plan, 0, attention));
  };

  std::vector<double> expected(kRows * kDim);
  for (int row = 0; row < kRows; ++row) {
    double total = 0;
    for (int seen = row, left = window.value_or(kRows); seen >= 0 && left > 0; --seen) {
      if (seen == kDecoy && row != kDecoy) continue;
      --left;
      double score = 0;
      for (int i = 0; i < kDim; ++i) score += qkv[row * 3 * kDim + i] * qkv[(seen * 3 + 1) * kDim + i];
      const double weight = std::exp(score / std::sqrt(kDim));
      for (int i = 0; i < kDim; ++i) expected[row * kDim + i] += weight * qkv[(seen * 3 + 2) * kDim + i];
      total += weight;
    }
    for (int i = 0; i < kDim; ++i) expected[row * kDim + i] /= total;
  }
  const Values tree = attend(0, kRows, kRows, {-1, -1, 1});
  expect(relative_error(tree, expected) < (is_float(format) ? 1e-5 : 0.025), "attention", format);
  device.copy_slots(cache, {2 * kPageTokens + 4}, {2 * kPageTokens + 3});  // the decoy's sibling takes its place
  const Values chain = attend(kRows - 1, 1, kRows - 1, {});
  expect(!std::memcmp(chain.data(), &tree[(kRows - 1) * kDim], kDim * sizeof(float)), "same bits in a tree", format);
}

// One head, and a convolution that passes each token through.
void check_delta_rule(Device& device, Format format) {
  constexpr int kKeys = 12, kValues = 70, kChannels = 2 * kKeys + kValues, kWidth = kChannels + 2, kRows = 20;
  const Values x = random_values(kRows * kWidth);
  auto cache = std::make_shared<KvCache>(1, 1, kWidth, 2, format, true);
  const Segment segment{std::vector<int32_t>(kRows), kRows, {}, {1, 0}, 1, 1};
  auto plan = std::make_shared<AttentionPlan>(cache, 1, std::nullopt, std::vector{segment}, 2);
  auto net = std::make_shared<DeltaNet>(1, 1, kKeys, kValues, Values(kChannels, 1), Values{0.1f}, Values{0});
  auto states = std::make_shared<States>(1, 1, kKeys, kValues, 1);

  std::vector<double> expected, state(kValues * kKeys), inputs(kChannels);
  for (const float* row = x.data(); row < x.data() + x.size(); row += kWidth) {
    for (int i = 0; i < kChannels; ++i) inputs[i] = activate(Activation::silu, row[i]);
    double *query = &inputs[0], *key = &inputs[kKeys];
    for (double* vector : {query, key}) {
      const double length = std::sqrt(std::inner_product(vector, vector + kKeys, vector, 1e-6));
      for (int i = 0; i < kKeys; ++i) vector[i] /= length;
    }
    for (double& value : state) value *= std::exp(-0.1 * std::log1p(std::exp(row[kChannels + 1])));
    for (int column = 0; column < kValues; ++column) {
      double* memory = &state[column * kKeys];
      const double error = inputs[2 * kKeys + column] - std::inner_product(key, key + kKeys, memory, 0.);
      for (int i = 0; i < kKeys; ++i) memory[i] += key[i] * error / (1 + std::exp(-row[kChannels]));
      expected.push_back(std::inner_product(query, query + kKeys, memory, 0.) / std::sqrt(kKeys));
    }
  }
  const auto output = device.delta_rule(Device::upload(x.data(), kRows, kWidth), plan, 0, net, states);
  expect(relative_error(device.download(*output), expected) < 1e-5, "delta rule", format);
}

void check_sampler(Device& device, Device& portable) {
  constexpr int kVocab = 333, kCount = 8;
  const Values logits = random_values(kVocab);
  const int64_t zero[] = {0}, root[] = {kRoot};
  for (const auto& [top_k, top_p] : {std::pair{0., 1.}, {50., 1.}, {0., 0.5}}) {
    const double record[Sampler::kRecordFields] = {1, 2, 0.8, top_k, top_p};
    const SampleBatch batch{{Sampler(record, 0)}, 0, {}, {}, zero, zero, root, {{}}};
    const auto ranked = [&](Device& on) {
      return on.sample(*Device::upload(logits.data(), 1, kVocab), kVocab, batch, kCount, 0.7);
    };
    const Rankings own = ranked(device), other = ranked(portable);
    expect(own.tokens == other.tokens && own.shares == other.shares && own.tokens.back() != kNoToken, "sampler",
           Format::float32);
  }
}

}  // namespace

int main() {
  Device portable(1, "portable");
  for (const Kernels* kernels : runnable_kernels()) {
    Device device(2, kernels->name);
    check_sampler(device, portable);
    for (Format format : {Format::float32, Format::float16, Format::bfloat16, Format::int8}) {
      check_linear(device, format, Activation::silu);
      check_linear(device, format, Activation::gelu_tanh);
      check_attention(device, format, std::nullopt);
      check_attention(device, format, 21);
      if (is_float(format)) check_delta_rule(device, format);
    }
    for (int format = int(Format::q4_0); format <= int(Format::w8_g128); ++format)
      check_coded(device, portable, Format(format));
    check_quantizer(device, Format::q4_k, 0.07);
    check_quantizer(device, Format::q5_k, 0.035);
    std::printf("%s\n", kernels->name);
  }
}
