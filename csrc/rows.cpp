// The operations of Device that need no product: they look rows up, rearrange them, or compute value by value.
#include <algorithm>
#include <limits>

#include "device.h"
#include "require.h"

namespace paceline {

MatrixPtr Device::embed(WeightPtr table, IndicesPtr token_ids) {
  token_ids->require_below(table->outputs, "token id");
  require(table->columns.empty(), "an embedding's columns must be in order");
  const auto unpack_row = is_coded(table->format) ? kernels_.unpack_coded_row : kernels_.unpack_row;
  auto output = std::make_shared<Matrix>(int(token_ids->values.size()), table->inputs);
  enqueue([=, this] {
    output->allocate();
    pool_.for_each(output->rows, [&](int row, int) {
      unpack_row(table->packed(), table->packed_row(token_ids->values[row]), output->row(row));
    });
  });
  return output;
}

MatrixPtr Device::take_rows(MatrixPtr input, IndicesPtr rows) {
  rows->require_below(input->rows, "row");
  auto output = std::make_shared<Matrix>(int(rows->values.size()), input->columns);
  enqueue([=] {
    for (int row = 0; row < output->rows; ++row)
      std::copy_n(input->row(rows->values[row]), input->stride, output->row(row));
  });
  return output;
}

MatrixPtr Device::stack_rows(std::vector<MatrixPtr> parts) {
  require(!parts.empty(), "there is nothing to stack");
  size_t rows = 0;
  for (const MatrixPtr& part : parts) {
    require(part->columns == parts[0]->columns, "stacked parts must be equally wide");
    rows += part->rows;
  }
  auto output = std::make_shared<Matrix>(int(std::min<size_t>(rows, INT32_MAX)), parts[0]->columns);
  enqueue([=] {
    float* end = output->row(0);
    for (const MatrixPtr& part : parts) end = std::copy_n(part->row(0), part->rows * part->stride, end);
  });
  return output;
}

MatrixPtr Device::join_columns(std::vector<MatrixPtr> parts) {
  require(!parts.empty(), "there is nothing to join");
  size_t columns = 0;
  for (const MatrixPtr& part : parts) {
    require(part->rows == parts[0]->rows, "joined parts must have as many rows");
    columns += part->columns;
  }
  auto output = std::make_shared<Matrix>(parts[0]->rows, int(std::min<size_t>(columns, INT32_MAX)));
  return by_row(output, [=](int row) {
    float* end = output->row(row);
    for (const MatrixPtr& part : parts) end = std::copy_n(part->row(row), part->columns, end);
    std::fill(end, output->row(row) + output->stride, 0.f);
  });
}

MatrixPtr Device::scatter_columns(MatrixPtr input, IndicesPtr columns, int width) {
  require(columns->values.size() == size_t(input->columns), "every column needs one place");
  columns->require_below(width, "column");
  auto output = std::make_shared<Matrix>(input->rows, width);
  enqueue([=, this] {
    input->allocate();
    output->allocate();
    pool_.for_each(output->rows, [&](int row, int) {
      const float* source = input->row(row);
      float* target = output->row(row);
      std::fill_n(target, output->stride, -std::numeric_limits<float>::infinity());
      for (int column : columns->values) target[column] = *source++;
    });
  });
  return output;
}

MatrixPtr Device::take_columns(MatrixPtr input, int start, int stop) {
  require(start >= 0 && start < stop && stop <= input->columns, "the columns lie outside the matrix");
  auto output = std::make_shared<Matrix>(input->rows, stop - start);
  enqueue([=] {
    for (int row = 0; row < output->rows; ++row) {
      float* end = std::copy(input->row(row) + start, input->row(row) + stop, output->row(row));
      std::fill(end, output->row(row) + output->stride, 0.f);
    }
  });
  return output;
}

MatrixPtr Device::normalize(MatrixPtr input, NormPtr norm, MatrixPtr residual) {
  const int size = int(norm->weight.size());
  require(size > 0 && input->columns % size == 0, "the norm's size differs from its input's, and does not divide it");
  require_residual(residual, *input);
  auto output = std::make_shared<Matrix>(input->rows, input->columns);
  return by_row(output, [=, this](int row) {
    float* normed = output->row(row);
    for (int start = 0; start < input->columns; start += size)
      kernels_.rms_norm(input->row(row) + start, norm->weight.data(), norm->epsilon, size, normed + start);
    if (residual) std::transform(normed, normed + output->columns, residual->row(row), normed, std::plus<>());
    std::fill(normed + output->columns, normed + output->stride, 0.f);
  });
}

MatrixPtr Device::scale(MatrixPtr input, float factor, MatrixPtr residual) {
  require_residual(residual, *input);
  auto output = std::make_shared<Matrix>(input->rows, input->columns);
  return by_row(output, [=](int row) {
    float* scaled = output->row(row);
    std::transform(input->row(row), input->row(row) + input->columns, scaled, [=](float x) { return factor * x; });
    if (residual) std::transform(scaled, scaled + output->columns, residual->row(row), scaled, std::plus<>());
    std::fill(scaled + output->columns, scaled + output->stride, 0.f);
  });
}

MatrixPtr Device::soft_cap(MatrixPtr input, float cap) {
  auto output = std::make_shared<Matrix>(input->rows, input->columns);
  return by_row(output,
                [=, this](int row) { kernels_.soft_cap(input->row(row), cap, input->columns, output->row(row)); });
}

MatrixPtr Device::multiply(MatrixPtr input, MatrixPtr other) {
  require(input->rows == other->rows && input->columns == other->columns, "the factors' shapes differ");
  auto output = std::make_shared<Matrix>(input->rows, input->columns);
  return by_row(output, [=](int row) {
    const float* first = input->row(row);
    float* end = std::transform(first, first + input->columns, other->row(row), output->row(row), std::multiplies<>());
    std::fill(end, output->row(row) + output->stride, 0.f);
  });
}

MatrixPtr Device::keep_largest(MatrixPtr input, int count) {
  require(count > 0 && count <= input->columns, "count must be 1 to the number of columns");
  auto output = std::make_shared<Matrix>(input->rows, input->columns);
  return by_row(output, [=](int row) {
    constexpr float kDropped = -std::numeric_limits<float>::infinity();
    const std::span<const float> values(input->row(row), input->columns);
    const std::span<float> heap(output->row(row), count);  // the largest so far, with the least of them on top
    std::ranges::fill(heap, kDropped);
    for (float value : values) {
      if (!(value > heap.front())) continue;
      std::ranges::pop_heap(heap, std::greater<>());
      heap.back() = value;
      std::ranges::push_heap(heap, std::greater<>());
    }
    const auto is_below = [floor = heap.front()](float value) { return value < floor; };
    float* end = std::replace_copy_if(values.begin(), values.end(), output->row(row), is_below, kDropped);
    std::fill(end, output->row(row) + output->stride, kDropped);
  });
}

MatrixPtr Device::convolve(MatrixPtr input, MatrixPtr changes, MatrixPtr base, int first_tap, int end_tap, PlanPtr plan,
                           MatrixPtr residual) {
  const int channels = input->columns;
  require(size_t(input->rows) == plan->rows.size() && changes->rows == input->rows && base->rows == 1,
          "the input and its changes need the plan's rows, and the base one row");
  require(changes->columns > 0 && base->columns % changes->columns == 0 && first_tap >= 0 &&
              int64_t{end_tap} * channels <= base->columns,
          "the weights lack these taps, or their groups are not whole");
  require_residual(residual, *input);
  const int group_size = base->columns / changes->columns;
  require(group_size > 0 && channels % group_size == 0, "the groups do not divide the channels");
  auto output = std::make_shared<Matrix>(input->rows, channels);
  return by_row(output, [=](int row) {
    float* sums = output->row(row);
    std::fill_n(sums, output->stride, 0.f);
    if (residual) std::copy_n(residual->row(row), channels, sums);
    for (int tap = first_tap, source = row; tap < end_tap; ++tap, --source) {
      if (source < 0 || plan->rows[source].segment != plan->rows[row].segment) break;
      const float *values = input->row(source), *weights = base->row(0) + tap * channels;
      const float* change = changes->row(row) + tap * channels / group_size;
      for (int first = 0; first < channels; first += group_size, ++change) {
        for (int i = first; i < first + group_size; ++i) sums[i] += (weights[i] + *change) * values[i];
      }
    }
  });
}

MatrixPtr Device::gate(MatrixPtr gates, MatrixPtr ups, Activation activation, MatrixPtr residual) {
  require(activation != Activation::none, "a gate needs an activation");
  require(gates->rows == ups->rows && (gates->columns == ups->columns || gates->columns == 1),
          "the gates' shape differs from that of the ups");
  require_residual(residual, *ups);
  auto output = std::make_shared<Matrix>(ups->rows, ups->columns);
  return by_row(output, [=, this](int row) {
    const float* row_gates = gates->row(row);
    if (gates->columns != ups->columns) {
      std::fill_n(output->row(row), output->stride, *row_gates);
      row_gates = output->row(row);
    }
    kernels_.gate(row_gates, ups->row(row), residual ? residual->row(row) : nullptr, activation, output->columns,
                  output->row(row));
  });
}

}  // namespace paceline
