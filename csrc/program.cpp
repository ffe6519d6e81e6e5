#include "program.h"

namespace paceline {

size_t Program::add(Step step) {
  steps_.push_back(std::move(step));
  return first_input() + inputs + steps_.size() - 1;
}

std::vector<MatrixPtr> Program::run(Device& device, IndicesPtr token_ids, IndicesPtr logit_rows,
                                    const std::vector<PlanPtr>& given_plans,
                                    const std::vector<MatrixPtr>& given_inputs) const {
  require(given_plans.size() == plans && given_inputs.size() == inputs,
          "the pass was recorded with another number of plans or inputs");
  Values values{std::move(token_ids), std::move(logit_rows)};
  values.reserve(first_input() + inputs + steps_.size());
  values.insert(values.end(), given_plans.begin(), given_plans.end());
  values.insert(values.end(), given_inputs.begin(), given_inputs.end());
  for (const Step& step : steps_) values.push_back(step(device, values));
  std::vector<MatrixPtr> results;
  for (size_t index : outputs) results.push_back(std::static_pointer_cast<Matrix>(values[index]));
  return results;
}

}  // namespace paceline
