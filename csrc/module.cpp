// The Python bindings; their types are in backends/cpu/_kernels.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "device.h"
#include "dispatch.h"
#include "require.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace paceline;

namespace {

template <class Element, int kDimensions>
using Input = nb::ndarray<const Element, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

int extent(size_t size) {
  require(size <= INT32_MAX, "the array is too large");
  return int(size);
}

using Ints = Input<int64_t, 1>;

template <class Array>
auto span_of(const Array& array) {
  return std::span(array.data(), array.size());
}

std::vector<int32_t> narrowed(std::span<const int64_t> values) {
  for (int64_t value : values) require(value >= INT32_MIN && value <= INT32_MAX, "an index needs more than 32 bits");
  return {values.begin(), values.end()};
}

template <class Element>
nb::ndarray<nb::numpy, Element> to_numpy(std::vector<Element> values, size_t rows, size_t columns) {
  values.reserve(1);  // numpy takes a null pointer to mean that there is no array
  auto owned = std::make_unique<std::vector<Element>>(std::move(values));
  nb::capsule owner(owned.get(), [](void* vector) noexcept { delete static_cast<std::vector<Element>*>(vector); });
  return {owned.release()->data(), {rows, columns}, owner};
}

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

// Copies the entries of a page table that a segment of this length reads.
std::vector<int32_t> used_entries(const Input<int32_t, 3>& table, int length) {
  const size_t width = table.shape(2);
  const size_t used = std::min<size_t>(width, (size_t(std::max(length, 0)) + kPageTokens - 1) / kPageTokens);
  std::vector<int32_t> entries;
  for (size_t row = 0; row < table.shape(0) * table.shape(1); ++row)
    entries.insert(entries.end(), table.data() + row * width, table.data() + row * width + used);
  return entries;
}

// The fields of SegmentBatch in backends/segments.py that attention needs, a segment at a time.
struct Segments {
  Segments(Ints positions, Ints num_rows, Ints lengths, Ints tree_sizes, Input<int64_t, 2> parents,
           const std::vector<Input<int32_t, 3>>& tables) {
    for (size_t size : {num_rows.size(), lengths.size(), tree_sizes.size(), parents.shape(0)})
      require(size == tables.size(), "every segment needs an entry in each array");
    auto positions_left = span_of(positions);
    const std::vector<int32_t> narrow_lengths = narrowed(span_of(lengths));
    for (size_t index = 0; index < tables.size(); ++index) {
      require_index(num_rows(index), positions_left.size() + 1, "number of rows");
      require_index(tree_sizes(index), parents.shape(1) + 1, "tree size");
      all.push_back({narrowed(positions_left.first(num_rows(index))),
                     narrow_lengths[index],
                     narrowed(span_of(parents).subspan(index * parents.shape(1), tree_sizes(index))),
                     used_entries(tables[index], narrow_lengths[index]),
                     extent(tables[index].shape(0)),
                     extent(tables[index].shape(1)),
                     {},
                     {}});
      positions_left = positions_left.subspan(num_rows(index));
    }
  }

  std::vector<Segment> all;
};

// The samplers of a batch. It keeps alive the arrays that they point into.
struct Samplers {
  using Edits = std::map<size_t, std::tuple<Input<float, 1>, Input<int32_t, 1>>>;

  Samplers(Input<double, 2> settings, const std::vector<int64_t>& positions, Edits given) : edits(std::move(given)) {
    require(settings.shape(0) == positions.size() && settings.shape(1) == Sampler::kRecordFields,
            "every request needs a whole record of settings");
    for (size_t index = 0; index < positions.size(); ++index) all.emplace_back(&settings(index, 0), positions[index]);
    for (const auto& [index, arrays] : edits) {
      all.at(index).bias = span_of(std::get<0>(arrays));
      all.at(index).marks = span_of(std::get<1>(arrays));
    }
  }

  const Edits edits;
  std::vector<Sampler> all;
};

// A SampleBatch, with the arrays that it points into.
struct OwnedSampleBatch {
  using Masks = std::map<size_t, nb::bytes>;

  OwnedSampleBatch(const Samplers& samplers, Input<int64_t, 2> tokens, Input<int64_t, 2> parents, Ints rows,
                   Ints requests, Ints nodes, Masks given)
      : edits(samplers.edits),
        trees{tokens, parents},
        per_row{rows, requests, nodes},
        masks(std::move(given)),
        batch{samplers.all,  tokens.shape(1),   span_of(tokens), span_of(parents),
              span_of(rows), span_of(requests), span_of(nodes),  {}} {
    batch.masks.resize(rows.size());
    for (const auto& [index, mask] : masks)
      batch.masks.at(index) = {static_cast<const uint8_t*>(mask.data()), mask.size()};
  }

  const Samplers::Edits edits;
  const Input<int64_t, 2> trees[2];
  const Ints per_row[3];
  const Masks masks;
  SampleBatch batch;
};

// nanobind's own shared_ptr keeps the Python object alive, and would take the GIL to let go of it in the middle
// of a queued pass. These handles share only the C++ object.
template <class Value>
struct Handle {
  std::shared_ptr<Value> value;
};

template <class Value>
std::shared_ptr<Value> or_null(const Handle<Value>* handle) {
  return handle ? handle->value : nullptr;
}

std::vector<MatrixPtr> unwrap(const std::vector<Handle<Matrix>>& handles) {
  std::vector<MatrixPtr> matrices;
  for (const Handle<Matrix>& handle : handles) matrices.push_back(handle.value);
  return matrices;
}

void bind_tensors(nb::module_& module) {
  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8)
      .value("q4_0", Format::q4_0)
      .value("q5_0", Format::q5_0)
      .value("q8_0", Format::q8_0)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("iq4_nl", Format::iq4_nl)
      .value("iq4_xs", Format::iq4_xs)
      .value("w4_g32", Format::w4_g32)
      .value("w4_g128", Format::w4_g128)
      .value("w8_g32", Format::w8_g32)
      .value("w8_g128", Format::w8_g128);

  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh);

  nb::class_<Handle<Matrix>>(module, "Matrix")
      .def("__init__",
           [](Handle<Matrix>* self, Input<float, 2> values) {
             new (self) Handle<Matrix>{Device::upload(values.data(), extent(values.shape(0)), extent(values.shape(1)))};
           })
      .def_prop_ro("rows", [](const Handle<Matrix>& self) { return self.value->rows; });

  nb::class_<Handle<Weight>>(module, "Weight")
      .def("__init__",
           [](Handle<Weight>* self, int outputs, int inputs, Format format, Activation activation,
              std::vector<int32_t> columns) {
             new (self)
                 Handle<Weight>{std::make_shared<Weight>(outputs, inputs, format, activation, std::move(columns))};
           })
      .def_static("bytes_for", &Weight::bytes_for)
      .def("set_bias",
           [](Handle<Weight>& self, Input<float, 1> bias) { self.value->set_bias({bias.data(), bias.size()}); });

  nb::class_<Handle<Norm>>(module, "Norm")
      .def("__init__", [](Handle<Norm>* self, Input<float, 1> weight, float epsilon) {
        new (self) Handle<Norm>{std::make_shared<Norm>(Norm{{weight.data(), weight.data() + weight.size()}, epsilon})};
      });

  nb::class_<Handle<KvCache>>(module, "KvCache")
      .def("__init__",
           [](Handle<KvCache>* self, int layers, int kv_heads, int head_dim, int pages, Format format) {
             new (self) Handle<KvCache>{std::make_shared<KvCache>(layers, kv_heads, head_dim, pages, format)};
           })
      .def_static("page_bytes", &KvCache::page_bytes)
      .def(
          "bytes",
          [](Handle<KvCache>& self) {
            const KvCache& cache = *self.value;
            return nb::ndarray<nb::numpy, uint8_t>(cache.layer(0).data,
                                                   {size_t(cache.layers), size_t(cache.pages), size_t(cache.kv_heads),
                                                    head_page_bytes(cache.format, cache.head_dim)});
          },
          nb::rv_policy::reference_internal);
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Handle<Rope>>(module, "Rope")
      .def("__init__", [](Handle<Rope>* self, std::vector<float> frequencies, float scale) {
        new (self) Handle<Rope>{std::make_shared<Rope>(std::move(frequencies), scale)};
      });

  nb::class_<Attention>(module, "Attention")
      .def(
          "__init__",
          [](Attention* self, float scale, Handle<Rope>* rope, Handle<Norm>* query_norm, Handle<Norm>* key_norm) {
            new (self) Attention{scale, or_null(rope), or_null(query_norm), or_null(key_norm)};
          },
          "scale"_a, "rope"_a.none(), "query_norm"_a.none(), "key_norm"_a.none());

  nb::enum_<Reduction>(module, "Reduction")
      .value("mean", Reduction::mean)
      .value("max", Reduction::max)
      .value("last", Reduction::last);

  nb::class_<Segments>(module, "Segments")
      .def(nb::init<Ints, Ints, Ints, Ints, Input<int64_t, 2>, const std::vector<Input<int32_t, 3>>&>())
      .def("set_source_layers",
           [](Segments& self, size_t index, Input<int32_t, 3> source_layers) {
             self.all.at(index).source_layers = used_entries(source_layers, self.all.at(index).length);
           })
      .def("retrieve", [](Segments& self, size_t index, int first_block, int end_block, int count, int chain_rows,
                          Reduction reduction, std::vector<int32_t> summary_pages, int summarized, int lookahead) {
        self.all.at(index).retrieval = {first_block, end_block, count, chain_rows, reduction, std::move(summary_pages),
                                        summarized,  lookahead};
      });

  nb::class_<Handle<AttentionPlan>>(module, "AttentionPlan");

  nb::class_<Samplers>(module, "Samplers")
      .def(nb::init<Input<double, 2>, const std::vector<int64_t>&, Samplers::Edits>());

  nb::class_<OwnedSampleBatch>(module, "SampleBatch")
      .def(
          nb::init<const Samplers&, Input<int64_t, 2>, Input<int64_t, 2>, Ints, Ints, Ints, OwnedSampleBatch::Masks>());
}

void bind_device(nb::module_& module) {
  using Release = nb::call_guard<nb::gil_scoped_release>;
  using MatrixHandle = Handle<Matrix>;

  nb::class_<Device>(module, "Device")
      .def(nb::init<int, const std::string&>())
      .def_prop_ro("instruction_set", &Device::instruction_set)
      .def("synchronize", &Device::synchronize, Release())
      .def("pack",
           [](Device& self, Handle<Weight>& weight, int first_output, Input<uint8_t, 2> rows, Format format) {
             require(rows.shape(1) % element_bytes(format) == 0, "the rows do not hold whole elements");
             const int columns = extent(rows.shape(1) / element_bytes(format));
             const nb::gil_scoped_release release;
             self.pack(*weight.value, first_output, rows.data(), extent(rows.shape(0)), columns, format);
           })
      .def("pack_coded",
           [](Device& self, Handle<Weight>& weight, int first_output, Input<uint8_t, 2> rows) {
             const nb::gil_scoped_release release;
             self.pack_coded(*weight.value, first_output, rows.data(), extent(rows.shape(0)), rows.shape(1));
           })
      .def(
          "plan",
          [](Device& self, Handle<KvCache>& cache, const Segments& segments, int heads,
             std::optional<int> sliding_window) {
            return Handle<AttentionPlan>{
                std::make_shared<AttentionPlan>(cache.value, heads, sliding_window, segments.all, self.threads())};
          },
          "cache"_a, "segments"_a, "num_heads"_a, "sliding_window"_a.none())
      .def("embed", [](Device& self, Handle<Weight>& table,
                       Ints token_ids) { return MatrixHandle{self.embed(table.value, narrowed(span_of(token_ids)))}; })
      .def("take_rows", [](Device& self, MatrixHandle& input,
                           Ints rows) { return MatrixHandle{self.take_rows(input.value, narrowed(span_of(rows)))}; })
      .def("stack_rows",
           [](Device& self, const std::vector<MatrixHandle>& parts) {
             return MatrixHandle{self.stack_rows(unwrap(parts))};
           })
      .def("join_columns",
           [](Device& self, const std::vector<MatrixHandle>& parts) {
             return MatrixHandle{self.join_columns(unwrap(parts))};
           })
      .def("scatter_columns",
           [](Device& self, MatrixHandle& input, Input<int32_t, 1> columns, int width) {
             return MatrixHandle{
                 self.scatter_columns(input.value, {columns.data(), columns.data() + columns.size()}, width)};
           })
      .def("normalize", [](Device& self, MatrixHandle& input,
                           Handle<Norm>& norm) { return MatrixHandle{self.normalize(input.value, norm.value)}; })
      .def(
          "linear",
          [](Device& self, MatrixHandle& input, Handle<Weight>& weight, Handle<Norm>* norm, MatrixHandle* residual) {
            return MatrixHandle{self.linear(input.value, weight.value, or_null(norm), or_null(residual))};
          },
          "input"_a, "weight"_a, "norm"_a.none(), "residual"_a.none())
      .def(
          "gate",
          [](Device& self, MatrixHandle& gates, MatrixHandle& ups, Activation activation, MatrixHandle* residual) {
            return MatrixHandle{self.gate(gates.value, ups.value, activation, or_null(residual))};
          },
          "gates"_a, "ups"_a, "activation"_a, "residual"_a.none())
      .def("attend",
           [](Device& self, MatrixHandle& qkv, Handle<AttentionPlan>& plan, int layer, const Attention& attention) {
             return MatrixHandle{self.attend(qkv.value, plan.value, layer, attention)};
           })
      .def("copy_slots",
           [](Device& self, Handle<KvCache>& cache, Input<int64_t, 2> sources, Input<int64_t, 2> targets) {
             self.copy_slots(cache.value, narrowed(span_of(sources)), narrowed(span_of(targets)));
           })
      .def(
          "chosen_blocks",
          [](Device& self, Handle<AttentionPlan>& plan, int segment, int layer) {
            return self.chosen_blocks(*plan.value, segment, layer);
          },
          Release())
      .def("download",
           [](Device& self, MatrixHandle& matrix) {
             return to_numpy(without_gil([&] { return self.download(*matrix.value); }), matrix.value->rows,
                             matrix.value->columns);
           })
      .def("sample",
           [](Device& self, MatrixHandle& logits, int vocab, const OwnedSampleBatch& owned, int count, double spread) {
             auto rankings = without_gil([&] { return self.sample(*logits.value, vocab, owned.batch, count, spread); });
             const size_t rows = owned.batch.rows.size();
             return nb::make_tuple(to_numpy(std::move(rankings.tokens), rows, count),
                                   to_numpy(std::move(rankings.shares), rows, count));
           })
      .def("follow", [](Device& self, MatrixHandle& logits, int vocab, const OwnedSampleBatch& owned, int max_depth) {
        auto verified = without_gil([&] { return self.follow(*logits.value, vocab, owned.batch, max_depth); });
        const size_t requests = owned.batch.samplers.size();
        return nb::make_tuple(to_numpy(std::move(verified.tokens), requests, max_depth + 1),
                              to_numpy(std::move(verified.paths), requests, max_depth));
      });
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // an engine that a program never closes is no fault
  bind_tensors(module);
  bind_descriptions(module);
  bind_device(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}
