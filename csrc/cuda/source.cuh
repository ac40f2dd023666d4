// The scores of a patch, as keys.
#pragma once

#include "core/score.h"
#include "cuda/patch.cuh"

namespace cpfast::cuda {

template <class C>
using KeyOf = Key<OneLane<C>>;

template <class C>
CPFAST_DEVICE Pending fetch(const Source& source, const Patch<C>& patch) {
  return {fetch(source.truth, patch), fetch(source.pred, patch)};
}

template <class C, Score score>
CPFAST_DEVICE Values<KeyOf<C>> keys_as(const Source& source, const Patch<C>& patch,
                                       const Values<C>& truth, const Values<C>& pred,
                                       const Fetched<>& scale_bits) {
  using L = OneLane<C>;
  Values<KeyOf<C>> keys;
  Values<C> upper{};
  if constexpr (score == Score::interval)
    upper = widen<C>(source.upper, fetch(source.upper, patch));
  if (score != Score::value && source.scale.data) {
    const Values<C> scale = widen<C>(source.scale, scale_bits);
    for_each_entry<C>([&](int i, int j) {
      keys(i, j) = score_key<L, score, true>(truth(i, j), pred(i, j), upper(i, j), scale(i, j));
    });
  } else {
    for_each_entry<C>([&](int i, int j) {
      keys(i, j) = score_key<L, score, false>(truth(i, j), pred(i, j), upper(i, j), 0);
    });
  }
  return keys;
}

// Entries outside the patch are missing.
template <class C>
CPFAST_DEVICE Values<KeyOf<C>> keys_of(const Source& source, const Patch<C>& patch,
                                       const Pending& pending) {
  const Fetched<> scale = fetch(source.scale, patch);
  const Values<C> truth =
      widen_truth(source.truth, pending.truth, source.mask, fetch_mask(source.mask, patch), patch);
  const Values<C> pred = widen<C>(source.pred, pending.pred);
  switch (source.score) {
    case Score::absolute:
      return keys_as<C, Score::absolute>(source, patch, truth, pred, scale);
    case Score::above:
      return keys_as<C, Score::above>(source, patch, truth, pred, scale);
    case Score::below:
      return keys_as<C, Score::below>(source, patch, truth, pred, scale);
    case Score::interval:
      return keys_as<C, Score::interval>(source, patch, truth, pred, scale);
    default:
      return keys_as<C, Score::value>(source, patch, truth, pred, scale);
  }
}

template <class C>
CPFAST_DEVICE Values<KeyOf<C>> keys_of(const Source& source, const Patch<C>& patch) {
  return keys_of(source, patch, fetch(source, patch));
}

}  // namespace cpfast::cuda
