// The operations of Device that pack a weight, and that multiply by one.
#include <algorithm>
#include <limits>

#include "coded_packing.h"
#include "device.h"
#include "require.h"

namespace paceline {
namespace {

void require_rows(const Weight& weight, int first_output, int rows) {
  require(first_output >= 0 && rows >= 0 && rows <= weight.outputs - first_output, "the rows do not fit the weight");
}

}  // namespace

void Device::pack(Weight& weight, int first_output, const void* source, int rows, int columns, Format source_format) {
  require(is_float(source_format), "weights are packed from a floating-point format");
  require_rows(weight, first_output, rows);
  const FloatRows source_rows{static_cast<const std::byte*>(source), source_format,
                              columns * element_bytes(source_format)};
  if (is_coded(weight.format)) return quantize(weight, first_output, source_rows, rows, columns);
  require(columns == weight.stored_inputs(), "the rows' length differs from the weight's inputs");
  const auto lock = drain();
  pool_.for_each(rows, [&](int row, int) {
    kernels_.pack_row(weight.packed(), weight.packed_row(first_output + row),
                      source_rows.data + row * source_rows.row_bytes, source_format);
  });
}

// The rows may go on to the end of the last chunk, so that a shard gets the scales that the whole matrix would.
void Device::quantize(Weight& weight, int first_output, const FloatRows& source, int rows, int columns) {
  require(weight.format == Format::q4_k || weight.format == Format::q5_k, "this format has no quantizer");
  require(columns >= weight.stored_inputs() && columns <= round_up(weight.stored_inputs(), kChunk),
          "the rows' length differs from the weight's inputs");
  const auto lock = drain();
  pool_.for_each(ceil_div(rows, kPanel), [&](int index, int) {
    const int first_row = index * kPanel, count = lesser(kPanel, rows - first_row);
    for (int start = 0; start < columns; start += kChunk) {
      FloatRows chunk = source;
      chunk.data += first_row * source.row_bytes + start * element_bytes(source.format);
      KQuantPanel panel;
      kernels_.quantize_k(chunk, count, lesser(kChunk, columns - start), weight.format, panel);
      for (int lane = 0; lane < count; ++lane)
        pack_quantized_chunk(weight.packed(), weight.packed_row(first_output + first_row + lane), start, panel, lane);
    }
  });
}

void Device::pack_coded(Weight& weight, int first_output, const uint8_t* blocks, int rows, size_t row_bytes) {
  require(is_coded(weight.format), "only a coded weight is packed from blocks");
  require(row_bytes == coded_row_bytes(weight.format, weight.stored_inputs()),
          "the rows' length differs from the weight's inputs");
  require_rows(weight, first_output, rows);
  const auto lock = drain();
  pool_.for_each(rows, [&](int row, int) {
    pack_coded_row(weight.packed(), weight.packed_row(first_output + row), blocks + row * row_bytes);
  });
}

// Checks a product's operands, and returns its output.
MatrixPtr Device::new_product(const Matrix& input, const Weight& weight, const NormPtr& norm,
                              const MatrixPtr& residual) {
  require(input.columns == weight.inputs, "the input's width differs from the weight's inputs");
  require_norm(norm, input.columns);
  auto output = std::make_shared<Matrix>(input.rows, weight.result_columns());
  require_residual(residual, *output);
  return output;
}

MatrixPtr Device::linear(MatrixPtr input, WeightPtr weight, NormPtr norm, MatrixPtr residual) {
  const MatrixPtr output = new_product(*input, *weight, norm, residual);
  if (input->rows > 0)
    enqueue([=, this] { run_linear(*input, *weight, norm.get(), residual.get(), *output); }, weight->memory());
  return output;
}

MatrixPtr Device::shortlisted_linear(MatrixPtr input, std::shared_ptr<Shortlist> shortlist, NormPtr norm) {
  const WeightPtr weight = shortlist->weight;
  require(input->columns == weight->inputs, "the input's width differs from the weight's inputs");
  require_norm(norm, input->columns);
  auto output = std::make_shared<Matrix>(input->rows, weight->outputs);
  by_row(output,
         [=](int row) { std::fill_n(output->row(row), output->stride, -std::numeric_limits<float>::infinity()); });
  if (input->rows > 0)
    enqueue(
        [=, this, strips = shortlist->strips] { run_linear(*input, *weight, norm.get(), nullptr, *output, &strips); });
  return output;
}

// Writes one row of a product's input in the form that the weight's kernel reads. `scratch` holds its stored columns.
void Device::prepare_input(const Weight& weight, const float* values, float* scratch, const Activations& activations,
                           int row) {
  if (!weight.columns.empty()) {
    std::ranges::transform(weight.columns, scratch, [&](int index) { return index < 0 ? 0.f : values[index]; });
    values = scratch;
  }
  const auto prepare_row = is_coded(weight.format) ? kernels_.prepare_coded_row : kernels_.prepare_row;
  prepare_row(values, weight.stored_inputs(), weight.format, activations, row);
}

// Computes the given strips of the output, or all of them.
void Device::run_linear(Matrix& input, const Weight& weight, const Norm* norm, Matrix* residual, Matrix& output,
                        const std::vector<int32_t>* strips, const LoraRows& lora) {
  const int inputs = weight.stored_inputs();
  const size_t row_bytes = ceil_div(inputs, kChunk) * activation_bytes(weight.format);
  const int block_rows = ceil_div(input.rows, ceil_div(input.rows, kMaxLinearRows));
  std::byte* prepared = activations_.reserve<std::byte>(row_bytes * block_rows);
  const size_t scratch = input.columns + weight.columns.size();
  reserve_floats(scratch);
  input.allocate();
  for (int first = 0; first < input.rows; first += block_rows) {
    const Activations activations{prepared, std::min(block_rows, input.rows - first)};
    for_each_row(activations.rows, input.columns, [&](int row, int thread) {
      const float* values = input.row(first + row);
      float* normed = workspaces_[thread].floats.reserve<float>(scratch);
      if (norm) {
        kernels_.rms_norm(values, norm->weight.data(), norm->epsilon, input.columns, normed);
        values = normed;
      }
      prepare_input(weight, values, normed + input.columns, activations, row);
    });
    LinearArgs args{weight.packed(),   activations,   weight.bias(),    residual ? residual->row(first) : nullptr,
                    output.row(first), output.stride, weight.activation};
    if (lora.adapters) args.lora = {lora.adapters + first, lora.shrunk + first * lora.stride, lora.stride};
    pool_.for_each(strips ? int(strips->size()) : weight.strips,
                   [&](int index, int) { kernels_.linear(args, strips ? (*strips)[index] : index); });
  }
}

}  // namespace paceline
