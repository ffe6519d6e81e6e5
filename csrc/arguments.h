// Turns Python's arrays and objects into the arguments of the native code, and its results back.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "require.h"

namespace nb = nanobind;

namespace paceline {

template <class Element, int kDimensions>
using Input = nb::ndarray<const Element, nb::ndim<kDimensions>, nb::c_contig, nb::device::cpu>;

inline int extent(size_t size) {
  require(size <= INT32_MAX, "the array is too large");
  return int(size);
}

using Ints = Input<int64_t, 1>;

template <class Array>
auto span_of(const Array& array) {
  return std::span(array.data(), array.size());
}

inline std::vector<int32_t> narrowed(std::span<const int64_t> values) {
  for (int64_t value : values) require(value >= INT32_MIN && value <= INT32_MAX, "an index needs more than 32 bits");
  return {values.begin(), values.end()};
}

template <class Element>
nb::ndarray<nb::numpy, Element> to_numpy(std::vector<Element> values, auto... extents) {
  values.reserve(1);  // numpy takes a null pointer to mean that there is no array
  auto owned = std::make_unique<std::vector<Element>>(std::move(values));
  nb::capsule owner(owned.get(), [](void* vector) noexcept { delete static_cast<std::vector<Element>*>(vector); });
  return {owned.release()->data(), {size_t(extents)...}, owner};
}

template <class Call>
auto without_gil(const Call& call) {
  const nb::gil_scoped_release release;
  return call();
}

// Copies the entries of a page table that a segment of this length reads.
inline std::vector<int32_t> used_entries(const Input<int32_t, 3>& table, int length) {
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
  using NoiseIds = std::map<size_t, Input<int32_t, 1>>;

  Samplers(Input<double, 2> settings, const std::vector<int64_t>& positions, Edits given_edits, NoiseIds given_ids)
      : edits(std::move(given_edits)), noise_ids(std::move(given_ids)) {
    require(settings.shape(0) == positions.size() && settings.shape(1) == Sampler::kRecordFields,
            "every request needs a whole record of settings");
    for (size_t index = 0; index < positions.size(); ++index) all.emplace_back(&settings(index, 0), positions[index]);
    for (const auto& [index, arrays] : edits) {
      all.at(index).bias = span_of(std::get<0>(arrays));
      all.at(index).marks = span_of(std::get<1>(arrays));
    }
    for (const auto& [index, ids] : noise_ids) all.at(index).noise_ids = span_of(ids);
  }

  const Edits edits;
  const NoiseIds noise_ids;
  std::vector<Sampler> all;
};

// A SampleBatch, with the arrays that it points into.
struct OwnedSampleBatch {
  using Masks = std::map<size_t, nb::bytes>;

  OwnedSampleBatch(const Samplers& samplers, Input<int64_t, 2> tokens, Input<int64_t, 2> parents, Ints rows,
                   Ints requests, Ints nodes, Masks given)
      : edits(samplers.edits),
        noise_ids(samplers.noise_ids),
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
  const Samplers::NoiseIds noise_ids;
  const Input<int64_t, 2> trees[2];
  const Ints per_row[3];
  const Masks masks;
  SampleBatch batch;
};

template <class Value>
std::shared_ptr<Value> or_null(const Handle<Value>* handle) {
  return handle ? handle->value() : nullptr;
}

template <class Value>
std::vector<std::shared_ptr<Value>> unwrap(const std::vector<Handle<Value>>& handles) {
  std::vector<std::shared_ptr<Value>> values;
  for (const Handle<Value>& handle : handles) values.push_back(handle.value());
  return values;
}

}  // namespace paceline
