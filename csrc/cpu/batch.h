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

  CPFAST_INLINE void prefetch(int row, int64_t i, Score score) const {
    prefetch_along(truth[row] + i);
    if (score != Score::value) prefetch_along(pred[row] + i);
  }

  // Tag is a ScoreTag. Each lane of `observed` grows by one unless its key is missing.
  template <class Tag, class L = Simd<C>>
  CPFAST_INLINE Key<L> key(int row, int64_t i, Key<L>& observed) const {
    const Real<L> value = load(truth[row] + i);
    observed += (value != value) + 1;  // The comparison that the score makes too.
    return score_key<L, Tag::score, Tag::scaled>(value, load(pred[row] + i), load(upper[row] + i),
                                                 load(scale[row] + i));
  }
};

// The usual source: contiguous rows, with no scale or mask, whose score is the absolute error.
CPFAST_INLINE bool is_plain(const Source& source, DType dtype) {
  const auto dense = [dtype](const Matrix& m) { return m.dtype == dtype && m.col_stride == 1; };
  return source.score == Score::absolute && !source.scale.data && !source.mask.data &&
         dense(source.truth) && dense(source.pred);
}

// A batch of such rows. T is the compute type, or uint16_t for bfloat16, which is widened in
// registers.
template <class C, class T>
struct PlainBatch {
  using L = Simd<C>;
  const T* truth;
  const T* pred;
  int64_t truth_stride, pred_stride;

  static bool serves(const Source& source, const Segment& first) {
    const DType dtype = sizeof(T) == sizeof(C) ? Limits<C>::dtype : DType::bfloat16;
    return is_plain(source, dtype) && first.row + kBatchRows <= source.rows;
  }

  PlainBatch(const Source& source, const Segment& first)
      : truth(reinterpret_cast<const T*>(address_of(source.truth, first.row, first.col))),
        pred(reinterpret_cast<const T*>(address_of(source.pred, first.row, first.col))),
        truth_stride(source.truth.row_stride),
        pred_stride(source.pred.row_stride) {}

  CPFAST_INLINE void prefetch(int row, int64_t i) const {
    prefetch_along(truth + row * truth_stride + i);
    prefetch_along(pred + row * pred_stride + i);
  }

  // The score's key, unless it is above that of infinity: then a truth or a prediction needs care.
  CPFAST_INLINE Key<L> key(int row, int64_t i) const {
    const Real<L> error = read(pred + row * pred_stride + i) - read(truth + row * truth_stride + i);
    return bit_cast<Key<L>>(magnitude<L>(error));
  }

  CPFAST_INLINE static Real<L> read(const T* from) {
    if constexpr (sizeof(T) == sizeof(C)) {
      return load(from);
    } else {
      return load_bfloat16(from);
    }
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
