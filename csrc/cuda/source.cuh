// The scores of a patch, as keys.
#pragma once

#include <math.h>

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

// Whether the score is the absolute error, of operands in the compute type whose rows lie in whole,
// aligned pieces. That is the usual case, and needs no work for dtypes or strides.
inline bool is_lean(const Source& source) {
  const int64_t width = kPieceBytes / element_size(source.compute);
  const auto in_pieces = [&](const Matrix& matrix, DType dtype) {
    return !matrix.data ||
           (matrix.dtype == dtype && matrix.col_stride == 1 && matrix.row_stride % width == 0 &&
            reinterpret_cast<uintptr_t>(matrix.data) % (width * element_size(dtype)) == 0);
  };
  return source.score == Score::absolute && source.cols % width == 0 &&
         in_pieces(source.truth, source.compute) && in_pieces(source.pred, source.compute) &&
         in_pieces(source.scale, source.compute) && in_pieces(source.mask, DType::boolean);
}

// score_key for the unscaled absolute error, in an instruction fewer: fmin turns NaN into +inf.
template <class C>
CPFAST_DEVICE KeyOf<C> error_key(C truth, C pred) {
  const C error = fmin(fabs(pred - truth), infinity<OneLane<C>>());
  return truth == truth ? bit_cast<KeyOf<C>>(error) : missing_key<OneLane<C>>();
}

// The next two are for a source that is_lean, and a patch whose first piece is inside.

template <int size, class C>
CPFAST_DEVICE Fetched<> fetch_lean(const Matrix& matrix, const Patch<C>& patch) {
  const char* address = static_cast<const char*>(matrix.data) +
                        (patch.row * matrix.row_stride + unhoisted(patch.col)) * size;
  const int64_t step = (patch.row_step * matrix.row_stride + patch.col_step) * size;
  Fetched<> bits;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    // In place of a piece that is outside, the one before is read again.
    if (i > 0 && patch.has(i, 0)) address += step;
    bits.piece[i] = load_aligned<size * kWidth<C>>(address);
  }
  return bits;
}

template <class C>
CPFAST_DEVICE Values<KeyOf<C>> lean_keys_of(const Source& source, const Patch<C>& patch) {
  const auto read = [&](const Matrix& matrix) {
    return bit_cast<Values<C>>(fetch_lean<sizeof(C)>(matrix, patch));
  };
  Values<C> truth = read(source.truth);
  const Values<C> pred = read(source.pred);
  const auto keys_by = [&](auto key_of) {
    if (source.mask.data)
      truth = observed_only(truth, source.mask, fetch_lean<1>(source.mask, patch), patch);
    truth = observed_only(truth, {}, {}, patch);
    Values<KeyOf<C>> keys;
    for_each_entry<C>([&](int i, int j) { keys(i, j) = key_of(truth(i, j), i, j); });
    return keys;
  };
  if (!source.scale.data)
    return keys_by([&](C truth, int i, int j) { return error_key(truth, pred(i, j)); });
  const Values<C> scale = read(source.scale);
  return keys_by([&](C truth, int i, int j) {
    return score_key<OneLane<C>, Score::absolute, true>(truth, pred(i, j), 0, scale(i, j));
  });
}

}  // namespace cpfast::cuda
