// A block takes a part's columns a tile at a time. It copies their tables to shared memory, sums
// the steps of core/crps.h there, and then searches them for every row.
#include "core/crps.h"

#include "cuda/columns.cuh"
#include "cuda/tables.h"

namespace cpfast::cuda {
namespace {

constexpr int kThreads = 512;

// A tile has a total for each thread, and for each column its entries and one more sum than those.
CPFAST_INLINE int64_t tile_bytes(int64_t rows, int shift, int64_t element) {
  return (2 * kThreads + ((3 * rows + 2) << shift)) * element;
}

// The distribution of one of a tile's 1 << shift columns.
template <class C>
class Distribution {
  using L = OneLane<C>;

 public:
  CPFAST_DEVICE Distribution(const CrpsArgs& args, int64_t first_col, int shift)
      : shift_(shift),
        cell_(threadIdx.x & ((1 << shift) - 1)),
        count_(count_of(args.table, first_col + cell_, args.source.cols)),
        share_(C{1} / greater(count_, 1)),
        sums_(totals() + kThreads + cell_),
        entries_(reinterpret_cast<C*>(totals() + kThreads + ((int(args.table.rows) + 1) << shift)) +
                 cell_) {
    __syncthreads();  // The tile before may still be in use.
    copy_tables(args.table, first_col, args.source.cols, shift, entries_ - cell_);
    sum_steps();
  }

  CPFAST_DEVICE bool is_empty() const { return count_ == 0; }

  // In bytes.
  template <int n>
  CPFAST_DEVICE Entries<int, n> places_of(const Entries<C, n>& entries) const {
    return search<true>(entries_, int{sizeof(C)} << shift_, count_, entries);
  }

  CPFAST_DEVICE Sides<L> integrals(C distance, C scale, int place) const {
    const Sides<L> steps = *reinterpret_cast<const Sides<L>*>(reinterpret_cast<char*>(sums_) + 2 * place);
    return integrals_to<L>(distance, scale, static_cast<C>(row_of(place)), static_cast<C>(count_), share_, steps);
  }

 private:
  static CPFAST_DEVICE Sides<L>* totals() { return &shared_memory<Sides<L>>(); }
  CPFAST_DEVICE int row_of(int place) const { return place >> (shift_ + (sizeof(C) == 4 ? 2 : 3)); }

  // A column's threads each take a stretch on one side of 0. They add it up, and then go over it
  // again from the total of the stretches that lie further in.
  CPFAST_DEVICE void sum_steps() const {
    const int own = threadIdx.x >> shift_, length = count_ / ((kThreads >> shift_) - 1) + 1;
    const int zero = row_of(places_of<1>({0})[0]), downward = (zero + length - 1) / length;
    const bool up = own >= downward;
    const int inner = up ? downward : 0, skipped = (own - inner) * length, step = up ? 1 : -1;
    const int first = up ? zero + skipped : zero - 1 - skipped;
    const int size = lesser(length, up ? count_ - first : first + 1);
    const auto sweep = [&](const auto& visit) {
      Sides<L> sum{};
      C at = static_cast<C>(first);
#pragma unroll 4
      for (int i = 0, place = first * (1 << shift_); i < size; ++i, place += step * (1 << shift_), at += step) {
        sum = sum + steps_at<L>(at, static_cast<C>(count_), share_, fabs(entries_[place]));
        visit(place, sum);
      }
      return sum;
    };
    totals()[threadIdx.x] = sweep([](int, const Sides<L>&) {});
    __syncthreads();
    Sides<L> before{};
#pragma unroll 4
    for (int other = inner; other < own; ++other) before = before + totals()[(other << shift_) + cell_];
    Sides<L>* const sums = sums_ + (up << shift_);
    sweep([&](int place, const Sides<L>& sum) { sums[place] = before + sum; });
    if (own == 0) sums_[zero << shift_] = Sides<L>{};
    __syncthreads();
  }

  const int shift_, cell_, count_;
  const C share_;
  Sides<L>* const sums_;
  C* const entries_;
};

// `ends` are the places just inside the infinite entries.
template <class C>
CPFAST_DEVICE Rows<C> crps_of(const CrpsArgs& args, const Distribution<C>& distribution,
                              const Entries<int, 2>& ends, const Stretch& stretch) {
  using L = OneLane<C>;
  const Source& source = args.source;
  Rows<C> truth = stretch.read(source.truth, C{0});
  const Rows<C> pred = stretch.read(source.pred, C{0}), scale = stretch.read(source.scale, C{1});
  stretch.keep_observed(source.mask, truth);
  const C low = static_cast<C>(args.low), high = static_cast<C>(args.high);
  const auto places_at = [&](auto point) {
    Rows<C> entries;
    const auto fill = [&](bool scaled) {
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        entries[i] = entry_at<L>(point(i) - pred[i], fabs(scale[i]), scaled);
      }
    };
    source.scale.data ? fill(true) : fill(false);
    return distribution.places_of(entries);
  };
  const auto to_limit = [&](C limit, int end, auto side) {
    Rows<C> found;
    const auto fill = [&](auto distance, auto place) {
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        found[i] = side(distribution.integrals(distance(i), fabs(scale[i]), place(i)));
      }
    };
    if (is_finite<L>(limit)) {
      const Rows<int> places = places_at([&](int) { return limit; });
      fill([&](int i) { return limit - pred[i]; }, [&](int i) { return places[i]; });
    } else {
      fill([&](int) { return limit; }, [&](int) { return end; });
    }
    return found;
  };
  const Rows<C> at_low = to_limit(low, ends[0], [](const Sides<L>& both) { return both.left; });
  const Rows<C> at_high = to_limit(high, ends[1], [](const Sides<L>& both) { return both.right; });
  const auto within = [&](int i) { return fmin(fmax(truth[i], low), high); };
  const Rows<int> places = places_at(within);
  Rows<C> terms;
#pragma unroll
  for (int i = 0; i < kColumnRows; ++i) {
    const Sides<L> at_truth = distribution.integrals(within(i) - pred[i], fabs(scale[i]), places[i]);
    const C crps = crps_from<L>(truth[i], within(i), pred[i], at_low[i], at_truth, at_high[i]);
    terms[i] = truth[i] == truth[i] ? crps : 0;
  }
  return terms;
}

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
__global__ void __launch_bounds__(kThreads)
    crps_kernel(const __grid_constant__ CrpsArgs args, int shift) {
  const int64_t rows = args.source.rows, begin = blockIdx.x * args.part_cols;
  const int64_t end = lesser(begin + args.part_cols, args.source.cols);
  // A narrower tile leaves some of a row's lanes idle.
  const int lanes = greater(1 << shift, kColumnRows), lane = threadIdx.x & (lanes - 1);
  const int tall = kThreads / lanes, own_row = threadIdx.x / lanes * kColumnRows;
  double* const by_sample = args.by_sample + blockIdx.x * rows;
#pragma unroll 1
  for (int64_t first_col = begin; first_col < end; first_col += 1 << shift) {
    const Distribution<C> distribution(args, first_col, shift);
    const auto ends = distribution.template places_of<2>({{-Limits<C>::largest, Limits<C>::largest}});
    const int64_t col = first_col + lane;
    const bool exists = lane < 1 << shift && col < end;
    const double weight = exists && args.cell_weights ? __ldg(args.cell_weights + col) : 1;
    double by_cell = 0;
#pragma unroll 1
    for (int64_t first = 0; first < rows; first += tall * kColumnRows) {
      const int64_t row = first + own_row;
      const int left = static_cast<int>(lesser<int64_t>(rows - row, kColumnRows));
      if (__all_sync(kAllLanes, left <= 0)) break;
      const bool writes = lane < left;
      const double so_far = writes && first_col > begin ? by_sample[row + lane] : 0;
      const Stretch stretch{row, col, exists && !distribution.is_empty() ? left : 0};
      const Rows<C> terms = crps_of(args, distribution, ends, stretch);
      Rows<double> weighed;
#pragma unroll
      for (int i = 0; i < kColumnRows; ++i) {
        const double term = terms[i];
        by_cell += term;
        weighed[i] = weight > 0 ? weight * term : 0;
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

}  // namespace

void run(const CrpsArgs& args, void* stream) {
  const Source& source = args.source;
  int shift = 5;
  const auto bytes = [&] { return tile_bytes(args.table.rows, shift, element_size(source.compute)); };
  while (shift > 0 && (bytes() > current_card().shared_bytes || source.cols <= 1 << (shift - 1))) --shift;
  visit_compute(source.compute, [&](auto zero) {
    launch({"crps", ceil_div(source.cols, args.part_cols), kThreads, static_cast<size_t>(bytes())},
           stream, crps_kernel<decltype(zero)>, args, shift);
  });
}

int64_t longest_crps(DType compute) {
  const int64_t element = element_size(compute);
  return (current_card().shared_bytes - tile_bytes(0, 0, element)) / (3 * element);
}

}  // namespace cpfast::cuda
