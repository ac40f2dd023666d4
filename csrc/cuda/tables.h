// The operations of core/tables.h on the current CUDA device, under the rules of operations.h.
#pragma once

#include "core/tables.h"

namespace cpfast::cuda {

void run(const SortArgs& args, void* stream);
void run(const LookUpArgs& args, void* stream);
void run(const CrpsArgs& args, void* stream);

// The most rows of a source to sort, and of a table for the CRPS, that fit in shared memory.
int64_t longest_sort(DType compute);
int64_t longest_crps(DType compute);

}  // namespace cpfast::cuda
