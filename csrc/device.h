// The checked boundary of the native code. Like a GPU stream, it queues operations and runs them when a result
// is read. A whole pass then runs with no interpreter between its kernels, and takes the GIL back only once.
//
// device.cpp has the queue, transfers and sampling. The other operations are in rows.cpp, linear.cpp, attention.cpp,
// experts.cpp and lora.cpp.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "attention_plan.h"
#include "experts.h"
#include "lora.h"
#include "sampler.h"
#include "tensors.h"
#include "thread_pool.h"

namespace paceline {

using MatrixPtr = std::shared_ptr<Matrix>;
using WeightPtr = std::shared_ptr<Weight>;
using NormPtr = std::shared_ptr<Norm>;
using PlanPtr = std::shared_ptr<AttentionPlan>;
using IndicesPtr = std::shared_ptr<Indices>;

void require_norm(const NormPtr& norm, int size);
void require_residual(const MatrixPtr& residual, const Matrix& output);

// Mirrors Rankings in backends/sampling.py.
struct Rankings {
  std::vector<int64_t> tokens;  // [rows][count]
  std::vector<float> shares;
};

// Mirrors Verified in backends/sampling.py.
struct Verified {
  std::vector<int64_t> tokens, paths;  // [requests][max_depth + 1] and [requests][max_depth]
};

class Device {
 public:
  // An empty name picks the fastest instruction set.
  Device(int threads, const std::string& instruction_set);

  const char* instruction_set() const { return kernels_.name; }
  int threads() const { return pool_.size(); }

  // These operations are queued. Norms and the residual may be null.
  MatrixPtr embed(WeightPtr table, IndicesPtr token_ids);
  MatrixPtr take_rows(MatrixPtr input, IndicesPtr rows);
  MatrixPtr stack_rows(std::vector<MatrixPtr> parts);
  MatrixPtr join_columns(std::vector<MatrixPtr> parts);
  MatrixPtr scatter_columns(MatrixPtr input, IndicesPtr columns, int width);  // the rest are minus infinity
  MatrixPtr take_columns(MatrixPtr input, int start, int stop);
  MatrixPtr normalize(MatrixPtr input, NormPtr norm, MatrixPtr residual);
  MatrixPtr scale(MatrixPtr input, float factor, MatrixPtr residual);
  MatrixPtr soft_cap(MatrixPtr input, float cap);
  MatrixPtr multiply(MatrixPtr input, MatrixPtr other);
  MatrixPtr keep_largest(MatrixPtr input, int count);  // the rest are minus infinity
  MatrixPtr convolve(MatrixPtr input, MatrixPtr changes, MatrixPtr base, int first_tap, int end_tap, PlanPtr plan,
                     MatrixPtr residual);
  MatrixPtr linear(MatrixPtr input, WeightPtr weight, NormPtr norm, MatrixPtr residual);
  MatrixPtr shortlisted_linear(MatrixPtr input, std::shared_ptr<Shortlist> shortlist, NormPtr norm);
  MatrixPtr row_adapters(PlanPtr plan, int count);  // one column, with the number of each row's adapter
  MatrixPtr lora_linear(MatrixPtr input, std::shared_ptr<Lora> lora, MatrixPtr row_adapters, NormPtr norm,
                        MatrixPtr residual);
  MatrixPtr gate(MatrixPtr gates, MatrixPtr ups, Activation activation, MatrixPtr residual);
  MatrixPtr mix_experts(MatrixPtr input, MatrixPtr logits, Routing routing, std::shared_ptr<Experts> gate_up,
                        std::shared_ptr<Experts> down, MatrixPtr residual, MatrixPtr expert_scales);
  MatrixPtr attend(MatrixPtr qkv, PlanPtr plan, int layer, Attention attention);
  void write_kv(MatrixPtr kv, PlanPtr plan, int layer, Attention attention);
  MatrixPtr delta_rule(MatrixPtr input, PlanPtr plan, int layer, std::shared_ptr<DeltaNet> net,
                       std::shared_ptr<States> states);
  void copy_slots(std::shared_ptr<KvCache> cache, std::vector<int32_t> sources, std::vector<int32_t> targets);

  // These operations run the queue first.
  void synchronize();
  void pack(Weight& weight, int first_output, const void* source, int rows, int columns, Format source_format);
  void pack_coded(Weight& weight, int first_output, const uint8_t* blocks, int rows, size_t row_bytes);
  std::vector<float> download(Matrix& matrix);
  std::vector<int32_t> chosen_blocks(AttentionPlan& plan, int segment, int layer);
  Rankings sample(Matrix& logits, int vocab, const SampleBatch& batch, int count, double spread);
  // Samples only the rows that lie on the accepted paths.
  Verified follow(Matrix& logits, int vocab, const SampleBatch& batch, int max_depth);

  static MatrixPtr upload(const float* source, int rows, int columns);

 private:
  // The scratch memory of one thread.
  struct Workspace {
    Scratch floats;
    SamplerScratch sampler;
  };

  // One layer's settings, with the rope's angles for the rows of one pass.
  struct HeadTransform {
    const Attention& attention;
    const float* cos_then_sin;  // [rows][rotary_dim]; null in a layer with no rope
    bool retrieves = false;     // whether the queries score blocks for the plan's retrievals

    HeadTransform(const Attention& attention, const AttentionPlan& plan)
        : attention(attention), cos_then_sin(attention.rope ? attention.rope->cos_then_sin(plan.positions) : nullptr) {}
  };

  struct Operation {
    std::function<void()> run;
    std::span<const std::byte> streamed;  // the weights that it reads from end to end, if any
  };

  void enqueue(std::function<void()> operation, std::span<const std::byte> streamed = {});
  // Calls body(row, thread) for rows of `width` values. A few short rows take less time than threads take to meet.
  template <class Body>
  void for_each_row(int rows, int width, const Body& body) {
    constexpr int64_t kMinSharedValues = 1 << 12;
    if (int64_t{rows} * width >= kMinSharedValues) return pool_.for_each(rows, body);
    for (int row = 0; row < rows; ++row) body(row, 0);
  }
  // Queues body(row) for each row of the output.
  template <class Body>
  MatrixPtr by_row(MatrixPtr output, Body body) {
    enqueue([=, this] {
      output->allocate();
      for_each_row(output->rows, output->columns, [&](int row, int) { body(row); });
    });
    return output;
  }
  [[nodiscard]] std::unique_lock<std::mutex> drain();
  void reserve_floats(size_t count);
  void prepare_to_sample(Matrix& logits, int vocab);
  void quantize(Weight& weight, int first_output, const FloatRows& source, int rows, int columns);
  static MatrixPtr new_product(const Matrix& input, const Weight& weight, const NormPtr& norm,
                               const MatrixPtr& residual);
  void run_linear(Matrix& input, const Weight& weight, const Norm* norm, Matrix* residual, Matrix& output,
                  const std::vector<int32_t>* strips = nullptr, const LoraRows& lora = {});
  void run_lora_linear(Matrix& input, const Lora& lora, Matrix& row_adapters, const Norm* norm, Matrix* residual,
                       Matrix& output);
  void prepare_input(const Weight& weight, const float* values, float* scratch, const Activations& activations,
                     int row);
  MatrixPtr multiply_experts(Matrix& input, std::optional<int> fanout, const Experts::Weights& weights,
                             const ExpertGroups& sorted);
  MatrixPtr run_experts(Matrix& input, std::optional<int> fanout, const Experts& experts, const ExpertGroups& sorted);
  void store_kv(Matrix& qkv, const AttentionPlan& plan, int layer, const HeadTransform& transform);
  void summarize(const AttentionPlan& plan, const BlockChooser& chooser, int layer);
  void score_blocks(BlockChooser& chooser, int row, int head, AttentionArgs& args, int query);
  const KvKernels& kv_kernels(Format format) const { return is_float(format) ? kernels_.float_kv : kernels_.int8_kv; }
  void prepare_attention(Matrix& qkv, AttentionPlan& plan, int layer, const HeadTransform& transform, Matrix& output,
                         const AttentionPlan::Task& task, AttentionArgs& args);
  void run_attention(Matrix& qkv, AttentionPlan& plan, int layer, const HeadTransform& transform, Matrix& output);
  void transform_head(const HeadTransform& transform, const Norm* norm, float scale, const float* head, int head_dim,
                      int row, float* output);

  const Kernels& kernels_;
  ThreadPool pool_;
  std::vector<Workspace> workspaces_;
  Scratch activations_;
  std::mutex mutex_;
  std::vector<Operation> queue_;
};

}  // namespace paceline
