// The sums behind the metrics of a raw ensemble.
#pragma once

#include "core/elements.h"

namespace cpfast {

// An operand [groups, rows, cols] with any strides.
struct Volume {
  Matrix first;
  int64_t group_stride;
};

// Each is over a part's observed cells, by weight. A cell has a truth y and members x with mean m.
enum EnsembleSum : int {
  kObserved,     // 1, without its weight
  kWeight,       // 1
  kError,        // the sum of |x - y|
  kDistance,     // the sum of |x - x'| over unordered pairs
  kSquareError,  // (m - y)^2
  kDeviation,    // the sum of (x - m)^2
  kEnsembleSums
};

constexpr int kMaxMembers = 4096;
constexpr int64_t kMaxEnsemblePart = 1 << 20;
constexpr double kRankUnit = 0x1p40;

// The back end deals each group's cells evenly into `parts`, of about kMaxEnsemblePart at most. A
// cell is observed unless its truth is NaN, its mask false or its weight 0. If it has a member or
// truth that is not finite, neither is its part's kError.
struct EnsembleSumsArgs {
  int64_t groups, rows, cols, parts;
  DType compute;
  int member_count;  // at most kMaxMembers
  int64_t member_stride;
  Volume members, truth, mask;
  Volume weights;  // from 0 to 1; absent for ones
  double* sums;    // [groups, parts, kEnsembleSums]
  // [groups, parts, member_count + 2], in 1 / kRankUnit: what each rank of the truth holds more
  // than the one before. A truth that ties with some members shares its weight among the ranks it
  // could have.
  int64_t* rank_steps;
};

inline namespace CPFAST_TARGET {

CPFAST_INLINE Matrix moved_by(const Matrix& matrix, int64_t elements) {
  if (!matrix.data) return matrix;
  return {static_cast<const char*>(matrix.data) + elements * element_size(matrix.dtype),
          matrix.dtype, matrix.row_stride, matrix.col_stride};
}

CPFAST_INLINE Matrix group_of(const Volume& volume, int64_t group) {
  return moved_by(volume.first, group * volume.group_stride);
}

CPFAST_INLINE int64_t rank_share(double weight, int ties) {
  return static_cast<int64_t>((ties ? weight / (ties + 1) : weight) * kRankUnit + 0.5);
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
