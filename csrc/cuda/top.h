// Selection by keeping each column's largest scores.
#pragma once

#include "cuda/operations.h"

namespace cpfast::cuda {

// Scores to select from. They may be the lists that the parts of a split have kept, and then
// `counts` says how many observed scores those stand for.
struct Candidates {
  Source source;
  const int64_t* counts;  // [parts, cols], or null
  int64_t parts;
};

// For `top_split`, reduces each part to a list in the workspace. For `top`, passes `source` on.
Candidates shortlist(const Source& source, const Job& job);

void select_top(const SelectArgs& args, const Job& job);

}  // namespace cpfast::cuda
