#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// Sums run in this many lanes on every instruction set, so that all of them round alike.
constexpr int kSumLanes = 16;

class Sum {
  static constexpr int kWidth = Simd<double>::width;

 public:
  // Adds term(i) for the vectors of doubles that start at i in [0, size), a multiple of kSumLanes.
  template <class Term>
  CPFAST_INLINE void add(int64_t size, const Term& term) {
    for (int64_t i = 0; i < size; i += kSumLanes) {
#pragma GCC unroll 8
      for (int v = 0; v < kSumLanes / kWidth; ++v) lanes_[v] += term(i + v * kWidth);
    }
  }

  CPFAST_INLINE double total() const {
    double sum = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < kSumLanes; ++lane) sum += lanes_[lane / kWidth][lane % kWidth];
    return sum;
  }

 private:
  Vector<double> lanes_[kSumLanes / kWidth] = {};
};

template <class C, Reduction reduction>
void reduce_group(const ReduceGroupsArgs& args, int64_t index) {
  using L = Simd<C>;
  const Source& source = args.source;
  const ReadKeys<C> read = key_reader<C>(source);
  const int64_t groups = source.cols / args.group;
  const Region region{index / groups, 1, index % groups * args.group, args.group};
  Scratch<KeyOf<C>> keys;
  Scratch<C> scores;
  Scratch<double> weights;
  Key<L> largest = missing_key<L>();
  Sum squares, weight;
  int64_t count = 0;
  region.for_segments(0, region.segments(), [&](const Segment& segment, const Segment& next) {
    read(source, segment, next, keys.values);
    const int64_t size = round_up(segment.size, kSumLanes);
    fill(keys.values + segment.size, size - segment.size, missing_key<OneLane<C>>());
    Key<L> observed{}, most = largest;  // Locals, so that they stay in registers.
    for (int64_t i = 0; i < size; i += L::width) {
      const Key<L> key = load(keys.values + i);
      const Key<L> present = key > missing_key<L>();
      observed -= present;
      if constexpr (reduction == Reduction::maximum) {
        most = greater(most, key);
      } else {
        store(scores.values + i, from_key<L>(key & present));
      }
    }
    largest = most;
    count += sum_of_lanes(observed);
    const auto square = [&](int64_t i) {
      const Vector<double> score = load_as_double(scores.values + i);
      return score * score;
    };
    if (args.weights) {
      for (int64_t i = 0; i < segment.size; ++i) {
        const double given = args.weights[segment.col + i];
        weights.values[i] = keys.values[i] == missing_key<OneLane<C>>() ? 0.0 : given;
      }
      fill(weights.values + segment.size, size - segment.size, 0.0);
      weight.add(size, [&](int64_t i) { return load(weights.values + i); });
      if constexpr (reduction == Reduction::sum_of_squares) {
        squares.add(size, [&](int64_t i) { return load(weights.values + i) * square(i); });
      }
    } else if constexpr (reduction == Reduction::sum_of_squares) {
      squares.add(size, square);
    }
  });
  KeyOf<C> key = largest[0];
  for (int lane = 1; lane < L::width; ++lane) key = greater(key, largest[lane]);
  const bool summed = reduction == Reduction::sum_of_squares && count > 0;
  args.values[index] = summed ? squares.total() : from_key<OneLane<C>>(key);
  args.totals[index] = args.weights ? weight.total() : static_cast<double>(count);
}

}  // namespace

void reduce_groups(const ReduceGroupsArgs& args, int threads) {
  const int64_t values = args.source.rows * args.source.cols;
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    const auto reduce = args.reduction == Reduction::maximum
                            ? reduce_group<C, Reduction::maximum>
                            : reduce_group<C, Reduction::sum_of_squares>;
    parallel_for(values / args.group, threads_for(values, threads),
                 [&](int64_t begin, int64_t end, int) {
                   for (int64_t index = begin; index < end; ++index) reduce(args, index);
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
