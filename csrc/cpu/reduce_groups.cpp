#include "cpu/batch.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// A sum in eight lanes on every instruction set, so that all of them round alike.
class Sum {
 public:
  static constexpr int kLanes = 8;
  static constexpr int kWidth = Simd<double>::width;

  // Adds the terms of entries `first` and on.
  CPFAST_INLINE void add(int first, Vector<double> terms) {
    lanes_[first % kLanes / kWidth] += terms;
  }

  CPFAST_INLINE double total() const {
    double sum = 0;
#pragma GCC unroll 8
    for (int lane = 0; lane < kLanes; ++lane) sum += lanes_[lane / kWidth][lane % kWidth];
    return sum;
  }

 private:
  Vector<double> lanes_[kLanes / kWidth] = {};
};

// One row of one group, so far.
template <class C>
struct Partial {
  Key<Simd<C>> largest = missing_key<Simd<C>>();
  Sum squares;
  Sum weight;
  int64_t count = 0;
};

// Adds the vector of keys that starts `offset` entries past a multiple of Sum::kLanes.
template <class C, Reduction reduction, bool weighted>
CPFAST_INLINE void add_keys(Key<Simd<C>> key, int offset, const double* weights, int64_t left,
                            Partial<C>& partial) {
  using L = Simd<C>;
  if constexpr (reduction == Reduction::maximum) partial.largest = greater(partial.largest, key);
  const Key<L> present = key > missing_key<L>();
#pragma GCC unroll 2
  for (int part = 0; part < L::width / Sum::kWidth; ++part) {
    const int first = part * Sum::kWidth;
    const Vector<double> score = doubles_of(from_key<L>(key & present), part);
    Vector<double> term = score * score;
    if constexpr (weighted) {
      const Vector<double> counts = doubles_of(bit_cast<Real<L>>(present), part);
      const Vector<double> given =
          first < left ? load_first(weights + first, left - first) : Vector<double>{};
      const Vector<double> weight = counts == 0 ? Vector<double>{} : given;
      partial.weight.add(offset + first, weight);
      term *= weight;
    }
    if constexpr (reduction == Reduction::sum_of_squares) partial.squares.add(offset + first, term);
  }
}

template <class C, class Tag, Reduction reduction, bool weighted>
void add_row(const Batch<C>& batch, int64_t size, const double* weights, Partial<C>& partial) {
  using L = Simd<C>;
  constexpr int kStep = L::width < Sum::kLanes ? Sum::kLanes : L::width;
  Partial<C> local = partial;
  Key<L> observed{};
  for (int64_t start = 0; start < size; start += kStep) {
#pragma GCC unroll 4
    for (int offset = 0; offset < kStep; offset += L::width) {
      const int64_t i = start + offset;
      if (offset > 0 && i >= size) break;
      batch.prefetch(0, i, Tag::score);
      const Key<L> key = batch.template key<Tag>(0, i, observed);
      add_keys<C, reduction, weighted>(key, offset, weighted ? weights + i : nullptr, size - i,
                                       local);
    }
  }
  local.count += sum_of_lanes(observed);
  partial = local;
}

// The same for unweighted absolute errors, in a third of the instructions. It adds whole cache
// lines and returns how many cells that was, or adds nothing if an error is NaN.
template <class C, Reduction reduction>
int64_t add_plain(const C* truth, const C* pred, int64_t size, Partial<C>& partial) {
  using L = Simd<C>;
  constexpr int kLine = 64 / sizeof(C);
  const int64_t whole = size - size % kLine;
  Key<L> largest{};
  Sum squares = partial.squares;
  for (int64_t start = 0; start < whole; start += kLine) {
    __builtin_prefetch(truth + start + 8 * kLine);
    __builtin_prefetch(pred + start + 8 * kLine);
#pragma GCC unroll 4
    for (int offset = 0; offset < kLine; offset += L::width) {
      const Real<L> error = load(pred + start + offset) - load(truth + start + offset);
      if constexpr (reduction == Reduction::maximum) {
        largest = greater(largest, bit_cast<Key<L>>(magnitude<L>(error)));
      } else {
#pragma GCC unroll 2
        for (int part = 0; part < L::width / Sum::kWidth; ++part) {
          const Vector<double> wide = doubles_of(error, part);
          squares.add(offset + part * Sum::kWidth, wide * wide);
        }
      }
    }
  }
  const double total = squares.total();
  if (whole == 0 || total != total || any_greater(largest, bit_cast<Key<L>>(infinity<L>())))
    return 0;
  partial.largest = greater(partial.largest, largest);
  partial.squares = squares;
  partial.count += whole;
  return whole;
}

template <class C, Reduction reduction>
class Reducer {
 public:
  explicit Reducer(const ReduceGroupsArgs& args)
      : args_(args),
        reader_(args.source),
        plain_(!args.weights && is_plain(args.source, Limits<C>::dtype)) {
    add_ = visit_score(args.source, [&](auto tag) {
      using Tag = decltype(tag);
      return args.weights ? add_row<C, Tag, reduction, true> : add_row<C, Tag, reduction, false>;
    });
  }

  // Groups are numbered row by row.
  void run(int64_t index) {
    const Source& source = args_.source;
    const int64_t groups = source.cols / args_.group;
    const int64_t row = index / groups, first = index % groups * args_.group;
    Partial<C> partial;
    int64_t done = 0;
    if (plain_) {
      const auto start = [&](const Matrix& matrix) {
        return reinterpret_cast<const C*>(address_of(matrix, row, first));
      };
      done = add_plain<C, reduction>(start(source.truth), start(source.pred), args_.group, partial);
      plain_ = done > 0;  // One missing truth is seldom the last.
    }
    for (; done < args_.group; done += kSegment) {
      const Segment segment{row, first + done, lesser(kSegment, args_.group - done)};
      const double* weights = args_.weights ? args_.weights + segment.col : nullptr;
      add_(reader_.read(segment, 1), segment.size, weights, partial);
    }
    write(index, partial);
  }

 private:
  void write(int64_t index, const Partial<C>& partial) const {
    KeyOf<C> key = partial.largest[0];
    for (int lane = 1; lane < Simd<C>::width; ++lane) key = greater(key, partial.largest[lane]);
    const bool summed = reduction == Reduction::sum_of_squares && partial.count > 0;
    args_.values[index] = summed ? partial.squares.total() : from_key<OneLane<C>>(key);
    args_.totals[index] =
        args_.weights ? partial.weight.total() : static_cast<double>(partial.count);
  }

  const ReduceGroupsArgs& args_;
  BatchReader<C> reader_;
  bool plain_;
  void (*add_)(const Batch<C>&, int64_t, const double*, Partial<C>&);
};

template <class C, Reduction reduction>
void reduce_with(const ReduceGroupsArgs& args, int threads) {
  const int64_t rows = args.source.rows, groups = args.source.cols / args.group;
  const int useful = threads_for(rows * args.source.cols, threads);
  parallel_for(rows * groups, useful, [&](int64_t begin, int64_t end, int) {
    Reducer<C, reduction> reducer(args);
    for (int64_t index = begin; index < end; ++index) reducer.run(index);
  });
}

}  // namespace

void reduce_groups(const ReduceGroupsArgs& args, int threads) {
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    args.reduction == Reduction::maximum ? reduce_with<C, Reduction::maximum>(args, threads)
                                         : reduce_with<C, Reduction::sum_of_squares>(args, threads);
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
