// One order statistic of keys that lie side by side.
#pragma once

#include "cpu/simd.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// The answer is the largest key that has fewer keys below it than the rank. Leave room for a vector
// after the keys, which may be overwritten.
template <class C>
KeyOf<C> key_of_rank(KeyOf<C>* keys, int64_t size, int64_t rank) {
  using L = Simd<C>;
  using K = KeyOf<C>;
  using Bits = typename Limits<C>::Unsigned;
  K found = missing_key<OneLane<C>>();
  if (size <= 8 * static_cast<int64_t>(sizeof(K))) {
    // Each key is tried. Whatever follows them is tried too, and is never above the answer.
    Key<L> best = missing_key<L>();
    for (int64_t i = 0; i < size; i += L::width) {
      const Key<L> trials = load(keys + i);
      Key<L> below{};
      for (int64_t j = 0; j < size; ++j) below -= keys[j] < trials;
      best = below < static_cast<K>(rank) ? greater(best, trials) : best;
    }
    for (int lane = 0; lane < L::width; ++lane) found = greater(found, best[lane]);
    return found;
  }
  store(keys + size, Key<L>{} + Limits<C>::key_max);
  for (int bit = 8 * sizeof(K) - 1; bit >= 0; --bit) {
    const K trial = static_cast<K>(static_cast<Bits>(found) + (Bits{1} << bit));
    Key<L> below{};
#pragma GCC unroll 4
    for (int64_t i = 0; i < size; i += L::width) below -= load(keys + i) < trial;
    found = sum_of_lanes(below) < rank ? trial : found;
  }
  return found;
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
