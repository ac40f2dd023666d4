// The search for one pool's rank: a window of keys, and the histogram that narrows it.
//
// kSearchLanes adjacent lanes work on a pool, and all of them hold the same Search.
#pragma once

#include <math.h>

#include "core/rank.h"
#include "cuda/source.cuh"
#include "cuda/window.h"

namespace cpfast::cuda {

constexpr int kSearchLanes = 8;

// What follows from these is computed where it is used. It would otherwise be computed once, and
// hold registers that reading the input needs.
CPFAST_DEVICE unsigned thread() { return unhoisted(threadIdx.x); }
CPFAST_DEVICE unsigned block() { return unhoisted(blockIdx.x); }

CPFAST_DEVICE int bit_length(uint32_t bits) { return 32 - __clz(bits); }
CPFAST_DEVICE int bit_length(uint64_t bits) {
  const uint32_t high = static_cast<uint32_t>(bits >> 32);
  return high ? 32 + bit_length(high) : bit_length(static_cast<uint32_t>(bits));
}

// The keys from `lo` to `hi`. The missing key is never among them.
template <class C>
struct Window {
  using Offset = typename Limits<C>::Unsigned;
  static constexpr KeyOf<C> least = -Limits<C>::infinity_bits - 1, most = Limits<C>::infinity_bits;
  KeyOf<C> lo, hi;

  static CPFAST_DEVICE Window everything() { return {least, most}; }
  // It holds one key, which no score has.
  static CPFAST_DEVICE Window closed() { return {most + 1, most + 1}; }
  CPFAST_DEVICE bool is_open() const { return lo <= most; }

  CPFAST_DEVICE Offset offset(KeyOf<C> key) const { return Offset(key) - Offset(lo); }
  CPFAST_DEVICE bool holds(KeyOf<C> key) const { return offset(key) <= offset(hi); }
  // A bin is 2^shift keys wide.
  CPFAST_DEVICE int shift() const { return bit_length(offset(hi) / kBins); }

  // At most kBins. A key outside the window counts as if it were above every key inside, where it
  // changes no rank's bin. That spares each score a test.
  CPFAST_DEVICE unsigned bin(KeyOf<C> key, int shift) const {
    return static_cast<unsigned>(lesser<Offset>(offset(key) >> shift, kBins));
  }

  CPFAST_DEVICE Window bins(int first, int last) const {
    const Offset end = lesser<Offset>((Offset(last + 1) << shift()) - 1, offset(hi));
    return {KeyOf<C>(Offset(lo) + (Offset(first) << shift())), KeyOf<C>(Offset(lo) + end)};
  }
};

template <class C>
struct Search {
  Window<C> window;
  int64_t rank;  // among the scores from window.lo up
  // A sample is searched for the ranks from `rank` to `rank + reach`, which may pass its ends.
  int64_t reach;
  unsigned listed;  // the observed scores of a sample, or the finalists of a pool
  bool passes_least, passes_most;
  bool missed;  // the rank lay outside the window before this one
};

// So few keys in a window are compared with each other, which saves the remaining rounds.
constexpr int kFinalists = 32;

// Weights are of type W. Without any, each score weighs 1.
template <class C, class W>
struct alignas(kPieceBytes) Tally {
  W bins[kBins + 1];
  W observed, below, above;  // in the pool, and on each side of its first window
  Search<C> search;

  // They take the place of the bins.
  CPFAST_DEVICE KeyOf<C>* finalists() { return reinterpret_cast<KeyOf<C>*>(bins); }
};

// Finds ranks in a Tally's bins. The whole warp must call each method.
template <class W>
class Histogram {
  struct alignas(kPieceBytes) Quad {
    W at[4];
    CPFAST_DEVICE W sum() const { return at[0] + at[1] + at[2] + at[3]; }
  };
  static_assert(kBins == 4 * kSearchLanes * kSearchLanes);

 public:
  struct Bin {
    int index;
    W before, weight;
  };

  CPFAST_DEVICE explicit Histogram(W* bins) : quads_(reinterpret_cast<Quad*>(bins)) {
#pragma unroll
    for (int i = 0; i < kSearchLanes; ++i) {
      // Each lane starts at another of its quads, and so in other banks.
      const Quad quad = quads_[lane_ * kSearchLanes + (lane_ + i) % kSearchLanes];
      own_ += quad.sum();
    }
    through_ = sum_through(own_);
  }

  // The lanes find the one whose quads hold the rank, and then take one of those each.
  CPFAST_DEVICE Bin find(W rank) const {
    const int holder = first_to_reach(through_, rank);
    const Quad quad = quads_[holder * kSearchLanes + lane_];
    const W through = from(holder, through_ - own_) + sum_through(quad.sum());
    Bin bin{0, through - quad.sum(), quad.at[0]};
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      if (bin.before + bin.weight < rank) bin = {i, bin.before + bin.weight, quad.at[i]};
    }
    const int finder = first_to_reach(through, rank);
    return {(holder * kSearchLanes + finder) * 4 + from(finder, bin.index),
            from(finder, bin.before), from(finder, bin.weight)};
  }

  // Empties the bins if `wanted`, once every lane has read all that it needs of its Tally.
  CPFAST_DEVICE void clear(bool wanted) const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kSearchLanes; ++i) {
      if (wanted) quads_[i * kSearchLanes + lane_] = {};
    }
  }

 private:
  CPFAST_DEVICE W sum_through(W value) const { return running_sum<kSearchLanes>(value, lane_); }
  template <class T>
  CPFAST_DEVICE T from(int lane, T value) const {
    return __shfl_sync(kAllLanes, value, first_lane_ + lane);
  }
  // The last lane, if none does.
  CPFAST_DEVICE int first_to_reach(W through, W rank) const {
    const unsigned short_of = __ballot_sync(kAllLanes, through < rank) >> first_lane_;
    return __popc(short_of % (1u << (kSearchLanes - 1)));
  }

  Quad* const quads_;
  const int lane_ = thread() % kSearchLanes;
  const int first_lane_ = thread() % kWarp - lane_;
  W own_ = 0, through_;
};

// What some lanes are to find: rank number `which` of the pool in a slot of a tile. Lanes that do
// not own their Tally only read it, and keep the rest of their warp company.
struct Goal {
  const WindowArgs& args;
  const WindowShape& shape;
  int which;
  unsigned tile;
  int slot;
  bool owns_tally;

  // At an edge, this may be past the last pool.
  CPFAST_DEVICE int64_t pool() const { return int64_t{tile} * shape.slots + slot; }
  CPFAST_DEVICE bool leads() const { return owns_tally && thread() % kSearchLanes == 0; }
  CPFAST_DEVICE Rank rule() const {
    if (!args.pooled.ranks) return args.ranks[which];
    return {args.pooled.ranks[lesser(pool(), shape.pools - 1)], 0, 0, 1};
  }
  template <class C>
  CPFAST_DEVICE C& value() const {
    return static_cast<C*>(args.pooled.values)[which * shape.pools + pool()];
  }
};

// Sets the ranks of a sample between which the pool's own rank almost surely falls. Nothing but
// time depends on these estimates.
template <class C>
CPFAST_DEVICE void aim_at_sample(const Goal& goal, int64_t total, Search<C>& search) {
  const Sample& sample = goal.shape.sample;
  const Rank rule = goal.rule();
  const float weight = static_cast<float>(total), count = greater<float>(search.listed, 1);
  const float unit = greater(weight / count, 1.f);
  const float share = static_cast<float>(rule.numerator) / static_cast<float>(rule.denominator);
  const float base = static_cast<float>(rule.base) * sample.rate;
  const float expected = lesser(base / unit + share * count, count);
  // A rank that is not a share also depends on how much weight the sample happens to have.
  const float spread = total == search.listed ? 1 : kWeightSpread;
  const float rest = rule.base ? spread - expected / sample.size : 1 - expected / count;
  const float variance = expected * greater(rest, 0.f);
  const float margin = sample_margin(variance, sample.cluster);
  // Chance is less likely to leave a tail empty than to crowd it.
  const float shortest_tail = 4 * sqrtf(variance * sample.cluster) + sample.cluster;
  search.passes_least = expected < shortest_tail;
  search.passes_most = count - expected < shortest_tail;
  const auto rank_at = [&](float place) {
    const int64_t rank = static_cast<int64_t>(lesser(greater(place, 0.f), count) * unit);
    return lesser(greater<int64_t>(rank, 1), total);
  };
  search.rank = rank_at(expected - margin);
  search.reach = rank_at(expected + margin) - search.rank;
}

// How a round has left a search.
struct Outcome {
  bool open;     // another round would narrow the window
  bool crowded;  // the same, and it is not worth listing the finalists yet
  bool missed;
};

// One round on a sample, whose window is narrow enough when it holds little more than its ranks.
template <class C, class W>
CPFAST_DEVICE Outcome narrow_on_sample(const Goal& goal, bool first_round, Tally<C, W>& tally) {
  Search<C> search = tally.search;
  if (first_round) aim_at_sample(goal, tally.observed, search);
  const Histogram<W> histogram(tally.bins);
  const auto first = histogram.find(search.rank), last = histogram.find(search.rank + search.reach);
  const int shift = search.window.shift();
  search.window = search.window.bins(first.index, last.index);
  search.rank -= first.before;
  histogram.clear(goal.owns_tally);
  if (goal.leads()) tally.search = search;
  const int64_t inside = last.before + last.weight - first.before;
  const bool open = search.window.shift() < shift && inside > search.reach + search.reach / 8 + 1;
  return {open, open, false};
}

// The window that a sample gives for its pool. It reaches past an end of the sample where the ranks
// do, unless they are all one tie, which would only overflow the store.
template <class C>
CPFAST_DEVICE Window<C> window_from_sample(const Search<C>& search) {
  Window<C> window = search.window;
  if (window.lo == window.hi && !(search.passes_least && search.passes_most)) return window;
  if (search.passes_least) window.lo = Window<C>::least;
  if (search.passes_most) window.hi = Window<C>::most;
  return window;
}

// Places the rank in the first window, or else moves the window to the side where it lies.
template <class C, class W>
CPFAST_DEVICE void aim_at_pool(const Goal& goal, const Tally<C, W>& tally, Search<C>& search) {
  const int64_t total = tally.observed, below = tally.below, through = total - tally.above;
  const int64_t rank = rank_among(goal.rule(), total);
  const bool reachable = total > 0 && rank <= total;
  if (goal.leads() && goal.pool() < goal.shape.pools) {
    goal.args.pooled.totals[goal.pool()] = total;
    if (!reachable) goal.value<C>() = unreachable_value<C>(total);
  }
  if (!reachable) {
    search.window = Window<C>::closed();
    return;
  }
  search.missed = rank <= below || rank > through;
  search.rank = rank - (rank <= below ? 0 : rank > through ? through : below);
  if (rank <= below) search.window = {Window<C>::least, search.window.lo - 1};
  if (rank > through) search.window = {search.window.hi + 1, Window<C>::most};
}

// One round on a pool. Each finds a byte of the key, except a first one that misses.
template <class C, class W>
CPFAST_DEVICE Outcome narrow_on_pool(const Goal& goal, bool first_round, Tally<C, W>& tally) {
  Search<C> search = tally.search;
  search.missed = false;
  if (first_round) aim_at_pool(goal, tally, search);
  const Histogram<W> histogram(tally.bins);
  const auto bin = histogram.find(search.rank);
  if (search.window.is_open() && !search.missed) {
    search.window = search.window.bins(bin.index, bin.index);
    search.rank -= bin.before;
    if (search.window.lo == search.window.hi) {
      if (goal.leads()) goal.value<C>() = from_key<OneLane<C>>(search.window.lo);
      search.window = Window<C>::closed();
    }
  }
  histogram.clear(goal.owns_tally);
  if (goal.leads()) tally.search = search;
  const bool open = search.window.is_open();
  return {open, open && (search.missed || bin.weight > kFinalists), search.missed};
}

// Finds the rank among a pool's finalists, which all weigh 1, and empties the bins again.
template <class C, class W>
CPFAST_DEVICE void rank_finalists(const Goal& goal, Tally<C, W>& tally) {
  KeyOf<C>* const keys = tally.finalists();
  const int count = goal.owns_tally ? tally.search.listed : 0;
  const int lane = thread() % kSearchLanes, rank = static_cast<int>(tally.search.rank);
#pragma unroll 1
  for (int own = lane; own < count; own += kSearchLanes) {
    int place = 1;
#pragma unroll 4
    for (int other = 0; other < count; ++other) place += keys[other] < keys[own] + (other < own);
    if (place == rank) goal.value<C>() = from_key<OneLane<C>>(keys[own]);
  }
  __syncwarp();
#pragma unroll 1
  for (int own = lane; own < count; own += kSearchLanes) keys[own] = 0;
}

}  // namespace cpfast::cuda
