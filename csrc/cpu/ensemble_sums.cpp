// Adjacent cells lie in the lanes, and a network sorts their members. The distances between all
// pairs then follow from running sums.
#include "core/network.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

using Doubles = Vector<double>;

// Members are sorted in registers this many at a time. A network then takes each block as one
// element, and merges two where it would exchange them, which loads and stores far less.
constexpr int kBlock = 8;

// One member of several cells. Unlike a key, it has fast min and max on every instruction set.
template <class C>
struct Member {
  Vector<C> values;
};

template <class C>
CPFAST_INLINE void order_pair(Member<C>& first, Member<C>& second) {
  const Vector<C> a = first.values, b = second.values;
  first.values = greater(a, b);
  second.values = lesser(a, b);
}

struct Exchange {
  uint16_t low, high;
};

// Batcher's merge exchange (Knuth, algorithm 5.2.2M). Returns its length, and writes it if asked.
int64_t sorting_network(int size, Exchange* to) {
  int top = 1;
  while (2 * top < size) top *= 2;
  int64_t length = 0;
  for (int p = top; p > 0; p /= 2) {
    for (int q = top, r = 0, d = p; d > 0; d = q - p, q /= 2, r = p) {
      for (int i = 0; i + d < size; ++i) {
        if ((i & p) != r) continue;
        if (to) to[length] = {static_cast<uint16_t>(i), static_cast<uint16_t>(i + d)};
        ++length;
      }
    }
  }
  return length;
}

template <class C>
class Summer {
  using L = Simd<C>;
  static constexpr int kHalves = L::width / Simd<double>::width;

 public:
  explicit Summer(const EnsembleSumsArgs& args)
      : args_(args),
        count_(args.member_count),
        blocks_(static_cast<int>(ceil_div(count_, kBlock))),
        length_(sorting_network(blocks_, nullptr)),
        // An odd number of cache lines spreads a cell's members over the cache's sets.
        stride_((ceil_div(lesser(kSegment, args.cols) * sizeof(C), 64) | 1) * 64 / sizeof(C)),
        network_(length_),
        rows_(blocks_ * kBlock * stride_),
        sorted_(blocks_ * kBlock) {
    sorting_network(blocks_, network_);
    fill<C>(rows_ + count_ * stride_, (blocks_ * kBlock - count_) * stride_,
            -infinity<OneLane<C>>());
  }

  void run(int64_t index) {
    steps_ = args_.rank_steps + index * (count_ + 2);
    fill<int64_t>(steps_, count_ + 2, 0);
    fill<Doubles>(sums_, kEnsembleSums, Doubles{});
    const Region region{0, args_.rows, 0, args_.cols};
    const int64_t group = index / args_.parts, part = index % args_.parts;
    const int64_t each = region.segments() / args_.parts, spare = region.segments() % args_.parts;
    const int64_t begin = part * each + lesser(part, spare);
    region.for_segments(
        begin, begin + each + (part < spare),
        [&](const Segment& segment, const Segment&) { add_segment(group, segment); });
    for (int i = 0; i < kEnsembleSums; ++i) {
      args_.sums[index * kEnsembleSums + i] = sum_of_lanes(sums_[i]);
    }
  }

 private:
  void add_segment(int64_t group, const Segment& segment) {
    Scratch<C> scratch;
    Scratch<double> weight_scratch;
    const Matrix first = group_of(args_.members, group);
    for (int member = 0; member < count_; ++member) {
      const C* row = read_values(moved_by(first, member * args_.member_stride), segment, scratch);
      const Matrix next = moved_by(first, lesser(member + 1, count_ - 1) * args_.member_stride);
      const char* ahead = prefetch_address(next, segment);
      C* const copy = rows_ + member * stride_;
      for (int64_t i = 0, size = segment.size; i < size; i += L::width) {
        __builtin_prefetch(ahead + i * sizeof(C));
        store(copy + i, load(row + i));
      }
    }
    const C* truths =
        read_masked(group_of(args_.truth, group), group_of(args_.mask, group), segment, scratch);
    const double* weights = read_values(group_of(args_.weights, group), segment, weight_scratch);
    for (int64_t i = 0; i < segment.size; i += L::width) {
      const Real<L> truth = load(truths + i);
      if (!any(truth == truth)) continue;
      add_cells(rows_ + i, truth, weights ? weights + i : nullptr, segment.size - i);
    }
  }

  void add_cells(const C* from, Real<L> truth, const double* weights, int64_t left) {
    Key<L> above{}, ties{}, lost{};  // Sorting could lose a NaN.
    Member<C>* const sorted = sorted_;
    const int64_t stride = stride_;
    for (Member<C>*to = sorted, *end = to + blocks_ * kBlock; to < end; to += kBlock) {
      Member<C> block[kBlock];
#pragma GCC unroll 8
      for (int k = 0; k < kBlock; ++k, from += stride) {
        const Real<L> x = block[k].values = load(from);
        above -= x > truth;
        ties -= x == truth;
        lost |= x != x;
      }
      sort_keys<kBlock>(block);
#pragma GCC unroll 8
      for (int k = 0; k < kBlock; ++k) to[k] = block[k];
    }
    for (const Exchange *at = network_, *end = at + length_; at < end; ++at) {
      merge(sorted + at->low * kBlock, sorted + at->high * kBlock);
    }
    // A truth of -inf ties with the padding too.
    const Key<L> not_above = count_ - above, below = greater(not_above - ties, Key<L>{});
    add_terms(truth, bit_cast<Real<L>>(lost), weights, left, below, not_above);
  }

  CPFAST_INLINE static void merge(Member<C>* larger, Member<C>* smaller) {
    Member<C> both[2 * kBlock];
#pragma GCC unroll 8
    for (int k = 0; k < kBlock; ++k) both[k] = larger[k], both[kBlock + k] = smaller[k];
    merge_halves<2 * kBlock>(both);
#pragma GCC unroll 8
    for (int k = 0; k < kBlock; ++k) larger[k] = both[k], smaller[k] = both[kBlock + k];
  }

  // In double, where no square of a float overflows, and about the median, where none cancels.
  CPFAST_INLINE void add_terms(Real<L> truth, Real<L> poison, const double* weights, int64_t left,
                               Key<L> below, Key<L> not_above) {
    const Member<C>* const x = sorted_;
    const int count = count_;
    const Doubles zero{};
    Doubles median[kHalves], y[kHalves];
    Doubles sum[kHalves] = {}, running[kHalves] = {}, squares[kHalves] = {}, raised[kHalves] = {};
#pragma GCC unroll 2
    for (int half = 0; half < kHalves; ++half) {
      median[half] = doubles_of(x[count / 2].values, half);
      y[half] = doubles_of(truth, half) - median[half];
    }
    for (int k = 0; k < count; ++k) {
#pragma GCC unroll 2
      for (int half = 0; half < kHalves; ++half) {
        const Doubles offset = doubles_of(x[k].values, half) - median[half];
        sum[half] += offset;
        running[half] += sum[half];
        squares[half] += offset * offset;
        raised[half] += greater(offset, y[half]);
      }
    }
#pragma GCC unroll 2
    for (int half = 0; half < kHalves; ++half) {
      const int first = half * Simd<double>::width;
      if (first >= left) break;
      const Doubles seen = doubles_of(truth, half), one = zero + 1, size = zero + count;
      const Doubles weight = seen == seen ? (weights ? load(weights + first) : one) : zero;
      const Doubles mean = sum[half] / size, miss = mean - y[half];
      // |a - b| is 2 max(a, b) - a - b.
      const Doubles error = 2 * raised[half] - sum[half] - size * y[half];
      const Doubles terms[] = {zero,
                               one,
                               error + doubles_of(poison, half),
                               2 * running[half] - (size + 1) * sum[half],
                               miss * miss,
                               squares[half] - sum[half] * mean};
      sums_[kObserved] += weight > zero ? one : zero;
#pragma GCC unroll 8
      for (int i = kWeight; i < kEnsembleSums; ++i) {
        sums_[i] += weight > zero ? weight * terms[i] : zero;
      }
      for (int lane = 0; lane < Simd<double>::width; ++lane) {
        const int least = below[first + lane], most = not_above[first + lane];
        const int64_t share = rank_share(weight[lane], most - least);
        steps_[least] += share;
        steps_[most + 1] -= share;
      }
    }
  }

  const EnsembleSumsArgs& args_;
  const int count_, blocks_;
  const int64_t length_, stride_;
  const Buffer<Exchange> network_;
  const Buffer<C> rows_;  // A segment of each member, and -inf up to a whole block.
  const Buffer<Member<C>> sorted_;
  Doubles sums_[kEnsembleSums];
  int64_t* steps_ = nullptr;
};

}  // namespace

void ensemble_sums(const EnsembleSumsArgs& args, int threads) {
  const int64_t values = args.groups * args.rows * args.cols * args.member_count;
  visit_compute(args.compute, [&](auto zero) {
    parallel_for(args.groups * args.parts, threads_for(values, threads),
                 [&](int64_t begin, int64_t end, int) {
                   Summer<decltype(zero)> summer(args);
                   for (int64_t index = begin; index < end; ++index) summer.run(index);
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
