// Records a model's forward pass as a list of a Device's operations, so that it can run again with no interpreter.
//
// A model is recorded by calling it on placeholders. An operation that is given a placeholder adds itself to that
// placeholder's program, and returns another. So one binding serves both to run an operation and to record it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

#include "device.h"
#include "require.h"

namespace paceline {

class Program {
 public:
  // One run's values: the token ids, the logit rows, the plans, the inputs, and then the result of each step.
  using Values = std::vector<std::shared_ptr<void>>;
  using Step = std::function<MatrixPtr(Device&, const Values&)>;
  static constexpr size_t kTokenIds = 0, kLogitRows = 1, kFirstPlan = 2;

  Program(size_t plans, size_t inputs) : plans(plans), inputs(inputs) {}

  size_t first_input() const { return kFirstPlan + plans; }
  // Returns the index of the step's value.
  size_t add(Step step);
  // Queues the pass, and returns the values that `outputs` names.
  std::vector<MatrixPtr> run(Device& device, IndicesPtr token_ids, IndicesPtr logit_rows,
                             const std::vector<PlanPtr>& given_plans, const std::vector<MatrixPtr>& given_inputs) const;

  const size_t plans, inputs;
  std::vector<size_t> outputs;

 private:
  std::vector<Step> steps_;
};

// What Python holds: a native object, or a placeholder for one of a program's values. nanobind's own shared_ptr would
// keep the Python object alive, and take the GIL to let go of it in the middle of a queued pass.
template <class Value>
class Handle {
 public:
  Handle(std::shared_ptr<Value> value) : value_(std::move(value)) {}
  Handle(std::shared_ptr<Program> program, size_t index) : program(std::move(program)), index(index) {}

  const std::shared_ptr<Value>& value() const {
    require(!program, "a recorded pass cannot read its own values; run it without recording");
    return value_;
  }

  std::shared_ptr<Program> program;  // null unless this is a placeholder
  size_t index = 0;

 private:
  std::shared_ptr<Value> value_;
};

// One argument of an operation, which Python gives as `Given`. If that is a placeholder, the constructor sets
// `program`.
template <class Value>
class Operand {
 public:
  using Given = Value;

  Operand(Given value, std::shared_ptr<Program>&) : value_(std::move(value)) {}
  const Value& in(const Program::Values&) const { return value_; }

 private:
  Value value_;
};

template <class Value>
class Operand<std::shared_ptr<Value>> {
 public:
  using Given = const Handle<Value>*;  // null for None

  Operand(Given handle, std::shared_ptr<Program>& program) {
    if (handle && handle->program) {
      require(!program || program == handle->program, "the placeholders belong to different programs");
      program = handle->program;
      index_ = handle->index;
    } else if (handle) {
      constant_ = handle->value();
    }
  }

  std::shared_ptr<Value> in(const Program::Values& values) const {
    return index_ ? std::static_pointer_cast<Value>(values[*index_]) : constant_;
  }

 private:
  std::shared_ptr<Value> constant_;
  std::optional<size_t> index_;
};

template <>
class Operand<std::vector<MatrixPtr>> {
 public:
  using Given = const std::vector<Handle<Matrix>>&;

  Operand(Given handles, std::shared_ptr<Program>& program) {
    for (const Handle<Matrix>& handle : handles) parts_.emplace_back(&handle, program);
  }

  std::vector<MatrixPtr> in(const Program::Values& values) const {
    std::vector<MatrixPtr> matrices;
    for (const auto& part : parts_) matrices.push_back(part.in(values));
    return matrices;
  }

 private:
  std::vector<Operand<MatrixPtr>> parts_;
};

// Turns an operation of Device into a function of handles, which records it if any of them is a placeholder.
template <class Result, class... Arguments>
auto recordable(Result (Device::*operation)(Arguments...)) {
  return [operation](Device& caller, typename Operand<Arguments>::Given... given) {
    std::shared_ptr<Program> program;
    const auto step = [operation, ... operands = Operand<Arguments>(given, program)](
                          Device& device, const Program::Values& values) -> MatrixPtr {
      if constexpr (std::is_void_v<Result>) {
        (device.*operation)(operands.in(values)...);
        return nullptr;
      } else {
        return (device.*operation)(operands.in(values)...);
      }
    };
    auto result = program ? Handle<Matrix>(program, program->add(step)) : Handle<Matrix>(step(caller, {}));
    if constexpr (!std::is_void_v<Result>) return result;
  };
}

}  // namespace paceline
