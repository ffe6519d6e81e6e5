// The Python bindings; their types are in backends/cpu/_kernels.pyi.
#include "arguments.h"
#include "dispatch.h"
#include "growth.h"

using namespace nb::literals;
using namespace paceline;

namespace {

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
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("sigmoid", Activation::sigmoid);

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

  nb::class_<Handle<Shortlist>>(module, "Shortlist")
      .def("__init__",
           [](Handle<Shortlist>* self, Handle<Weight>& weight) {
             new (self) Handle<Shortlist>{std::make_shared<Shortlist>(weight.value)};
           })
      .def("keep", [](Handle<Shortlist>& self, Ints first_outputs, int count) {
        self.value->keep(narrowed(span_of(first_outputs)), count);
      });

  nb::class_<Handle<DeltaNet>>(module, "DeltaNet")
      .def("__init__", [](Handle<DeltaNet>* self, int key_heads, int value_heads, int key_dim, int value_dim,
                          Input<float, 1> conv, Input<float, 1> decay_rates, Input<float, 1> decay_biases) {
        new (self) Handle<DeltaNet>{std::make_shared<DeltaNet>(
            key_heads, value_heads, key_dim, value_dim, span_of(conv), span_of(decay_rates), span_of(decay_biases))};
      });

  nb::class_<Handle<States>>(module, "States")
      .def("__init__",
           [](Handle<States>* self, int layers, int heads, int key_dim, int value_dim, int count) {
             new (self) Handle<States>{std::make_shared<States>(layers, heads, key_dim, value_dim, count)};
           })
      .def_static("state_bytes", &States::state_bytes)
      .def(
          "bytes",
          [](Handle<States>& self) {
            const States& states = *self.value;
            return nb::ndarray<nb::numpy, uint8_t>(states.data(),
                                                   {size_t(states.count), states.stride() * sizeof(float)});
          },
          nb::rv_policy::reference_internal);

  nb::class_<Handle<Norm>>(module, "Norm")
      .def("__init__", [](Handle<Norm>* self, Input<float, 1> weight, float epsilon) {
        new (self) Handle<Norm>{std::make_shared<Norm>(Norm{{weight.data(), weight.data() + weight.size()}, epsilon})};
      });

  nb::class_<Handle<KvCache>>(module, "KvCache")
      .def("__init__",
           [](Handle<KvCache>* self, int layers, int kv_heads, int head_dim, int pages, Format format,
              bool holds_inputs) {
             new (self)
                 Handle<KvCache>{std::make_shared<KvCache>(layers, kv_heads, head_dim, pages, format, holds_inputs)};
           })
      .def_static("page_bytes", &KvCache::page_bytes)
      .def_prop_ro("holds_inputs", [](const Handle<KvCache>& self) { return self.value->holds_inputs; })
      .def(
          "bytes",
          [](Handle<KvCache>& self) {
            const KvCache& cache = *self.value;
            return nb::ndarray<nb::numpy, uint8_t>(cache.layer(0).data, {size_t(cache.layers), size_t(cache.pages),
                                                                         size_t(cache.kv_heads), cache.head_bytes()});
          },
          nb::rv_policy::reference_internal);
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Handle<Rope>>(module, "Rope")
      .def("__init__", [](Handle<Rope>* self, std::vector<float> frequencies, float scale, float query_growth,
                          int query_interval) {
        new (self) Handle<Rope>{std::make_shared<Rope>(std::move(frequencies), scale, query_growth, query_interval)};
      });

  nb::class_<Attention>(module, "Attention")
      .def(
          "__init__",
          [](Attention* self, float scale, Handle<Rope>* rope, Handle<Norm>* query_norm, Handle<Norm>* key_norm,
             Handle<Norm>* value_norm, bool is_causal) {
            new (self)
                Attention{scale, or_null(rope), or_null(query_norm), or_null(key_norm), or_null(value_norm), is_causal};
          },
          "scale"_a, "rope"_a.none(), "query_norm"_a.none(), "key_norm"_a.none(), "value_norm"_a.none(), "is_causal"_a);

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
      .def("set_recurrences",
           [](Segments& self, const std::vector<std::vector<int32_t>>& recurrences) {
             for (size_t index = 0; index < recurrences.size(); ++index)
               self.all.at(index).recurrence = Recurrence(recurrences[index]);
           })
      .def("retrieve", [](Segments& self, size_t index, int first_block, int end_block, int count, int chain_rows,
                          Reduction reduction, std::vector<int32_t> summary_pages, int summarized, int lookahead) {
        self.all.at(index).retrieval = {first_block, end_block, count, chain_rows, reduction, std::move(summary_pages),
                                        summarized,  lookahead};
      });

  nb::class_<Handle<AttentionPlan>>(module, "AttentionPlan");

  nb::class_<Samplers>(module, "Samplers")
      .def(nb::init<Input<double, 2>, const std::vector<int64_t>&, Samplers::Edits, Samplers::NoiseIds>());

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
      .def("take_columns", [](Device& self, MatrixHandle& input, int start,
                              int stop) { return MatrixHandle{self.take_columns(input.value, start, stop)}; })
      .def(
          "normalize",
          [](Device& self, MatrixHandle& input, Handle<Norm>& norm, MatrixHandle* residual) {
            return MatrixHandle{self.normalize(input.value, norm.value, or_null(residual))};
          },
          "input"_a, "norm"_a, "residual"_a.none())
      .def(
          "scale",
          [](Device& self, MatrixHandle& input, float factor, MatrixHandle* residual) {
            return MatrixHandle{self.scale(input.value, factor, or_null(residual))};
          },
          "input"_a, "factor"_a, "residual"_a.none())
      .def("soft_cap",
           [](Device& self, MatrixHandle& input, float cap) { return MatrixHandle{self.soft_cap(input.value, cap)}; })
      .def(
          "shortlisted_linear",
          [](Device& self, MatrixHandle& input, Handle<Shortlist>& shortlist, Handle<Norm>* norm) {
            return MatrixHandle{self.shortlisted_linear(input.value, *shortlist.value, or_null(norm))};
          },
          "input"_a, "shortlist"_a, "norm"_a.none())
      .def("delta_rule",
           [](Device& self, MatrixHandle& input, Handle<AttentionPlan>& plan, int layer, Handle<DeltaNet>& net,
              Handle<States>& states) {
             return MatrixHandle{self.delta_rule(input.value, plan.value, layer, net.value, states.value)};
           })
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
      .def("write_kv", [](Device& self, MatrixHandle& kv, Handle<AttentionPlan>& plan, int layer,
                          const Attention& attention) { self.write_kv(kv.value, plan.value, layer, attention); })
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

// A Program has the methods of a Device that a forward pass calls. They take and return the indices of values.
void bind_program(nb::module_& module) {
  using Frame = Program::Frame;
  using Optional = std::optional<size_t>;

  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def_rw("outputs", &Program::outputs)
      .def(
          "add_group",
          [](Program& self, Handle<KvCache>& cache, int heads, std::optional<int> sliding_window, bool is_windowed) {
            self.groups.push_back({cache.value, heads, sliding_window, is_windowed});
          },
          "cache"_a, "num_heads"_a, "sliding_window"_a.none(), "is_windowed"_a)
      .def("embed",
           [](Program& self, Handle<Weight> table) {
             return self.add([=](Frame& f) { return f.device.embed(table.value, f.token_ids); });
           })
      .def("join_columns",
           [](Program& self, std::vector<size_t> parts) {
             return self.add([=](Frame& f) {
               std::vector<MatrixPtr> matrices;
               for (size_t part : parts) matrices.push_back(f.at(part));
               return f.device.join_columns(std::move(matrices));
             });
           })
      .def("scatter_columns",
           [](Program& self, size_t input, Input<int32_t, 1> given, int width) {
             const std::vector<int32_t> columns(given.data(), given.data() + given.size());
             return self.add([=](Frame& f) { return f.device.scatter_columns(f.at(input), columns, width); });
           })
      .def("take_columns",
           [](Program& self, size_t input, int start, int stop) {
             return self.add([=](Frame& f) { return f.device.take_columns(f.at(input), start, stop); });
           })
      .def(
          "normalize",
          [](Program& self, size_t input, Handle<Norm> norm, Optional residual) {
            return self.add([=](Frame& f) { return f.device.normalize(f.at(input), norm.value, f.or_null(residual)); });
          },
          "input"_a, "norm"_a, "residual"_a.none())
      .def(
          "scale",
          [](Program& self, size_t input, float factor, Optional residual) {
            return self.add([=](Frame& f) { return f.device.scale(f.at(input), factor, f.or_null(residual)); });
          },
          "input"_a, "factor"_a, "residual"_a.none())
      .def("soft_cap",
           [](Program& self, size_t input, float cap) {
             return self.add([=](Frame& f) { return f.device.soft_cap(f.at(input), cap); });
           })
      .def(
          "shortlisted_linear",
          [](Program& self, size_t input, Handle<Shortlist> shortlist, Handle<Norm>* norm) {
            return self.add([=, norm = or_null(norm)](Frame& f) {
              return f.device.shortlisted_linear(f.at(input), *shortlist.value, norm);
            });
          },
          "input"_a, "shortlist"_a, "norm"_a.none())
      .def("delta_rule",
           [](Program& self, size_t input, size_t group, int layer, Handle<DeltaNet> net, Handle<States> states) {
             return self.add([=](Frame& f) {
               return f.device.delta_rule(f.at(input), f.plans.at(group), layer, net.value, states.value);
             });
           })
      .def(
          "linear",
          [](Program& self, size_t input, Handle<Weight> weight, Handle<Norm>* norm, Optional residual) {
            return self.add([=, norm = or_null(norm)](Frame& f) {
              return f.device.linear(f.at(input), weight.value, norm, f.or_null(residual));
            });
          },
          "input"_a, "weight"_a, "norm"_a.none(), "residual"_a.none())
      .def(
          "gate",
          [](Program& self, size_t gates, size_t ups, Activation activation, Optional residual) {
            return self.add(
                [=](Frame& f) { return f.device.gate(f.at(gates), f.at(ups), activation, f.or_null(residual)); });
          },
          "gates"_a, "ups"_a, "activation"_a, "residual"_a.none())
      .def("attend", [](Program& self, size_t qkv, size_t group, int layer, Attention attention) {
        return self.add([=](Frame& f) { return f.device.attend(f.at(qkv), f.plans.at(group), layer, attention); });
      });
}

// The arrays of a Growth are written in place, so they are never converted.
template <class Element>
std::span<Element> writable(nb::handle owner, const char* name) {
  return span_of(nb::cast<nb::ndarray<Element, nb::c_contig, nb::device::cpu>>(owner.attr(name), false));
}

void bind_growth(nb::module_& module) {
  using Rule = std::tuple<Input<double, 1>, Input<double, 1>, Input<double, 2>>;

  const auto grow_trees =
      [](Device& device, const Program& program, nb::handle trees, const std::vector<Input<int32_t, 3>>& tables,
         const std::vector<Input<int32_t, 3>>& window_tables, const std::vector<std::vector<int32_t>>& recurrences,
         const Samplers& samplers, Ints num_slots, Ints ends, int vocab,
         const std::vector<Handle<Matrix>>& root_outputs, int levels, int width, std::optional<Rule> given_rule) {
        const auto max_slots = nb::cast<Ints>(trees.attr("max_slots")),
                   max_depths = nb::cast<Ints>(trees.attr("max_depths"));
        const auto calibration = nb::cast<Input<double, 3>>(trees.attr("calibration"));
        Growth growth{nb::cast<Input<int64_t, 2>>(trees.attr("tokens")).shape(1),
                      writable<int64_t>(trees, "tokens"),
                      writable<int64_t>(trees, "parents"),
                      writable<int64_t>(trees, "depths"),
                      writable<int64_t>(trees, "slots"),
                      writable<double>(trees, "confidences"),
                      writable<double>(trees, "probs"),
                      writable<double>(trees, "floors"),
                      nb::cast<int>(trees.attr("num_seeds")),
                      nb::cast<int>(trees.attr("branches")),
                      writable<int64_t>(trees, "num_slots"),
                      span_of(max_slots),
                      span_of(max_depths),
                      span_of(calibration)};
        DraftTexts texts{{}, {}, {}, samplers.all, span_of(num_slots), span_of(ends), vocab};
        for (const auto& table : tables) texts.tables.push_back(span_of(table));
        for (const auto& table : window_tables) texts.window_tables.push_back(span_of(table));
        for (const auto& fields : recurrences) texts.recurrences.emplace_back(fields);
        std::optional<StopRule> rule;
        if (given_rule) {
          const auto& [row_costs, level_costs, child_probs] = *given_rule;
          rule = {span_of(row_costs), span_of(level_costs), span_of(child_probs), child_probs.shape(0)};
        }
        return without_gil([&] {
          return grow(device, program, growth, texts, unwrap(root_outputs), levels, width, rule ? &*rule : nullptr);
        });
      };
  module.def("grow", grow_trees, "device"_a, "program"_a, "growth"_a, "tables"_a, "window_tables"_a, "recurrences"_a,
             "samplers"_a, "num_slots"_a, "ends"_a, "vocab_size"_a, "root_outputs"_a, "levels"_a, "width"_a,
             "rule"_a.none());
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // an engine that a program never closes is no fault
  bind_tensors(module);
  bind_descriptions(module);
  bind_device(module);
  bind_program(module);
  bind_growth(module);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
}
