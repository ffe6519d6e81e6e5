#pragma once

#include <algorithm>

namespace paceline {

// Calls visit(index) for each index below `count` that passes `test`, which must be cheap and have no branches.
template <class Test, class Visit>
void for_each_passing(int count, Test test, Visit visit) {
  constexpr int kRun = 16;  // indices that are ruled out together, by a loop that the compiler vectorizes
  for (int first = 0; first < count; first += kRun) {
    if (first + kRun <= count) {
      int passing = 0;
#pragma GCC unroll 1
      for (int i = 0; i < kRun; ++i) passing |= -int(test(first + i));
      if (!passing) continue;
    }
    for (int index = first; index < std::min(first + kRun, count); ++index) {
      if (test(index)) visit(index);
    }
  }
}

}  // namespace paceline
