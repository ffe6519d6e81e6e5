#include "device.h"

#include <algorithm>

#include "dispatch.h"
#include "require.h"

namespace paceline {
namespace {

const Kernels& find_kernels(const std::string& name) {
  std::string runnable;
  for (const Kernels* kernels : runnable_kernels()) {
    if (name.empty() || name == kernels->name) return *kernels;
    runnable += std::string(runnable.empty() ? "" : ", ") + kernels->name;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set '" + name + "'; choose from " + runnable);
}

int checked_threads(int threads) {
  require(threads > 0 && threads <= 1024, "threads must be 1 to 1024");
  return threads;
}

}  // namespace

void require_norm(const NormPtr& norm, int size) {
  require(!norm || norm->weight.size() == size_t(size), "the norm's size differs from its input's");
}

void require_residual(const MatrixPtr& residual, const Matrix& output) {
  require(!residual || (residual->rows == output.rows && residual->columns == output.columns),
          "the residual's shape differs from the output's");
}

Device::Device(int threads, const std::string& instruction_set)
    : kernels_(find_kernels(instruction_set)), pool_(checked_threads(threads)), workspaces_(threads) {}

void Device::enqueue(std::function<void()> operation, std::span<const std::byte> streamed) {
  const std::lock_guard lock(mutex_);
  queue_.push_back({std::move(operation), streamed});
}

std::unique_lock<std::mutex> Device::drain() {
  std::unique_lock lock(mutex_);
  // An operation is dropped once it has run, which frees the matrices that only it still held. If one fails
  // for lack of memory, it and the rest stay queued.
  const auto streams = [](const Operation& operation) { return !operation.streamed.empty(); };
  for (auto operation = queue_.begin(), expected = operation; operation != queue_.end(); ++operation) {
    if (expected <= operation && (expected = std::find_if(operation, queue_.end(), streams)) != queue_.end())
      pool_.expect(expected->streamed);
    if (operation->run) operation->run();
    operation->run = nullptr;
  }
  queue_.clear();
  return lock;
}

void Device::synchronize() { drain().unlock(); }

// Threads must not allocate: they have nowhere to report a failure.
void Device::reserve_floats(size_t count) {
  for (Workspace& workspace : workspaces_) workspace.floats.reserve<float>(count);
}

MatrixPtr Device::upload(const float* source, int rows, int columns) {
  auto matrix = std::make_shared<Matrix>(rows, columns);
  for (int row = 0; row < rows; ++row) {
    float* end = std::copy_n(source + size_t(row) * columns, columns, matrix->row(row));
    std::fill(end, matrix->row(row) + matrix->stride, 0.f);
  }
  return matrix;
}

std::vector<float> Device::download(Matrix& matrix) {
  const auto lock = drain();
  std::vector<float> values;
  values.reserve(size_t(matrix.rows) * matrix.columns);
  for (int row = 0; row < matrix.rows; ++row)
    values.insert(values.end(), matrix.row(row), matrix.row(row) + matrix.columns);
  return values;
}

void Device::prepare_to_sample(Matrix& logits, int vocab) {
  require(vocab > 0 && vocab <= logits.columns, "the vocabulary is wider than the logits");
  logits.allocate();
  for (Workspace& workspace : workspaces_) workspace.sampler.reserve(vocab);
}

Rankings Device::sample(Matrix& logits, int vocab, const SampleBatch& batch, int count, double spread) {
  require(count > 0 && count <= vocab && spread >= 0,
          "count must be 1 to the vocabulary's size, and spread not negative");
  batch.check(logits.rows, vocab);
  const auto lock = drain();
  prepare_to_sample(logits, vocab);
  const size_t size = batch.rows.size() * count;
  Rankings rankings{std::vector<int64_t>(size), std::vector<float>(size)};
  pool_.for_each(int(batch.rows.size()), [&](int index, int thread) {
    paceline::sample(kernels_.sampling, logits.row(int(batch.rows[index])), vocab, batch.draw(index), count, spread,
                     workspaces_[thread].sampler, &rankings.tokens[size_t(index) * count],
                     &rankings.shares[size_t(index) * count]);
  });
  return rankings;
}

Verified Device::follow(Matrix& logits, int vocab, const SampleBatch& batch, int max_depth) {
  require(max_depth >= 0 && max_depth <= kMaxTreeNodes, "a tree is at most 1024 deep");
  batch.check(logits.rows, vocab);
  require(std::ranges::is_sorted(batch.requests), "the rows must be in the order of the requests");
  const auto lock = drain();
  prepare_to_sample(logits, vocab);
  const size_t requests = batch.samplers.size();
  Verified verified{std::vector<int64_t>(requests * (max_depth + 1), kNoToken),
                    std::vector<int64_t>(requests * max_depth, kRoot)};
  pool_.for_each(int(requests), [&](int request, int thread) {
    const auto own = std::ranges::equal_range(batch.requests, request);
    const size_t end = own.end() - batch.requests.begin();
    size_t index = end - own.size();
    for (int depth = 0; index < end; ++depth) {
      const Draw draw = batch.draw(index);
      int64_t& token = verified.tokens[size_t(request) * (max_depth + 1) + depth];
      float share;
      paceline::sample(kernels_.sampling, logits.row(int(batch.rows[index])), vocab, draw, 1, 0,
                       workspaces_[thread].sampler, &token, &share);
      if (token == kNoToken || depth == max_depth) return;
      const auto is_accepted = [&](int64_t node) {
        return node != kRoot && draw.tree.parents[node] == draw.node && draw.tree.tokens[node] == token;
      };
      size_t child = end;  // the last, if siblings have the same token
      while (++index < end) child = is_accepted(batch.nodes[index]) ? index : child;
      index = child;
      if (index < end) verified.paths[size_t(request) * max_depth + depth] = batch.nodes[index];
    }
  });
  return verified;
}

}  // namespace paceline
