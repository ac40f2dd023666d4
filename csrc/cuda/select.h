// The algorithms that select from columns alone. Those for any pool are in window.h.
#pragma once

#include "cuda/operations.h"

namespace cpfast::cuda {

void select_bisect(const SelectArgs& args, const Job& job);
void select_top(const SelectArgs& args, const Job& job);

// For a source that LeanReader serves.
void select_lean_top(const SelectArgs& args, const Job& job);

}  // namespace cpfast::cuda
