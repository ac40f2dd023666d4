// Ranks in exact integer arithmetic.
#pragma once

#include "core/keys.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

CPFAST_INLINE int64_t rank_among(const Rank& rank, int64_t count) {
  const uint64_t size = count + rank.extra;
  const uint64_t numerator = rank.numerator;
  const uint64_t denominator = rank.denominator;
  if ((size | numerator) >> 31 == 0) {
    return rank.base + static_cast<int64_t>((size * numerator + denominator - 1) / denominator);
  }
  const __uint128_t product = static_cast<__uint128_t>(size) * numerator;
  return rank.base + static_cast<int64_t>((product + denominator - 1) / denominator);
}

// How many of a column's largest scores hold all the ranks asked for. A column with missing
// entries needs no more, because count - rank never falls as count grows.
CPFAST_INLINE int64_t depth_needed(const SelectArgs& args) {
  int64_t depth = 1;
  for (int i = 0; i < args.rank_count; ++i) {
    depth = greater(depth, args.source.rows + 1 - rank_among(args.ranks[i], args.source.rows));
  }
  return depth;
}

// The answer where no score has the rank: NaN with no observation, and +inf with too few.
template <class C>
CPFAST_INLINE C unreachable_value(int64_t count) {
  return count == 0 ? not_a_number<OneLane<C>>() : infinity<OneLane<C>>();
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
