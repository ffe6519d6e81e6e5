// The checked boundary of the native code. Like a GPU stream, it queues operations and runs them when a result
// is read. A whole pass then runs with no interpreter between its kernels, and takes the GIL back only once.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "attention_plan.h"
#include "sampler.h"
#include "tensors.h"
#include "thread_pool.h"

namespace paceline {

using MatrixPtr = std::shared_ptr<Matrix>;
using WeightPtr = std::shared_ptr<Weight>;
using NormPtr = std::shared_ptr<Norm>;

struct Samples {
  std::vector<int32_t> tokens;  // [draws][count]
  std::vector<float> shares;
};

class Device {
 public:
  // An empty name picks the fastest instruction set.
  Device(int threads, const std::string& instruction_set);

  const char* instruction_set() const { return kernels_.name; }
  int threads() const { return pool_.size(); }

  // These are queued. Norms and the residual may be null.
  MatrixPtr embed(WeightPtr table, std::vector<int32_t> token_ids);
  MatrixPtr take_rows(MatrixPtr input, std::vector<int32_t> rows);
  MatrixPtr stack_rows(std::vector<MatrixPtr> parts);
  MatrixPtr join_columns(std::vector<MatrixPtr> parts);
  MatrixPtr scatter_columns(MatrixPtr input, std::vector<int32_t> columns, int width);  // the rest are minus infinity
  MatrixPtr normalize(MatrixPtr input, NormPtr norm);
  MatrixPtr linear(MatrixPtr input, WeightPtr weight, NormPtr norm, MatrixPtr residual);
  MatrixPtr attend(MatrixPtr qkv, std::shared_ptr<AttentionPlan> plan, int layer, NormPtr query_norm, NormPtr key_norm);
  void copy_slots(std::shared_ptr<KvCache> cache, std::vector<int32_t> sources, std::vector<int32_t> targets);

  // These run the queue first.
  void synchronize();
  void pack(Weight& weight, int first_output, const void* source, int rows, int columns, Format source_format);
  std::vector<float> download(Matrix& matrix);
  std::vector<int32_t> chosen_blocks(AttentionPlan& plan, int segment, int layer);
  Samples sample(Matrix& logits, int vocab, const std::vector<SampleSpec>& draws, int count, double spread);

  static MatrixPtr upload(const float* source, int rows, int columns);

 private:
  struct Workspace {
    Scratch floats;
    SamplerScratch sampler;
  };

  void enqueue(std::function<void()> operation);
  [[nodiscard]] std::unique_lock<std::mutex> drain();
  void reserve_floats(size_t count);
  void run_linear(Matrix& input, const Weight& weight, const Norm* norm, Matrix* residual, Matrix& output);
  void write_kv(Matrix& qkv, const AttentionPlan& plan, int layer, const Norm* key_norm);
  void summarize(const AttentionPlan& plan, const BlockChooser& chooser, int layer);
  void ask_about_blocks(BlockChooser& chooser, const KvLayer& kv, int kv_head, int row, int head, Query& query);
  void run_attention(Matrix& qkv, AttentionPlan& plan, int layer, const Norm* query_norm, Matrix& output);
  void rotate_head(const float* head, const Norm* norm, const AttentionPlan& plan, int row, float scale, float* output);

  const Kernels& kernels_;
  ThreadPool pool_;
  std::vector<Workspace> workspaces_;  // one per thread
  Scratch activations_;
  std::mutex mutex_;
  std::vector<std::function<void()>> queue_;
};

}  // namespace paceline
