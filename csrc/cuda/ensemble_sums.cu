// A block takes each part, a tile of cells at a time, and sorts each cell's members. The distances
// between all pairs then follow from one weighted sum.
//
// The members are dealt into runs, each short enough to be sorted in registers. A network then
// takes each run as one element, and merges two where it would exchange them. The runs wait in
// shared memory. A tile has a thread for each cell, or several where it has to be narrow.
#include "core/network.h"
#include "cuda/entry.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kThreads = kSmallBlock;
constexpr int kRunBytes = 128;
// A run's length is a multiple of this.
constexpr int kRunStep = 4;
// A tile's runs take no more than this, unless they are those of one cell.
constexpr int kTileBytes = 45 << 10;
// With more members, a cell is so much work that its rank can be counted in global memory.
constexpr int kMaxSharedRanks = 256;

// Unlike a key, a member needs no conversion. `real` is false for the padding with which a network
// reaches a power of two. The compiler knows it, and so leaves out the steps that it makes idle.
template <class C>
struct Member {
  C value;
  bool real;
};

template <class C>
CPFAST_INLINE void order_pair(Member<C>& first, Member<C>& second) {
  const Member<C> a = first, b = second;
  if (!b.real) return;
  if (!a.real) {
    first = b, second = a;
  } else if constexpr (sizeof(C) == 4) {
    first.value = fmaxf(a.value, b.value), second.value = fminf(a.value, b.value);
  } else if (a.value < b.value) {
    first.value = b.value, second.value = a.value;
  }
}

// An odd number of pieces spreads a warp's runs over the banks.
template <class C, int length>
struct Run {
  static constexpr int pieces = length / kWidth<C>;
  Piece<C> piece[pieces | 1];

  CPFAST_DEVICE C& at(int k) { return piece[k / kWidth<C>].at[k % kWidth<C>]; }

  CPFAST_DEVICE void read(Member<C>* members) const {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      const Piece<C> values = piece[i];
#pragma unroll
      for (int j = 0; j < kWidth<C>; ++j) members[i * kWidth<C> + j] = {values.at[j], true};
    }
  }

  CPFAST_DEVICE void write(const Member<C>* members) {
#pragma unroll
    for (int i = 0; i < pieces; ++i) {
      Piece<C> values;
#pragma unroll
      for (int j = 0; j < kWidth<C>; ++j) values.at[j] = members[i * kWidth<C> + j].value;
      piece[i] = values;
    }
  }
};

// The runs come after this in shared memory.
struct alignas(kPieceBytes) EnsembleMemory {
  double offsets[kThreads];
  double results[kEnsembleSums][kThreads / kWarp];
  unsigned low[kMaxSharedRanks + 2], high[kMaxSharedRanks + 2];  // the words of the rank steps
};

struct Tiling {
  int runs;  // of a cell
  int shift;

  // The cells of a tile, up to kThreads.
  CPFAST_INLINE int width() const { return 1 << shift; }
};

// The least and the greatest rank that a truth could have. They differ where it ties with members.
struct Ranks {
  int least, most;
};

// One cell, as one of the threads that share it sees it.
template <class C, int length>
class Cell {
  static constexpr int kNetwork = 2 * kPowerOfTwoBelow<length>;

 public:
  CPFAST_DEVICE Cell(Run<C, length>* tile, const Tiling& tiling, int count)
      : first_(tile + (threadIdx.x & (tiling.width() - 1))),
        width_(tiling.width()),
        runs_(tiling.runs),
        count_(count),
        lanes_(kThreads >> tiling.shift),
        lane_(threadIdx.x >> tiling.shift) {}

  // Reads and sorts this thread's runs. Returns NaN if a member is not finite, which the sort could
  // hide, and otherwise 0.
  CPFAST_DEVICE C load(const Matrix& matrix, int64_t offset, int64_t stride) const {
    C poison = 0;
#pragma unroll 1
    for (int run = lane_; run < runs_; run += lanes_) {
      // The members are dealt in turn, so only a run's last few places can be empty.
      const auto held = [&](int k) { return k < length - kRunStep || k * runs_ + run < count_; };
      const auto values =
          load_spaced<C, length>(matrix, offset + run * stride, runs_ * stride, held, 0);
      Member<C> members[kNetwork] = {};
#pragma unroll
      for (int k = 0; k < length; ++k) {
        members[k] = {held(k) ? values[k] : -Limits<C>::largest, true};
        poison = fma(values[k], C{0}, poison);
      }
      sort_keys<kNetwork>(members);
      at(run).write(members);
    }
    return poison;
  }

  // Batcher's merge exchange (Knuth, algorithm 5.2.2M). The whole block must call it.
  CPFAST_DEVICE void merge_runs() const {
    __syncthreads();
    if (runs_ == 1) return;
    const int top = 1 << (31 - __clz(runs_ - 1));
    // Each stage starts at another warp, so that none always has the most pairs.
    const int warp_lanes = greater(lanes_ / (kThreads / kWarp), 1);
    int turn = lane_;
    for (int p = top; p > 0; p /= 2) {
      for (int q = top, r = 0, d = p; d > 0; d = q - p, q /= 2, r = p) {
        turn += warp_lanes;
#pragma unroll 1
        for (int pair = turn & (lanes_ - 1);; pair += lanes_) {
          const int run = pair + (pair & -p) + r;  // These are the runs for which (run & p) == r.
          if (run + d >= runs_) break;
          merge(at(run), at(run + d));
        }
        __syncthreads();
      }
    }
  }

  // The point of the members' range that is nearest to the truth. No offset from it cancels, and
  // the way from any member to the truth passes through it.
  CPFAST_DEVICE C origin(C truth) const {
    return lesser(greater(truth, member(count_ - 1)), member(0));
  }

  // Only the cell's first thread finds them.
  CPFAST_DEVICE Ranks ranks(C truth) const {
    if (lane_ > 0) return {};
    const int above = count_while([&](C value) { return value > truth; }, 0);
    const bool tied = above < count_ && member(above) == truth;
    const int not_below =
        tied ? count_while([&](C value) { return value == truth; }, above) : above;
    return {count_ - not_below, count_ - above};
  }

  // Adds the terms of this thread's runs, as far as they are sums over members, and returns the sum
  // of their offsets. All are in double, where no square of a float overflows.
  CPFAST_DEVICE double add_offsets(C origin, double* terms) const {
    double offsets = 0;
#pragma unroll 1
    for (int run = lane_; run < runs_; run += lanes_) {
      Member<C> members[length];
      at(run).read(members);
      const int left = count_ - run * length;
      double sum = 0, moment = 0;
#pragma unroll
      for (int k = 0; k < length; ++k) {
        const double offset = double{k < left ? members[k].value : origin} - origin;
        sum += offset;
        moment = fma(offset, static_cast<double>(k), moment);
        terms[kError] += fabs(offset);
        terms[kDeviation] = fma(offset, offset, terms[kDeviation]);
      }
      // The member in place k is the larger one of count - 1 - k pairs, and the smaller one of k.
      terms[kDistance] += (2 * left - count_ - 1) * sum - 2 * moment;
      offsets += sum;
    }
    return offsets;
  }

  CPFAST_DEVICE bool is_first_thread() const { return lane_ == 0; }

  // The whole block must call it. Only the cell's first thread gets the sum.
  CPFAST_DEVICE double sum_over_threads(double value, double* room) const {
    room[threadIdx.x] = value;
    __syncthreads();
#pragma unroll 1
    for (int lane = 1; lane_ == 0 && lane < lesser(lanes_, runs_); ++lane) {
      value += room[threadIdx.x + lane * width_];
    }
    return value;
  }

 private:
  CPFAST_DEVICE Run<C, length>& at(int run) const { return first_[run * width_]; }
  CPFAST_DEVICE C member(unsigned place) const { return at(place / length).at(place % length); }

  // The first place from `begin` on whose member fails the test, by bisection.
  template <class Test>
  CPFAST_DEVICE int count_while(Test holds, int begin) const {
#pragma unroll 1
    for (int span = count_ + 1 - begin; span > 1; span -= span / 2) {
      if (holds(member(begin + span / 2 - 1))) begin += span / 2;
    }
    return begin;
  }

  CPFAST_DEVICE static void merge(Run<C, length>& larger, Run<C, length>& smaller) {
    Member<C> both[2 * kNetwork] = {};
    larger.read(both);
    smaller.read(both + kNetwork);
    merge_halves<2 * kNetwork>(both);
    larger.write(both);
    smaller.write(both + length);
  }

  Run<C, length>* const first_;
  const int width_, runs_, count_, lanes_, lane_;
};

template <class C, int length>
__global__ void __launch_bounds__(kThreads, sizeof(C) == 4 ? 5 : 4)
    ensemble_kernel(const EnsembleSumsArgs args, const Tiling tiling) {
  const int count = args.member_count, steps = count + 2;
  EnsembleMemory& memory = shared_memory<EnsembleMemory>();
  auto* const tile = reinterpret_cast<Run<C, length>*>(&memory + 1);
  Count* const rank_steps = reinterpret_cast<Count*>(args.rank_steps) + int64_t{blockIdx.x} * steps;
  const bool ranks_are_shared = count <= kMaxSharedRanks;
  for (int rank = threadIdx.x; rank < steps; rank += kThreads) {
    if (ranks_are_shared) {
      memory.low[rank] = memory.high[rank] = 0;
    } else {
      rank_steps[rank] = 0;
    }
  }
  const auto add_step = [&](int rank, Count amount) {
    if (ranks_are_shared) {
      add_by_words(memory.low + rank, memory.high + rank, amount);
    } else {
      atomicAdd(rank_steps + rank, amount);
    }
  };
  const Cell<C, length> cell(tile, tiling, count);
  const unsigned parts = static_cast<unsigned>(args.parts), group = blockIdx.x / parts;
  const int64_t cells = args.rows * args.cols;
  const double per_member = 1.0 / count;
  double sums[kEnsembleSums] = {};
  int observed = 0;
#pragma unroll 1
  for (int64_t first = int64_t{blockIdx.x % parts} * tiling.width(); first < cells;
       first += args.parts * tiling.width()) {
    // Threads past the end repeat the last cell, since they too must reach the barriers.
    const int64_t index = first + (threadIdx.x & (tiling.width() - 1));
    const int64_t place = lesser(index, cells - 1), row = args.rows > 1 ? place / args.cols : 0;
    const auto offset_in = [&, col = place - row * args.cols](const Volume& volume) {
      return group * volume.group_stride + row * volume.first.row_stride +
             col * volume.first.col_stride;
    };
    const auto read = [&](const Volume& volume, auto absent) {
      return entry_or(volume.first, offset_in(volume), absent);
    };
    const C truth = read(args.truth, C{0});
    const uint8_t unmasked = read(args.mask, uint8_t{1});
    const double weight = read(args.weights, 1.0);
    const C poison = cell.load(args.members.first, offset_in(args.members), args.member_stride);
    cell.merge_runs();
    double terms[kEnsembleSums] = {};
    terms[kError] = poison;
    const C origin = cell.origin(truth);
    const Ranks ranks = cell.ranks(truth);
    // Its barrier also keeps the runs from being replaced while they are read.
    const double offsets = cell.sum_over_threads(cell.add_offsets(origin, terms), memory.offsets);
    if (index >= cells || truth != truth || !unmasked || weight == 0) continue;
    if (cell.is_first_thread()) {
      const double outside = double{origin} - truth, mean = offsets * per_member;
      ++observed;
      terms[kWeight] = 1;
      terms[kError] += count * fabs(outside);
      terms[kSquareError] = (outside + mean) * (outside + mean);
      terms[kDeviation] -= offsets * mean;
      const Count amount = rank_share(weight, ranks.most - ranks.least);
      add_step(ranks.least, amount);
      add_step(ranks.most + 1, -amount);
    }
#pragma unroll
    for (int i = kWeight; i < kEnsembleSums; ++i) sums[i] = fma(weight, terms[i], sums[i]);
  }
  sums[kObserved] = observed;
#pragma unroll
  for (int i = 0; i < kEnsembleSums; ++i) {
    const double sum = combine_block<kThreads>(sums[i], memory.results[i], Sum{});
    if (threadIdx.x == 0) args.sums[int64_t{blockIdx.x} * kEnsembleSums + i] = sum;
  }
  for (int rank = threadIdx.x; ranks_are_shared && rank < steps; rank += kThreads) {
    rank_steps[rank] = from_words(memory.low[rank], memory.high[rank]);
  }
}

// Takes the fewest runs that hold a cell's members, and then the shortest.
template <class C, int length = kRunStep>
void launch_sized(const EnsembleSumsArgs& args, void* stream) {
  constexpr int longest = kRunBytes / sizeof(C);
  Tiling tiling{static_cast<int>(ceil_div(args.member_count, longest)), 0};
  if constexpr (length < longest) {
    if (tiling.runs * length < args.member_count) {
      return launch_sized<C, length + kRunStep>(args, stream);
    }
  }
  const size_t cell_bytes = tiling.runs * sizeof(Run<C, length>);
  const int64_t useful = lesser<int64_t>(kThreads, ceil_div(args.rows * args.cols, args.parts));
  while (tiling.width() < useful && 2 * tiling.width() * cell_bytes <= kTileBytes) ++tiling.shift;
  const size_t bytes = sizeof(EnsembleMemory) + tiling.width() * cell_bytes;
  launch({"ensemble_sums", args.groups * args.parts, kThreads, bytes}, stream,
         ensemble_kernel<C, length>, args, tiling);
}

}  // namespace

void run(const EnsembleSumsArgs& args, void* stream) {
  visit_compute(args.compute, [&](auto zero) { launch_sized<decltype(zero)>(args, stream); });
}

}  // namespace cpfast::cuda
