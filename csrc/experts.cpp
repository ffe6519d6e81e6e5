#include "experts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

#include "device.h"
#include "require.h"

namespace paceline {
namespace {

void require_alike(const Experts::Weights& weights) {
  for (const WeightPtr& weight : weights) {
    const Weight& first = *weights[0];
    require(weight->outputs == first.outputs && weight->inputs == first.inputs && weight->format == first.format &&
                weight->activation == first.activation && weight->columns == first.columns,
            "a layer's experts must be stored alike");
  }
}

// The router's softmax rounds as numpy's does on x86, in this function and the next. Seeded texts depend on that,
// since the next layer's quantization magnifies a change in the last bit. `x` is not positive.
float rational_exp(float x) {
  if (!(x > -104.f)) return std::isnan(x) ? x : 0.f;
  const float power = std::nearbyint(x * std::numbers::log2e_v<float>);
  const float rest = std::fma(power, -1.42860677e-6f, std::fma(power, -6.93145752e-1f, x));  // ln 2, in two parts
  const auto polynomial = [&](std::initializer_list<float> terms) {
    return std::accumulate(terms.begin() + 1, terms.end(), *terms.begin(),
                           [&](float sum, float term) { return std::fma(sum, rest, term); });
  };
  const float above =
      polynomial({5.0827625276e-4f, 6.7578969905e-3f, 5.1145120816e-2f, 0.24736154349f, 0.72576646132f, 1.f});
  return std::ldexp(above / polynomial({2.1595093757e-2f, -0.27423353904f, 1.f}), int(power));
}

float pairwise_sum(std::span<const float> values) {
  constexpr size_t kSums = 8, kMaxRun = 128;
  if (values.size() > kMaxRun) {
    const size_t half = values.size() / 2 / kSums * kSums;
    return pairwise_sum(values.first(half)) + pairwise_sum(values.subspan(half));
  }
  const size_t whole = values.size() / kSums * kSums;
  float sums[kSums] = {};
  for (size_t i = 0; i < whole; ++i) sums[i % kSums] += values[i];
  for (size_t step = 1; step < kSums; step *= 2) {
    for (size_t i = 0; i < kSums; i += 2 * step) sums[i] += sums[i + step];
  }
  return std::accumulate(values.begin() + whole, values.end(), sums[0]);
}

}  // namespace

Experts::Experts(Weights given_weights, Weights given_ups, Activation activation)
    : weights(std::move(given_weights)), ups(std::move(given_ups)), activation(activation) {
  require(!weights.empty(), "a mixture needs an expert");
  require_alike(weights);
  require_alike(ups);
  require(
      ups.empty() || (ups.size() == weights.size() && activation != Activation::none &&
                      ups[0]->inputs == weights[0]->inputs && ups[0]->result_columns() == weights[0]->result_columns()),
      "the halves of gated experts need one shape, and an activation");
}

void route(std::span<const float> logits, Routing routing, float* masses, int32_t* experts, float* weights) {
  // Of two experts that are as good, the earlier wins.
  for (int expert = 0; expert < int(logits.size()); ++expert) {
    int rank = std::min(expert, routing.active);
    for (; rank > 0 && logits[expert] > logits[experts[rank - 1]]; --rank) {
      if (rank < routing.active) experts[rank] = experts[rank - 1];
    }
    if (rank < routing.active) experts[rank] = expert;
  }
  // A row that is not finite stays so, and is reported when it is sampled.
  const float peak = std::ranges::any_of(logits, [](float x) { return std::isnan(x); }) ? NAN : logits[experts[0]];
  const auto mass = [&](float logit) { return rational_exp(logit - peak); };
  for (int rank = 0; rank < routing.active; ++rank) weights[rank] = mass(logits[experts[rank]]);
  if (!routing.renormalizes) std::ranges::transform(logits, masses, mass);
  const float total =
      pairwise_sum(routing.renormalizes ? std::span(weights, routing.active) : std::span(masses, logits.size()));
  for (int rank = 0; rank < routing.active; ++rank) weights[rank] /= total;
}

ExpertGroups::ExpertGroups(std::span<const int32_t> choices, int experts) {
  std::vector<int32_t> next(experts + 1);  // the next free place of each expert
  for (int expert : choices) ++next[expert + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  for (int expert = 0; expert < experts; ++expert) {
    for (int first = next[expert]; first < next[expert + 1];) {
      const int left = next[expert + 1] - first, count = ceil_div(left, ceil_div(left, kMaxLinearRows));
      group_of.insert(group_of.end(), count, int(groups.size()));
      groups.push_back({expert, first, count});
      first += count;
    }
  }
  for (int expert : choices) places.push_back(next[expert]++);
}

// Returns a row for each place. The input has one for each place too, or one for each `fanout` choices.
MatrixPtr Device::multiply_experts(Matrix& input, std::optional<int> fanout, const Experts::Weights& weights,
                                   const ExpertGroups& sorted) {
  const Weight& shape = *weights[0];
  const size_t chunks = ceil_div(shape.stored_inputs(), kChunk), chunk_bytes = activation_bytes(shape.format);
  const size_t row_bytes = chunks * chunk_bytes, places = sorted.places.size(), scratch = shape.columns.size();
  auto output = std::make_shared<Matrix>(int(places), shape.result_columns());
  std::byte* prepared = activations_.reserve<std::byte>(row_bytes * places);
  reserve_floats(scratch);
  output->allocate();
  const auto activations_of = [&](const ExpertGroups::Group& group) {
    return Activations{prepared + group.first * row_bytes, group.count};
  };
  const auto chunk_at = [&](int place, size_t chunk) {
    const ExpertGroups::Group& group = sorted.groups[sorted.group_of[place]];
    return activations_of(group).data + (chunk * group.count + place - group.first) * chunk_bytes;
  };
  for_each_row(input.rows, input.columns, [&](int row, int thread) {
    const int place = fanout ? sorted.places[row * *fanout] : row;
    const ExpertGroups::Group& group = sorted.groups[sorted.group_of[place]];
    prepare_input(shape, input.row(row), workspaces_[thread].floats.reserve<float>(scratch), activations_of(group),
                  place - group.first);
    for (int choice = 1; choice < fanout.value_or(1); ++choice) {
      for (size_t chunk = 0; chunk < chunks; ++chunk)
        std::memcpy(chunk_at(sorted.places[row * *fanout + choice], chunk), chunk_at(place, chunk), chunk_bytes);
    }
  });
  pool_.for_each(int(sorted.groups.size()) * shape.strips, [&](int index, int) {
    const ExpertGroups::Group& group = sorted.groups[index / shape.strips];
    const Weight& weight = *weights[group.expert];
    kernels_.linear({weight.packed(), activations_of(group), weight.bias(), nullptr, output->row(group.first),
                     output->stride, weight.activation},
                    index % shape.strips);
  });
  return output;
}

MatrixPtr Device::run_experts(Matrix& input, std::optional<int> fanout, const Experts& experts,
                              const ExpertGroups& sorted) {
  const MatrixPtr output = multiply_experts(input, fanout, experts.weights, sorted);
  if (experts.ups.empty()) return output;
  const MatrixPtr ups = multiply_experts(input, fanout, experts.ups, sorted);
  for_each_row(output->rows, output->columns, [&](int row, int) {
    kernels_.gate(output->row(row), ups->row(row), nullptr, experts.activation, output->columns, output->row(row));
  });
  return output;
}

MatrixPtr Device::mix_experts(MatrixPtr input, MatrixPtr logits, Routing routing, std::shared_ptr<Experts> gate_up,
                              std::shared_ptr<Experts> down, MatrixPtr residual, MatrixPtr expert_scales) {
  const int experts = int(gate_up->weights.size()), active = routing.active;
  require(down->weights.size() == size_t(experts) && logits->columns == experts && logits->rows == input->rows,
          "every expert needs both matrices, and a logit for each row");
  require(active > 0 && active <= experts, "a row needs 1 to all of the experts");
  require(input->columns == gate_up->weights[0]->inputs &&
              gate_up->weights[0]->result_columns() == down->weights[0]->inputs,
          "an input's width differs from the experts' inputs");
  require(!expert_scales || (expert_scales->rows == 1 && expert_scales->columns == experts),
          "every expert needs one scale");
  require(int64_t{input->rows} * active * std::max(gate_up->weights[0]->strips, down->weights[0]->strips) <= INT32_MAX,
          "the batch has too many rows");
  auto output = std::make_shared<Matrix>(input->rows, down->weights[0]->result_columns());
  require_residual(residual, *output);
  if (input->rows == 0) return output;
  enqueue([=, this] {
    std::vector<int32_t> choices(size_t(input->rows) * active);
    std::vector<float> weights(choices.size());
    reserve_floats(experts);
    output->allocate();
    for_each_row(input->rows, experts * active, [&](int row, int thread) {
      route({logits->row(row), size_t(experts)}, routing, workspaces_[thread].floats.reserve<float>(experts),
            &choices[row * active], &weights[row * active]);
    });
    const ExpertGroups sorted(choices, experts);
    const MatrixPtr results = run_experts(*run_experts(*input, active, *gate_up, sorted), {}, *down, sorted);
    // A row sums its experts best first, in any batch.
    for_each_row(output->rows, output->columns * active, [&](int row, int) {
      float* mixed = output->row(row);
      std::fill_n(mixed, output->stride, 0.f);
      if (residual) std::copy_n(residual->row(row), output->columns, mixed);
      for (int choice = row * active; choice < (row + 1) * active; ++choice) {
        const float weight = weights[choice] * (expert_scales ? expert_scales->row(0)[choices[choice]] : 1.f);
        std::transform(mixed, mixed + output->columns, results->row(sorted.places[choice]), mixed,
                       [=](float sum, float result) { return sum + weight * result; });
      }
    });
  });
  return output;
}

}  // namespace paceline
