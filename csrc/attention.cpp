// The operations of Device that read or write a KV cache: attention, and the delta rule that takes its place.
#include <algorithm>

#include "device.h"
#include "require.h"

namespace paceline {
namespace {

void require_attention(const Matrix& input, const AttentionPlan& plan, int layer, const Attention& attention) {
  const KvCache& cache = *plan.cache;
  require_index(layer, cache.layers, "layer");
  require(size_t(input.rows) == plan.rows.size(), "the input's rows differ from the plan's");
  require(!cache.holds_inputs, "attention needs a cache of keys and values");
  require(!attention.rope || attention.rope->rotary_dim() <= size_t(cache.head_dim),
          "rope may have at most one frequency per pair of a head");
  require(attention.sinks.empty() || attention.sinks.size() == size_t(plan.heads), "every head needs one sink");
  for (const NormPtr& norm : {attention.query_norm, attention.key_norm, attention.value_norm})
    require_norm(norm, cache.head_dim);
}

}  // namespace

void Device::write_kv(MatrixPtr kv, PlanPtr plan, int layer, Attention attention) {
  require_attention(*kv, *plan, layer, attention);
  require(kv->columns == 2 * plan->cache->kv_heads * plan->cache->head_dim, "the input must hold every head's K and V");
  enqueue([=, this] {
    kv->allocate();
    store_kv(*kv, *plan, layer, {attention, *plan});
  });
}

MatrixPtr Device::attend(MatrixPtr qkv, PlanPtr plan, int layer, Attention attention) {
  const KvCache& cache = *plan->cache;
  require_attention(*qkv, *plan, layer, attention);
  const bool has_kv = qkv->columns != plan->heads * cache.head_dim;
  require(!has_kv || qkv->columns == (plan->heads + 2 * cache.kv_heads) * cache.head_dim,
          "the input must hold every head's Q, K and V, or its Q alone");
  auto output = std::make_shared<Matrix>(qkv->rows, plan->heads * cache.head_dim);
  enqueue([=, this] {
    qkv->allocate();
    HeadTransform transform(attention, *plan);
    if (!has_kv) return run_attention(*qkv, *plan, layer, transform, *output);
    transform.retrieves = true;
    store_kv(*qkv, *plan, layer, transform);
    for (const BlockChooser& chooser : plan->choosers) summarize(*plan, chooser, layer);
    run_attention(*qkv, *plan, layer, transform, *output);
    for (BlockChooser& chooser : plan->choosers)
      pool_.for_each(plan->cache->kv_heads, [&](int kv_head, int) { chooser.choose(layer, kv_head); });
  });
  return output;
}

void Device::transform_head(const HeadTransform& transform, const Norm* norm, float scale, const float* head,
                            int head_dim, int row, float* output) {
  float normed[kMaxHeadDim];
  if (norm) {
    kernels_.rms_norm(head, norm->weight.data(), norm->epsilon, head_dim, normed);
    head = normed;
  }
  const int rotary_dim = transform.attention.rope ? int(transform.attention.rope->rotary_dim()) : 0;
  if (rotary_dim) kernels_.rotate(head, transform.cos_then_sin + size_t(row) * rotary_dim, scale, rotary_dim, output);
  for (int i = rotary_dim; i < head_dim; ++i) output[i] = head[i] * scale;
}

// K and V are the last columns of `qkv`.
void Device::store_kv(Matrix& qkv, const AttentionPlan& plan, int layer, const HeadTransform& transform) {
  const KvLayer kv = plan.cache->layer(layer);
  pool_.for_each(kv.kv_heads, [&](int kv_head, int) {
    for (int row = 0; row < qkv.rows; ++row) {
      const AttentionPlan::Row& planned = plan.rows[row];
      const float* key = qkv.row(row) + qkv.columns - (2 * kv.kv_heads - kv_head) * kv.head_dim;
      const float* value = key + kv.kv_heads * kv.head_dim;
      // A head has only a few lines of each row, which no hardware prefetcher foresees.
      for (int i = 0; row + 2 < qkv.rows && i < kv.head_dim; i += kPanel) {
        __builtin_prefetch(key + 2 * qkv.stride + i);
        __builtin_prefetch(value + 2 * qkv.stride + i);
      }
      float rotated[kMaxHeadDim], normed[kMaxHeadDim];
      transform_head(transform, transform.attention.key_norm.get(), 1.f, key, kv.head_dim, row, rotated);
      if (const Norm* norm = transform.attention.value_norm.get()) {
        kernels_.rms_norm(value, norm->weight.data(), norm->epsilon, kv.head_dim, normed);
        value = normed;
      }
      const int page = plan.pages(planned.segment, layer, kv_head)[planned.slot / kPageTokens];
      kv_kernels(kv.format).write_kv(kv, kv_head, page, planned.slot % kPageTokens, rotated, value);
    }
  });
}

// Adds the summaries that a retrieval lacks.
void Device::summarize(const AttentionPlan& plan, const BlockChooser& chooser, int layer) {
  const Retrieval& retrieval = chooser.retrieval;
  if (retrieval.summary_pages.empty()) return;
  const KvLayer kv = plan.cache->layer(layer);
  pool_.for_each(kv.kv_heads, [&](int kv_head, int) {
    const int32_t* pages = plan.pages(chooser.segment, layer, kv_head);
    for (int block = retrieval.summarized; block < retrieval.end_block; ++block)
      kv_kernels(kv.format).summarize(kv, kv_head, pages[block], retrieval.summary_pages[block / kPageTokens],
                                      block % kPageTokens);
  });
}

// Scores the blocks for one query from their summaries, or has the attention kernel record the mass on each.
void Device::score_blocks(BlockChooser& chooser, int row, int head, AttentionArgs& args, int q) {
  Query& query = args.queries[q];
  float* scores = chooser.scores(row, head);
  if (!scores) return;
  const Retrieval& retrieval = chooser.retrieval;
  if (retrieval.summary_pages.empty()) {
    query.mass = scores;
    query.mass_blocks = retrieval.end_block;
    return;
  }
  for (int block = 0; block < retrieval.end_block; block += kPageTokens)
    kv_kernels(args.layer.format)
        .score_summaries(args, q, retrieval.summary_pages[block / kPageTokens], scores + block);
}

// Fills in all of a task's arguments but its scratch memory.
void Device::prepare_attention(Matrix& qkv, AttentionPlan& plan, int layer, const HeadTransform& transform,
                               Matrix& output, const AttentionPlan::Task& task, AttentionArgs& args) {
  const KvLayer kv = plan.cache->layer(layer);
  const int group = plan.heads / kv.kv_heads;
  const Attention& attention = transform.attention;
  BlockChooser* chooser = transform.retrieves ? plan.chooser(plan.rows[task.first_query / group].segment) : nullptr;
  args.layer = kv;
  args.kv_head = task.kv_head;
  int first_slot = plan.max_length;
  for (int q = 0; q < task.query_count; ++q) {
    const int row = (task.first_query + q) / group;
    const int head = task.kv_head * group + (task.first_query + q) % group, column = head * kv.head_dim;
    const float scale = attention.scale * (attention.rope ? attention.rope->query_scale(plan.positions[row]) : 1);
    transform_head(transform, attention.query_norm.get(), scale, qkv.row(row) + column, kv.head_dim, row,
                   args.vectors[q]);
    args.queries[q] = {output.row(row) + column, plan.visible(plan.rows[row], attention.is_causal),
                       attention.sinks.empty() ? nullptr : &attention.sinks[head]};
    first_slot = std::min(first_slot, plan.rows[row].first);
    kv_kernels(kv.format).prepare_query(args, q);
    if (chooser) score_blocks(*chooser, row, head, args, q);
  }
  const AttentionPlan::Row& last = plan.rows[(task.first_query + task.query_count - 1) / group];
  args.pages = plan.pages(last.segment, layer, task.kv_head);
  args.first_slot = first_slot / kPageTokens * kPageTokens;
  args.slots = std::max(last.slot + 1, plan.visible(last, attention.is_causal).prefix);
  args.query_count = task.query_count;
}

void Device::run_attention(Matrix& qkv, AttentionPlan& plan, int layer, const HeadTransform& transform,
                           Matrix& output) {
  const int tasks = int(plan.tasks.size()), columns = round_up(plan.cache->head_dim, kStrip);
  const size_t scratch = attention_scratch(plan.max_length);
  const KvKernels& stages = kv_kernels(plan.cache->format);
  reserve_floats(scratch);
  output.allocate();
  if (plan.splits == 1) {
    pool_.for_each(tasks, [&](int task, int thread) {
      AttentionArgs args;
      args.scores = workspaces_[thread].floats.reserve<float>(scratch);
      prepare_attention(qkv, plan, layer, transform, output, plan.tasks[task], args);
      stages.score_slots(args, args.first_slot, args.slots);
      for (int q = 0; q < args.query_count; ++q) stages.weigh_query(args, q);
      stages.mix_columns(args, 0, columns);
    });
    return;
  }
  // There are fewer tasks than threads, so each task borrows one thread's scratch memory.
  std::vector<AttentionArgs> all_args(tasks);
  pool_.for_each(tasks, [&](int task, int) {
    all_args[task].scores = workspaces_[task].floats.reserve<float>(scratch);
    prepare_attention(qkv, plan, layer, transform, output, plan.tasks[task], all_args[task]);
  });
  pool_.for_each(tasks * plan.splits, [&](int index, int) {
    const AttentionArgs& args = all_args[index % tasks];
    const int slots = round_up(ceil_div(args.slots - args.first_slot, plan.splits), 2 * kPageTokens);
    const int first = args.first_slot + index / tasks * slots;
    stages.score_slots(args, first, std::min(first + slots, args.slots));
  });
  pool_.for_each(tasks * kMaxQueries, [&](int index, int) {
    if (index / tasks < all_args[index % tasks].query_count) stages.weigh_query(all_args[index % tasks], index / tasks);
  });
  const int width = round_up(ceil_div(columns, plan.splits), kStrip);
  pool_.for_each(tasks * ceil_div(columns, width), [&](int index, int) {
    const int first = index / tasks * width;
    stages.mix_columns(all_args[index % tasks], first, std::min(first + width, columns));
  });
}

MatrixPtr Device::delta_rule(MatrixPtr input, PlanPtr plan, int layer, std::shared_ptr<DeltaNet> net,
                             std::shared_ptr<States> states) {
  const KvCache& cache = *plan->cache;
  const DeltaNetWeights weights = net->weights();
  require(cache.holds_inputs && cache.head_dim == net->input_width() && input->columns == cache.head_dim,
          "the input and the cache must be as wide as the delta net's inputs");
  require(size_t(input->rows) == plan->rows.size(), "the input's rows differ from the plan's");
  require(states->heads == weights.value_heads && states->key_dim == weights.key_dim &&
              states->value_dim == weights.value_dim,
          "the states' shape differs from the delta net's");
  require_index(layer, std::min(cache.layers, states->layers), "layer");
  size_t scratch = 0;
  for (const DeltaWalk& walk : plan->walks) {
    require_index(walk.recurrence.source + int64_t{1}, states->count + 1, "state");
    for (const Recurrence::Save& save : walk.recurrence.saves)
      require_index(save.state + int64_t{1}, states->count + 1, "state");
    const size_t buffer_floats = size_t(walk.buffers) * weights.key_dim * kStrip;
    scratch = std::max(scratch, walk.steps.size() * delta_token_floats(weights) + buffer_floats);
  }
  auto output = std::make_shared<Matrix>(input->rows, weights.value_heads * weights.value_dim);
  const KvLayer inputs = cache.layer(layer);
  const size_t stride = input_stride(cache.head_dim);
  by_row(output, [=, this](int row) {
    const AttentionPlan::Row& planned = plan->rows[row];
    const size_t page = plan->pages(planned.segment, layer, 0)[planned.slot / kPageTokens];
    const size_t element = (page * kPageTokens + planned.slot % kPageTokens) * stride;
    kernels_.write_inputs(input->row(row), input->columns, inputs.format,
                          inputs.data + element * element_bytes(inputs.format));
    std::fill(output->row(row) + output->columns, output->row(row) + output->stride, 0.f);
  });
  enqueue([=, this] {
    reserve_floats(scratch);
    pool_.for_each(int(plan->walks.size()) * weights.value_heads, [&](int task, int thread) {
      const DeltaWalk& walk = plan->walks[task / weights.value_heads];
      const int head = task % weights.value_heads;
      kernels_.delta_rule({net->weights(), head, inputs.data, inputs.format, stride, walk.steps.data(),
                           int(walk.steps.size()), states->of_head(layer, head), states->stride(),
                           walk.recurrence.source, workspaces_[thread].floats.reserve<float>(scratch), output->row(0),
                           output->stride});
    });
  });
  return output;
}

std::vector<int32_t> Device::chosen_blocks(AttentionPlan& plan, int segment, int layer) {
  const BlockChooser* chooser = plan.chooser(segment);
  require(chooser, "the segment asked for no blocks");
  require_index(layer, plan.cache->layers, "layer");
  const auto lock = drain();
  return {chooser->chosen(layer).begin(), chooser->chosen(layer).end()};
}

void Device::copy_slots(std::shared_ptr<KvCache> cache, std::vector<int32_t> sources, std::vector<int32_t> targets) {
  require(sources.size() == targets.size(), "every source slot needs one target");
  for (int slot : sources) require_index(slot, cache->pages * kPageTokens, "slot");
  for (int slot : targets) require_index(slot, cache->pages * kPageTokens, "slot");
  enqueue([=, this] {
    pool_.for_each(cache->layers, [&](int layer, int) {
      for (size_t i = 0; i < sources.size(); ++i) {
        if (sources[i] != targets[i]) cache->copy_slot(layer, sources[i], targets[i]);
      }
    });
  });
}

}  // namespace paceline
