// Selection of any rank, a byte of the key at a time.
#pragma once

#include "cuda/operations.h"

namespace cpfast::cuda {

// Several ranks of each pool, in place of pooled.rank. Then pooled.values is [rank_count, pools].
struct RadixArgs {
  SelectPooledArgs pooled;
  int rank_count;
  Rank ranks[kMaxRanks];
};

void select_radix(const RadixArgs& args, const Job& job);

}  // namespace cpfast::cuda
