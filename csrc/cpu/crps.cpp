#include "core/crps.h"

#include "cpu/strips.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

// Steps are summed this many at a time, which keeps the rounding of a long table small.
constexpr int kSummedAtOnce = 32;

// The distributions of a vector of cells.
template <class C>
class Distributions {
  using L = Simd<C>;

 public:
  // `sums` has room for one more than the table's rows, and is filled unless already `summed`.
  Distributions(const CrpsArgs& args, const TableStrip<C>& table, Sides<L>* sums, bool summed)
      : table_(table),
        sums_(sums),
        count_(real(table.counts)),
        share_(1 / greater(count_, Real<L>{} + 1)),
        low_(static_cast<C>(args.low)),
        high_(static_cast<C>(args.high)),
        scaled_(args.source.scale.data) {
    if (!summed) sum_steps(sums);
    const Real<L> ends[2] = {Real<L>{} - Limits<C>::largest, Real<L>{} + Limits<C>::largest};
    Key<L> places[2];
    table.template search<true>(ends, places);
    for (int end = 0; end < 2; ++end) ends_[end] = step_at(places[end]);
  }

  // Replaces n truths by their CRPS, and by 0 where they add nothing.
  template <int n>
  void score(Real<L>* truth, const Real<L>* pred, const Real<L>* given_scale) const {
    Real<L> scale[n], within[n], limit[n];
    Sides<L> at_low[n], at_truth[n], at_high[n];
    for (int i = 0; i < n; ++i) {
      scale[i] = scaled_ ? magnitude<L>(given_scale[i]) : Real<L>{} + 1;
      within[i] = lesser(greater(truth[i], Real<L>{} + low_), Real<L>{} + high_);
    }
    const auto to_limit = [&](C value, const Step& end, Sides<L>(&found)[n]) {
      fill(limit, n, Real<L>{} + value);
      if (is_finite<OneLane<C>>(value)) return integrate(limit, pred, scale, found);
      for (int i = 0; i < n; ++i) found[i] = integrals(limit[i], scale[i], end);
    };
    to_limit(low_, ends_[0], at_low);
    to_limit(high_, ends_[1], at_high);
    integrate(within, pred, scale, at_truth);
    for (int i = 0; i < n; ++i) {
      const Real<L> crps =
          crps_from<L>(truth[i], within[i], pred[i], at_low[i].left, at_truth[i], at_high[i].right);
      truth[i] = ((truth[i] == truth[i]) & (count_ > 0)) ? crps : Real<L>{};
    }
  }

 private:
  struct Step {
    Real<L> passed;
    Sides<L> sums;
  };

  CPFAST_INLINE static Real<L> real(Key<L> places) {
    return __builtin_convertvector(__builtin_convertvector(places, Vector<int32_t, 4 * L::width>),
                                   Real<L>);
  }

  // Upward through the positive entries, and then downward through the negative ones.
  void sum_steps(Sides<L>* sums) const {
    const Real<L> count = count_, share = share_;
    const C* const entries = table_.entries;
    const int rows = static_cast<int>(table_.rows);
    Sides<L> total{}, recent{};
    const auto add = [&](int row, C direction) {
      const Real<L> outward = load(entries + row * L::width) * direction;
      const Real<L> at = Real<L>{} + static_cast<C>(row);
      const Real<L> place = ((outward > 0) & (at < count)) ? outward : Real<L>{};
      recent = recent + steps_at<L>(at, count, share, place);
      if (row % kSummedAtOnce == 0) total = total + recent, recent = Sides<L>{};
      return total + recent;
    };
    sums[0] = Sides<L>{};
    for (int row = 0; row < rows; ++row) sums[row + 1] = add(row, 1);
    total = recent = Sides<L>{};
    for (int row = rows - 1; row >= 0; --row) sums[row] = sums[row] + add(row, -1);
  }

  CPFAST_INLINE Step step_at(Key<L> places) const {
    const C* const sums = reinterpret_cast<const C*>(sums_);
    const Key<L> offsets = places * (2 * L::width) + table_.lanes;
    return {real(places), {gather(sums, offsets), gather(sums + L::width, offsets)}};
  }

  CPFAST_INLINE Sides<L> integrals(Real<L> distance, Real<L> scale, const Step& step) const {
    return integrals_to<L>(distance, scale, step.passed, count_, share_, step.sums);
  }

  template <int n>
  __attribute__((noinline)) void integrate(const Real<L> (&to)[n], const Real<L>* pred,
                                           const Real<L> (&scale)[n], Sides<L> (&found)[n]) const {
    Real<L> entries[n];
    Key<L> places[n];
    for (int i = 0; i < n; ++i) entries[i] = entry_at<L>(to[i] - pred[i], scale[i], scaled_);
    table_.template search<true>(entries, places);
    for (int i = 0; i < n; ++i) found[i] = integrals(to[i] - pred[i], scale[i], step_at(places[i]));
  }

  const TableStrip<C> table_;
  const Sides<L>* const sums_;
  const Real<L> count_, share_;
  const C low_, high_;
  const bool scaled_;
  Step ends_[2];  // just inside the infinite entries
};

template <class C>
class CrpsSummer {
  using L = Simd<C>;
  using Doubles = Vector<double>;
  static constexpr int kDoubles = Simd<double>::width;

 public:
  explicit CrpsSummer(const CrpsArgs& args)
      : args_(args),
        source_(args.source),
        widest_(lesser(args.part_cols, round_up(source_.cols, L::width))),
        tables_(widest_, args.table.rows),
        truth_(widest_, kTableRows),
        pred_(widest_, kTableRows),
        scale_(widest_, kTableRows),
        sums_(widest_ / L::width * (args.table.rows + 1)),
        weights_(widest_),
        by_cell_(widest_) {}

  void run(int64_t part) {
    const int64_t col = part * args_.part_cols, size = lesser(widest_, source_.cols - col);
    tables_.put_table(args_.table, source_.cols, {0, col, size});
    for (int64_t i = 0; i < widest_; ++i) {
      weights_[i] = args_.cell_weights && i < size ? args_.cell_weights[col + i] : 1;
      by_cell_[i] = 0;
    }
    for (int64_t first = 0; first < source_.rows; first += kTableRows) {
      const int64_t rows = lesser<int64_t>(kTableRows, source_.rows - first);
      for (int64_t r = 0; r < rows; ++r) read({first + r, col, size}, r);
      Doubles by_sample[kTableRows] = {};
      for (int64_t i = 0; i < size; i += L::width) {
        const auto* const entries = reinterpret_cast<const C*>(tables_[i]);
        const Distributions<C> cells(args_, {args_.table, entries, L::width, col + i, size - i},
                                     sums_ + i / L::width * (args_.table.rows + 1), first > 0);
        int64_t r = 0;
        for (; r + kSearches <= rows; r += kSearches) {
          cells.template score<kSearches>(truth_[i] + r, pred_[i] + r, scale_[i] + r);
        }
        for (; r < rows; ++r) cells.template score<1>(truth_[i] + r, pred_[i] + r, scale_[i] + r);
        add(truth_[i], rows, i, by_sample);
      }
      double* const totals = args_.by_sample + part * source_.rows + first;
      for (int64_t r = 0; r < rows; ++r) totals[r] = sum_of_lanes(by_sample[r]);
    }
    for (int64_t i = 0; i < size; ++i) args_.by_cell[col + i] = by_cell_[i];
  }

 private:
  void read(const Segment& segment, int64_t r) {
    const Segment next{lesser(segment.row + 2, source_.rows - 1), segment.col, segment.size};
    Scratch<C> line;
    const auto put = [&](const Matrix& matrix, const Matrix& mask, Strips<C>& strips) {
      if (!matrix.data) return;
      for (int64_t i = 0; i < segment.size; i += 64 / sizeof(C)) {
        __builtin_prefetch(address_of(matrix, next.row, next.col + i));
      }
      strips.put(r, read_masked(matrix, mask, segment, line), segment.size);
    };
    put(source_.truth, source_.mask, truth_);
    put(source_.pred, {}, pred_);
    put(source_.scale, {}, scale_);
  }

  void add(const Real<L>* terms, int64_t rows, int64_t cell, Doubles* by_sample) {
    for (int half = 0; half < L::width / kDoubles; ++half, cell += kDoubles) {
      const Doubles weights = load(weights_ + cell);
      Doubles sum = load(by_cell_ + cell);
      for (int64_t r = 0; r < rows; ++r) {
        const Doubles term = doubles_of(terms[r], half);
        sum += term;
        by_sample[r] += weights > 0 ? weights * term : Doubles{};
      }
      store(by_cell_ + cell, sum);
    }
  }

  const CrpsArgs& args_;
  const Source& source_;
  const int64_t widest_;
  Strips<C> tables_, truth_, pred_, scale_;
  Buffer<Sides<L>> sums_;
  Buffer<double> weights_, by_cell_;
};

}  // namespace

void crps(const CrpsArgs& args, int threads) {
  const Source& source = args.source;
  threads = threads_for((source.rows + args.table.rows) * source.cols, threads);
  visit_compute(source.compute, [&](auto zero) {
    parallel_for(ceil_div(source.cols, args.part_cols), threads,
                 [&](int64_t begin, int64_t end, int) {
                   CrpsSummer<decltype(zero)> summer(args);
                   for (int64_t part = begin; part < end; ++part) summer.run(part);
                 });
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
