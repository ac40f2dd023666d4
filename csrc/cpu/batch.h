// Scores of several rows side by side, straight from memory into a kernel's registers.
#pragma once

#include "core/score.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// The same segment of consecutive rows.
template <class C>
struct Batch {
  const C* truth[kBatchRows];
  const C* pred[kBatchRows];
  const C* upper[kBatchRows];
  const C* scale[kBatchRows];

  // Tag is a ScoreTag. Each lane of `observed` grows by one unless its key is missing.
  template <class Tag, class L = Simd<C>>
  CPFAST_INLINE Key<L> key(int row, int64_t i, Key<L>& observed) const {
    prefetch_along(truth[row] + i);
    if constexpr (Tag::score != Score::value) prefetch_along(pred[row] + i);
    const Real<L> value = load(truth[row] + i);
    observed += (value != value) + 1;  // The comparison that the score makes too.
    return score_key<L, Tag::score, Tag::scaled>(value, load(pred[row] + i), load(upper[row] + i),
                                                 load(scale[row] + i));
  }
};

template <class C>
class BatchReader {
 public:
  explicit BatchReader(const Source& source) : source_(source), scratch_(4 * kBatchRows) {
    fill(absent_.values, kSegment, not_a_number<OneLane<C>>());
  }

  // Rows past the source's last read as missing.
  Batch<C> read(const Segment& first, int rows = kBatchRows) {
    Batch<C> batch{};
    for (int i = 0; i < rows; ++i) {
      const Segment segment{first.row + i, first.col, first.size};
      const bool present = segment.row < source_.rows;
      Scratch<C>* scratch = scratch_ + 4 * i;
      const auto other = [&](const Matrix& matrix, Scratch<C>& room) {
        return present && matrix.data ? read_values(matrix, segment, room) : absent_.values;
      };
      batch.truth[i] =
          present ? read_masked(source_.truth, source_.mask, segment, scratch[0]) : absent_.values;
      batch.pred[i] = other(source_.pred, scratch[1]);
      batch.upper[i] = other(source_.upper, scratch[2]);
      batch.scale[i] = other(source_.scale, scratch[3]);
    }
    return batch;
  }

 private:
  const Source& source_;
  Buffer<Scratch<C>> scratch_;
  Scratch<C> absent_;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
