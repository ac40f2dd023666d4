// The two ways in which a thread of a top kernel reads its patch of each batch of rows.
//
// A reader has fetched the first batch once it is made. `keys` waits for the batch in flight, and
// `advance` fetches the next and says whether there was one. `row` is the thread's within a batch.
#pragma once

#include "cuda/source.cuh"

namespace cpfast::cuda {

template <class C>
constexpr int kBatchRows = kPieces * kWidth<C>;

// For any score, dtypes and strides.
template <class C>
class AnyReader {
 public:
  CPFAST_DEVICE AnyReader(const Source& source, const Span& rows, int row, int64_t col)
      : source_(source), first_(rows.begin), end_(rows.end), row_(row), col_(col) {
    pending_ = fetch(source_, patch());
  }

  static CPFAST_DEVICE int is_missing(KeyOf<C> key) { return key == missing_key<OneLane<C>>(); }

  CPFAST_DEVICE Values<KeyOf<C>> keys() const { return keys_of(source_, patch(), pending_); }

  CPFAST_DEVICE bool advance() {
    first_ += kBatchRows<C>;
    pending_ = fetch(source_, patch());
    return first_ < end_;
  }

 private:
  CPFAST_DEVICE Patch<C> patch() const { return {first_ + row_, col_, 1, 0, end_, source_.cols}; }

  const Source& source_;
  int64_t first_;
  const int64_t end_;
  const int row_;
  const int64_t col_;
  Pending pending_;
};

// For the absolute error of float32 rows that lie in whole, aligned pieces. The loop meets no edge:
// the incomplete batch comes first, and a thread past the last column reads the last piece again.
class LeanReader {
  static constexpr int batch = kBatchRows<float>;

 public:
  static bool serves(const Source& source) {
    return is_lean(source) && source.compute == DType::float32 && !source.scale.data &&
           !source.mask.data && source.rows <= INT32_MAX;
  }

  CPFAST_DEVICE LeanReader(const Source& source, const Span& rows, int row, int64_t col)
      : source_(source), left_(static_cast<int>(rows.end - rows.begin - 1) / batch) {
    const int64_t first = rows.end - int64_t{left_ + 1} * batch + row;
    col = lesser(col, source.cols - kWidth<float>);
    truth_ = static_cast<const float*>(source.truth.data) + first * source.truth.row_stride + col;
    pred_ = static_cast<const float*>(source.pred.data) + first * source.pred.row_stride + col;
    for_each_entry<float>([&](int i, int j) { pending_.truth(i, j) = ~0u; });  // NaN: unobserved
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      if (first + i >= rows.begin) load(i);
    }
  }

  // No absolute error is negative.
  static CPFAST_DEVICE int is_missing(int32_t key) { return static_cast<uint32_t>(key) >> 31; }

  CPFAST_DEVICE Values<int32_t> keys() const {
    Values<int32_t> keys;
    for_each_entry<float>([&](int i, int j) {
      keys(i, j) =
          error_key(bit_cast<float>(pending_.truth(i, j)), bit_cast<float>(pending_.pred(i, j)));
    });
    return keys;
  }

  CPFAST_DEVICE bool advance() {
    if (left_-- == 0) return false;
    truth_ += batch * source_.truth.row_stride;
    pred_ += batch * source_.pred.row_stride;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) load(i);
    return true;
  }

 private:
  CPFAST_DEVICE void load(int i) {
    pending_.truth.piece[i] = load_aligned<kPieceBytes>(truth_ + i * source_.truth.row_stride);
    pending_.pred.piece[i] = load_aligned<kPieceBytes>(pred_ + i * source_.pred.row_stride);
  }

  const Source& source_;
  int left_;  // the batches not yet fetched
  const float* truth_;
  const float* pred_;
  Pending pending_{};
};

}  // namespace cpfast::cuda
