// One order statistic of many scores, with SIMD lanes and threads all working on the same pool.
#include "core/rank.h"
#include "cpu/operations.h"
#include "cpu/ranking.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

template <class C>
class Pool {
  using L = Simd<C>;
  using K = KeyOf<C>;
  using Bits = typename Limits<C>::Unsigned;
  static constexpr K kMissing = -Limits<C>::key_max - 1;

 public:
  Pool(const SelectPooledArgs& args, int64_t index, int threads)
      : args_(args),
        read_(key_reader<C>(args.source)),
        index_(index),
        groups_(args.source.cols / args.group),
        region_{index / groups_, args.per_row ? 1 : args.source.rows, index % groups_ * args.group,
                args.group},
        size_(region_.rows * region_.cols),
        threads_(static_cast<int>(lesser<int64_t>(threads, region_.segments()))) {}

  // Copies all keys. For small pools.
  void select_by_bisection() {
    Buffer<K> keys(size_ + L::width);
    int64_t done = 0, observed = 0;
    region_.for_segments(0, region_.segments(), [&](const Segment& segment, const Segment& next) {
      read_(args_.source, segment, next, keys + done);
      done += segment.size;
    });
    for (int64_t i = 0; i < size_; ++i) observed += keys[i] != kMissing;
    if (set_total(observed)) answer(key_of_rank<C>(keys, size_, rank_ + size_ - observed));
  }

  // Takes two pivots from a sample, on either side of the rank, then counts the keys around them
  // and collects the few between. Ties cost nothing, as keys equal to a pivot are only counted.
  // Returns false in the rare case that the pivots miss the rank or enclose too much.
  bool select_by_bracket() {
    const Bracket bracket = sample_bracket();
    const int64_t room = round_up(bracket.capacity + kSegment + L::width, L::width);
    Buffer<K> inside(threads_ * room);
    Buffer<Tally> tallies(threads_);
    parallel_for(region_.segments(), threads_, [&](int64_t begin, int64_t end, int part) {
      tallies[part] = tally(bracket, begin, end, inside + part * room);
    });
    Tally all{};
    for (int part = 0; part < threads_; ++part) {
      const Tally& t = tallies[part];
      if (t.inside > bracket.capacity) return false;
      __builtin_memmove(inside + all.inside, inside + part * room, t.inside * sizeof(K));
      all = {all.observed + t.observed, all.from_low + t.from_low, all.above_low + t.above_low,
             all.above_high + t.above_high, all.inside + t.inside};
    }
    if (!set_total(all.observed)) return true;
    if (rank_ <= all.observed - all.from_low || rank_ > all.observed - all.above_high) return false;
    const int64_t rank = rank_ - (all.observed - all.above_low);
    answer(rank <= 0           ? bracket.low
           : rank > all.inside ? bracket.high
                               : key_of_rank<C>(inside, all.inside, rank));
    return true;
  }

  // A weighted histogram of each digit of the keys, among those that share the digits found.
  void select_by_radix() {
    const int digit_bits = size_ < 4096 ? 8 : 11;
    const int64_t bins = int64_t{1} << digit_bits;
    Buffer<int64_t> histograms(threads_ * bins);
    Bits low = static_cast<Bits>(kMissing);
    for (int unknown = 8 * sizeof(K); unknown > 0;) {
      const bool first = unknown == 8 * sizeof(K);
      const Bits span = ~Bits{} >> (8 * sizeof(K) - unknown);
      unknown = greater(0, unknown - digit_bits);
      fill<int64_t>(histograms, threads_ * bins, 0);
      parallel_for(region_.segments(), threads_, [&](int64_t begin, int64_t end, int part) {
        add_histogram(begin, end, low, span, unknown, histograms + part * bins);
      });
      int64_t total = 0;
      for (int64_t i = 0; i < threads_ * bins; ++i) total += histograms[i];
      for (int64_t i = bins; i < threads_ * bins; ++i) histograms[i % bins] += histograms[i];
      if (first && !set_total(total)) return;
      Bits digit = 0;
      for (; rank_ > histograms[digit] && digit < span >> unknown; ++digit)
        rank_ -= histograms[digit];
      low += digit << unknown;
    }
    answer(static_cast<K>(low));
  }

 private:
  struct Bracket {
    K low;
    K high;
    int64_t capacity;
  };

  struct Tally {
    int64_t observed;
    int64_t from_low;
    int64_t above_low;
    int64_t above_high;
    int64_t inside;
  };

  int64_t rank_for(int64_t total) const {
    return args_.ranks ? args_.ranks[index_] : rank_among(args_.rank, total);
  }

  // Sets the rank, or gives the answer and returns false if no score has it.
  bool set_total(int64_t total) {
    args_.totals[index_] = total;
    rank_ = total == 0 ? 1 : rank_for(total);
    if (rank_ > total) static_cast<C*>(args_.values)[index_] = unreachable_value<C>(total);
    return rank_ <= total;
  }

  void answer(K key) { static_cast<C*>(args_.values)[index_] = from_key<OneLane<C>>(key); }

  // One entry, at a scrambled place, from each of `count` equal stretches of the pool.
  Segment sampled_entry(int64_t i, int64_t count) const {
    const int64_t stretch = size_ / count;
    const uint64_t scrambled = (i + 1) * 0x9e3779b97f4a7c15u >> 16;
    const int64_t at =
        static_cast<int64_t>(i * (static_cast<double>(size_) / count)) + scrambled % stretch;
    const int64_t entry = lesser(at, size_ - 1);
    return {region_.row + entry / region_.cols, region_.col + entry % region_.cols, 1};
  }

  Bracket sample_bracket() const {
    constexpr double kDeviations = 3.5;
    constexpr int kAhead = 8;
    const auto wanted = static_cast<int64_t>(1.5 * __builtin_sqrt(static_cast<double>(size_)));
    const int64_t count = lesser(size_, wanted);
    Buffer<K> sample(count + L::width);
    int64_t observed = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Segment next = sampled_entry(lesser(i + kAhead, count - 1), count);
      read_(args_.source, sampled_entry(i, count), next, sample + observed);
      observed += sample[observed] != kMissing;
    }
    const double each = static_cast<double>(size_) / count;
    const double position =
        lesser<double>(rank_for(static_cast<int64_t>(observed * each)) / each, observed);
    const double margin = kDeviations * __builtin_sqrt(position * (1 - position / count)) + 2;
    const auto low = static_cast<int64_t>(position - margin);
    const auto high = static_cast<int64_t>(position + margin) + 1;
    return {
        low < 1 ? kMissing + 1 : key_of_rank<C>(sample, observed, low),
        high > observed ? Limits<C>::key_max : key_of_rank<C>(sample, observed, high),
        lesser<int64_t>(lesser<int64_t>(size_, (4 * margin + 16) * each), INT32_MAX / threads_)};
  }

  Tally tally(const Bracket& bracket, int64_t begin, int64_t end, K* inside) const {
    const K low = bracket.low, high = bracket.high;
    Tally total{};
    Scratch<K> scratch;
    K* keys = scratch.values;
    region_.for_segments(begin, end, [&](const Segment& segment, const Segment& next) {
      if (total.inside > bracket.capacity) return;
      read_(args_.source, segment, next, keys);
      Key<L> observed{}, from_low{}, above_low{}, above_high{};
      int64_t count = total.inside;
      for (int64_t i = 0, size = segment.size; i < size; i += L::width) {
        const Key<L> key = load(keys + i);
        observed -= key > kMissing;
        from_low -= key > low - 1;
        above_low -= key > low;
        above_high -= key > high;
        count += store_between(inside + count, key, low, high);
      }
      total = {total.observed + sum_of_lanes(observed), total.from_low + sum_of_lanes(from_low),
               total.above_low + sum_of_lanes(above_low),
               total.above_high + sum_of_lanes(above_high), count};
    });
    return total;
  }

  void add_histogram(int64_t begin, int64_t end, Bits low, Bits span, int shift,
                     int64_t* histogram) const {
    const int64_t* cell_weights = args_.cell_weights;
    Scratch<K> scratch;
    region_.for_segments(begin, end, [&](const Segment& segment, const Segment& next) {
      read_(args_.source, segment, next, scratch.values);
      const int64_t row_weight =
          args_.row_weights ? args_.row_weights[segment.row * groups_ + index_ % groups_] : 1;
      for (int64_t i = 0, size = segment.size, col = segment.col; i < size; ++i) {
        const K key = scratch.values[i];
        const Bits offset = static_cast<Bits>(key) - low;
        if (offset > span || key == kMissing) continue;
        histogram[offset >> shift] +=
            cell_weights ? row_weight * cell_weights[col + i] : row_weight;
      }
    });
  }

  const SelectPooledArgs& args_;
  const ReadKeys<C> read_;
  const int64_t index_;
  const int64_t groups_;
  const Region region_;
  const int64_t size_;
  const int threads_;
  int64_t rank_ = 0;
};

}  // namespace

void select_pooled(const SelectPooledArgs& args, cpu::Algorithm algorithm, int threads) {
  const int64_t size = args.group * (args.per_row ? 1 : args.source.rows);
  const int64_t pools = args.source.rows * args.source.cols / size;
  visit_compute(args.source.compute, [&](auto zero) {
    parallel_problems(pools, size, threads, [&](int64_t begin, int64_t end, int inner) {
      for (int64_t index = begin; index < end; ++index) {
        Pool<decltype(zero)> pool(args, index, inner);
        if (algorithm == cpu::Algorithm::bisect) {
          pool.select_by_bisection();
        } else if (algorithm == cpu::Algorithm::radix || !pool.select_by_bracket()) {
          pool.select_by_radix();
        }
      }
    });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
