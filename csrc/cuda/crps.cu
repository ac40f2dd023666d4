// A block takes a part's columns a tile at a time. It copies their tables to shared memory, sums
// the steps of core/crps.h there, and then searches them for every row.
#include "core/crps.h"
#include "cuda/columns.cuh"
#include "cuda/residency.h"
#include "cuda/tables.h"

namespace cpfast::cuda {
namespace {

// As many as a multiprocessor has the registers for.
template <class C>
constexpr int kThreads = sizeof(C) == 4 ? 512 : 256;

// A tile has a total for each thread, and for each column its entries and one more sum than those.
template <class C>
int64_t tile_bytes(int64_t rows, int shift, int threads = kThreads<C>) {
  return (2 * threads + ((3 * rows + 2) << shift)) * sizeof(C);
}

// The distribution of this thread's column of a tile.
template <class C>
class Distribution {
  using L = OneLane<C>;

 public:
  CPFAST_DEVICE Distribution(const CrpsArgs& args, int64_t first_col, int shift)
      : args_(args),
        sums_(totals() + blockDim.x),
        tile_{static_cast<int>(sizeof(Sides<L>) * (blockDim.x + ((args.table.rows + 1) << shift))),
              static_cast<int>(args.table.rows), shift},
        count_(count_of(args.table, first_col + tile_.cell(), args.source.cols)) {
    __syncthreads();  // The tile before may still be in use.
    tile_.copy(args.table, first_col + tile_.cell(), args.source.cols, count_);
    share_ = C{1} / greater(count_, 1);
    const auto places =
        tile_.template search<true, 3>({{-Limits<C>::largest, 0, Limits<C>::largest}});
    sum_steps(tile_.row_of(places[0]), tile_.row_of(places[1]), tile_.row_of(places[2]));
    ends_ = {integrals(-infinity<L>(), 1, places[0]).left,
             integrals(infinity<L>(), 1, places[2]).right};
  }

  CPFAST_DEVICE bool is_empty() const { return count_ == 0; }

  CPFAST_DEVICE Rows<C> crps(const Rows<C>& truth, const Rows<C>& pred,
                             const Rows<C>& scale) const {
    const C low = static_cast<C>(args_.low), high = static_cast<C>(args_.high);
    const auto within = [&](int i) { return fmin(fmax(truth[i], low), high); };
    const bool limited = is_finite<L>(low) || is_finite<L>(high);
    Rows<C> distances, terms, at_low, at_high;
    Rows<int> places;
    // One loop for the limits and the truth, so that there is one copy of the search.
#pragma unroll 1
    for (int stage = limited ? 0 : 2; stage < 3; ++stage) {
      const C limit = stage == 0 ? low : high;
      if (stage < 2 && !is_finite<L>(limit)) continue;
      if (stage < 2) {
        for_rows([&](int i) { distances[i] = limit - pred[i]; });
      } else if (limited) {
        for_rows([&](int i) { distances[i] = within(i) - pred[i]; });
      } else {
        for_rows([&](int i) { distances[i] = truth[i] - pred[i]; });
      }
      if (args_.source.scale.data) {
        for_rows([&](int i) { terms[i] = entry_at<L>(distances[i], fabs(scale[i]), true); });
      } else {
        for_rows([&](int i) { terms[i] = entry_at<L>(distances[i], 1, false); });
      }
      places = tile_.template search<true>(terms);
      const auto found = [&](int i) { return integrals(distances[i], fabs(scale[i]), places[i]); };
      if (stage == 0) for_rows([&](int i) { at_low[i] = found(i).left; });
      if (stage == 1) for_rows([&](int i) { at_high[i] = found(i).right; });
    }
    if (limited) {
      for_rows([&](int i) {
        const C size = fabs(scale[i]);
        terms[i] = crps_from<L>(truth[i], within(i), pred[i],
                                is_finite<L>(low) ? at_low[i] : size * ends_.left,
                                integrals(distances[i], size, places[i]),
                                is_finite<L>(high) ? at_high[i] : size * ends_.right);
      });
      return terms;
    }
    // Without limits the two heights differ by 2 F - 1, and the sum is much shorter.
    for_rows([&](int i) {
      const Sides<L> steps = steps_to(places[i]);
      const C slope = fma(static_cast<C>(tile_.row_of(places[i])), 2 * share_, C{-1});
      const C offset = (steps.right - steps.left) + (ends_.right - ends_.left);
      const C sum = fma(slope, distances[i], fabs(scale[i]) * offset);
      terms[i] = fmin(fabs(sum), infinity<L>());  // fmin turns NaN into +inf.
    });
    return terms;
  }

 private:
  template <class Visit>
  static CPFAST_DEVICE void for_rows(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < kColumnRows; ++i) visit(i);
  }

  static CPFAST_DEVICE Sides<L>* totals() { return &shared_memory<Sides<L>>(); }

  CPFAST_DEVICE Sides<L> steps_to(int place) const {
    return *reinterpret_cast<const Sides<L>*>(reinterpret_cast<const char*>(sums_) + 2 * place);
  }

  CPFAST_DEVICE Sides<L> integrals(C distance, C scale, int place) const {
    return integrals_to<L>(distance, scale, static_cast<C>(tile_.row_of(place)),
                           static_cast<C>(count_), share_, steps_to(place));
  }

  // Sums steps_at over the finite entries, which are [begin, end) and positive from `zero` on. A
  // column's threads each take a stretch on one side. They add it up, and then go over it again
  // from the total of the stretches that lie further in.
  CPFAST_DEVICE void sum_steps(int begin, int zero, int end) const {
    const int shift = tile_.shift, cell = tile_.cell(), own = threadIdx.x >> shift;
    const int length = (end - begin) / ((blockDim.x >> shift) - 1) + 1;
    const int downward = (zero - begin + length - 1) / length;
    const bool up = own >= downward;
    const int inner = up ? downward : 0, skipped = (own - inner) * length, way = up ? 1 : -1;
    const int first = up ? zero + skipped : zero - 1 - skipped, width = 1 << shift;
    const int size = lesser(length, up ? end - first : first + 1 - begin);
    const auto sweep = [&](Sides<L> sum, const auto& visit) {
      C left = 2 * first + 1, right = 2 * (first - count_) + 1;
#pragma unroll 4
      for (int i = 0, at = first * width + cell; i < size; ++i, at += way * width) {
        const C weighed = fabs(tile_.entries()[at]) * (share_ * share_);
        sum = {fma(left, weighed, sum.left), fma(right, weighed, sum.right)};
        left += 2 * way, right += 2 * way;
        visit(at, sum);
      }
      return sum;
    };
    totals()[threadIdx.x] = sweep({}, [](int, const Sides<L>&) {});
    __syncthreads();
    Sides<L> before{};
#pragma unroll 4
    for (int other = inner; other < own; ++other) before = before + totals()[other * width + cell];
    Sides<L>* const sums = sums_ + up * width;
    sweep(before, [&](int at, const Sides<L>& sum) { sums[at] = sum; });
    if (own == 0) sums_[zero * width + cell] = Sides<L>{};
    __syncthreads();
  }

  const CrpsArgs& args_;
  Sides<L>* const sums_;
  const TableTile<C> tile_;
  const int count_;
  C share_;
  Sides<L> ends_;  // the left integral at -inf and the right one at +inf, for a scale of 1
};

// Each of `lanes` lanes, at least kColumnRows of them, gets the sum over them all of the row that
// has its own number, modulo kColumnRows. At each step a lane hands on half of what it still holds.
CPFAST_DEVICE double sum_each_row(Rows<double> terms, int lanes) {
#pragma unroll
  for (int half = kColumnRows / 2; half > 0; half /= 2) {
    const bool upper = threadIdx.x & half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const double kept = upper ? terms[i + half] : terms[i];
      terms[i] = kept + __shfl_xor_sync(kAllLanes, upper ? terms[i] : terms[i + half], half);
    }
  }
#pragma unroll
  for (int flip = kColumnRows; flip < kWarp; flip *= 2) {
    if (flip < lanes) terms[0] += __shfl_xor_sync(kAllLanes, terms[0], flip);
  }
  return terms[0];
}

template <class C>
__global__ void __launch_bounds__(kThreads<C>)
    crps_kernel(const __grid_constant__ CrpsArgs args, int shift) {
  const Source& source = args.source;
  const int64_t begin = blockIdx.x * args.part_cols,
                end = lesser(begin + args.part_cols, source.cols);
  // A narrower tile leaves some of a row's lanes idle.
  const int lane_bits = greater(shift, __ffs(kColumnRows) - 1), lanes = 1 << lane_bits;
  const int lane = threadIdx.x & (lanes - 1), tall = blockDim.x >> lane_bits;
  const int own_row = (threadIdx.x >> lane_bits) * kColumnRows;
  double* const by_sample = args.by_sample + blockIdx.x * source.rows;
#pragma unroll 1
  for (int64_t first_col = begin; first_col < end; first_col += 1 << shift) {
    const int64_t col = first_col + lane;
    const bool exists = lane < 1 << shift && col < end;
    const auto rows_from = [&](int64_t row) {
      return static_cast<int>(lesser<int64_t>(source.rows - row, kColumnRows));
    };
    const auto stretch_at = [&](int64_t row) {
      return Stretch{row, col, exists ? rows_from(row) : 0};
    };
    // These are always read a stretch ahead.
    Rows<C> next_truth = stretch_at(own_row).template read<C>(source.truth);
    Rows<C> next_pred = stretch_at(own_row).template read<C>(source.pred);
    const double weight = exists && args.cell_weights ? __ldg(args.cell_weights + col) : 1;
    const Distribution<C> distribution(args, first_col, shift);
    double by_cell = 0;
#pragma unroll 1
    for (int64_t row = own_row; __any_sync(kAllLanes, row < source.rows);
         row += tall * kColumnRows) {
      Stretch stretch = stretch_at(row);
      if (distribution.is_empty()) stretch.held = 0;
      const bool writes = lane < rows_from(row);
      Rows<C> truth = next_truth;
      const Rows<C> pred = next_pred, scale = stretch.read(source.scale, C{1});
      stretch.keep_observed(source.mask, truth);
      const double so_far = writes && first_col > begin ? by_sample[row + lane] : 0;
      next_truth = stretch_at(row + tall * kColumnRows).template read<C>(source.truth);
      next_pred = stretch_at(row + tall * kColumnRows).template read<C>(source.pred);
      const Rows<C> terms = distribution.crps(truth, pred, scale);
      Rows<double> weighed;
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        by_cell += weighed[i] = truth[i] == truth[i] ? terms[i] : 0;
      }
#pragma unroll
      for (double& term : weighed.at) term *= weight;
      if (__any_sync(kAllLanes, weight <= 0)) {
#pragma unroll
        for (double& term : weighed.at) term = weight > 0 ? term : 0;
      }
      const double sum = sum_each_row(weighed, lanes);
      if (writes) by_sample[row + lane] = so_far + sum;
    }
    double* const totals = &shared_memory<double>();
    totals[threadIdx.x] = by_cell;
    __syncthreads();
    if (own_row > 0 || !exists) continue;
#pragma unroll 4
    for (int other = 1; other < tall; ++other) by_cell += totals[other * lanes + lane];
    args.by_cell[col] = by_cell;
  }
}

template <class C>
void launch_crps(const CrpsArgs& args, void* stream) {
  const Card card = current_card();
  const int64_t rows = args.table.rows, cols = args.source.cols;
  const int64_t blocks = ceil_div(cols, args.part_cols);
  const auto resident = [&](int shift) {
    return resident_blocks(card, tile_bytes<C>(rows, shift));
  };
  // A whole warp of columns has no bank conflicts, but blocks that take turns hide more waiting.
  int shift = resident(5) > 1 ? 5 : 4;
  while (shift > 0 && (resident(shift) == 0 || cols <= 1 << (shift - 1))) --shift;
  const int threads = block_threads(card, blocks, tile_bytes<C>(rows, shift), kThreads<C>);
  launch({"crps", blocks, threads, static_cast<size_t>(tile_bytes<C>(rows, shift, threads))},
         stream, crps_kernel<C>, args, shift);
}

template <class C>
int64_t longest_table() {
  return (current_card().shared_bytes - tile_bytes<C>(0, 0)) / (3 * sizeof(C));
}

}  // namespace

void run(const CrpsArgs& args, void* stream) {
  visit_compute(args.source.compute, [&](auto zero) { launch_crps<decltype(zero)>(args, stream); });
}

int64_t longest_crps(DType compute) {
  return compute == DType::float32 ? longest_table<float>() : longest_table<double>();
}

}  // namespace cpfast::cuda
