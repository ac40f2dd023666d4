// Checks every build of the CPU kernels against std::sort and scalar loops, without Python, so
// that it can run under sanitizers and under an emulator of another processor.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/bounds.h"
#include "cpu/kernels.h"
#include "expect.h"
#include "problem.h"

namespace cpfast::wide {
extern const cpu::Kernels kernels;
}

namespace check {
namespace {

using cpu::Algorithm;
using cpu::Kernels;

constexpr Algorithm kAlgorithms[] = {Algorithm::network, Algorithm::bytes, Algorithm::bisect,
                                     Algorithm::bracket, Algorithm::radix};

template <class C>
std::vector<C> sorted_scores(const Problem<C>& p, int64_t row, int64_t rows, int64_t col,
                             int64_t cols) {
  std::vector<C> scores;
  for (int64_t i = 0; i < rows * cols; ++i) {
    const C score = p.score_at((row + i / cols) * p.cols + col + i % cols);
    if (!std::isnan(score)) scores.push_back(score);
  }
  std::sort(scores.begin(), scores.end());
  return scores;
}

template <class C>
C at_percent(const std::vector<C>& sorted, int64_t percent) {
  const size_t rank = ((sorted.size() + 1) * percent + 99) / 100;
  return sorted.empty() ? NAN : rank > sorted.size() ? INFINITY : sorted[rank - 1];
}

template <class C>
void check_columns(const Kernels& kernels, Problem<C>& p) {
  const int64_t percent = 100 - p.pick(p.pick(2) ? 20 : 100), depth = kKeepBlock * (1 + p.pick(4));
  std::vector<C> scores(p.rows * p.cols), values(p.cols), kept(depth * p.cols, NAN);
  std::vector<int64_t> counts(p.cols);
  kernels.scores({p.source(), scores.data()}, kThreads);
  for (size_t i = 0; i < scores.size(); ++i) expect("a score", scores[i], p.score_at(i));

  std::vector<std::vector<C>> sorted;
  kernels.keep_largest({p.source(), depth, kept.data(), counts.data()}, kThreads);
  for (int64_t col = 0; col < p.cols; ++col) {
    const auto& column = sorted.emplace_back(sorted_scores(p, 0, p.rows, col, 1));
    expect("a streamed count", counts[col], column.size());
    for (int64_t i = 0; i < depth; ++i) {
      expect("a kept score", kept[i * p.cols + col], i < counts[col] ? column.rbegin()[i] : NAN);
    }
  }
  for (Algorithm wanted : kAlgorithms) {
    std::fill(values.begin(), values.end(), -7);
    const SelectArgs args{p.source(), 1, {{0, 1, percent, 100}}, values.data(), counts.data()};
    kernels.select(args, cpu::plan(args, wanted), kThreads);
    for (int64_t col = 0; col < p.cols; ++col) {
      expect("a selection", values[col], at_percent(sorted[col], percent));
      expect("a count", counts[col], sorted[col].size());
    }
  }
}

template <class C>
void check_tables(const Kernels& kernels, Problem<C>& p) {
  const int64_t size = p.rows * p.cols;
  const Rank ranks[] = {{0, 1, 30, 100}, {0, 1, 99, 100}};
  std::vector<C> table(size), values(2 * p.cols);
  std::vector<int64_t> counts(p.cols);
  std::vector<int32_t> below(size), through(size);
  kernels.sort({p.source(), 2, ranks, values.data(), counts.data()}, kThreads);
  kernels.sort({p.source(), p.rows, nullptr, table.data(), counts.data()}, kThreads);
  // Few rows search the table in place.
  Source source = p.source();
  source.rows = p.pick(2) ? p.rows : 1;
  kernels.look_up({source, {p.rows, table.data(), counts.data()}, below.data(), through.data()},
                  kThreads);
  for (int64_t col = 0; col < p.cols; ++col) {
    const auto sorted = sorted_scores(p, 0, p.rows, col, 1);
    expect("a sorted count", counts[col], sorted.size());
    for (int r = 0; r < 2; ++r) {
      expect("one of many ranks", values[r * p.cols + col], at_percent(sorted, ranks[r].numerator));
    }
    for (int64_t row = 0, i = col; row < p.rows; ++row, i += p.cols) {
      expect("a sorted score", table[i], row < counts[col] ? sorted[row] : NAN);
      if (row >= source.rows) continue;
      const auto [first, last] = std::equal_range(sorted.begin(), sorted.end(), p.score_at(i));
      expect("the entries below", below[i], p.observed(i) ? first - sorted.begin() : -1);
      expect("the entries up to", through[i], p.observed(i) ? last - sorted.begin() : -1);
    }
  }
}

template <class C>
void check_crps(const Kernels& kernels, const Problem<C>& p, int64_t entries, double low) {
  constexpr int64_t kPart = 2 * kCrpsPartStep;
  const int64_t parts = (p.cols + kPart - 1) / kPart;
  std::vector<C> table(entries * p.cols);
  std::vector<int64_t> counts(p.cols);
  for (size_t i = 0; i < table.size(); ++i) table[i] = C(i / p.cols + i % p.cols % 5) / 4 - 1;
  for (int64_t col = 0; col < p.cols; ++col) counts[col] = entries - col % (entries + 1);
  std::vector<double> by_cell(p.cols), by_sample(parts * p.rows), cells(p.cols), samples(by_sample);
  const Source source{p.rows,        p.cols, p.kCompute,     Score::above, p.truth.matrix,
                      p.pred.matrix, {},     p.scale.matrix, p.mask};
  kernels.crps({source,
                {entries, table.data(), counts.data()},
                low,
                INFINITY,
                nullptr,
                kPart,
                by_cell.data(),
                by_sample.data()},
               kThreads);
  for (int64_t i = 0; i < p.rows * p.cols; ++i) {
    const int64_t col = i % p.cols, m = counts[col];
    if (!p.observed(i) || m == 0) continue;
    const double truth = p.truth.values[i], pred = p.pred.values[i];
    const double scale = p.scale.matrix.data ? p.scale.values[i] : 1;
    const auto member = [&](int64_t j) {
      return std::max(pred + scale * table[j * p.cols + col], low);
    };
    double crps = 0;
    for (int64_t j = 0; j < m; ++j) {
      crps += std::abs(member(j) - truth) / m;
      for (int64_t k = 0; k < j; ++k) crps -= std::abs(member(j) - member(k)) / (m * m);
    }
    if (!std::isfinite(truth + pred + scale)) crps = INFINITY;
    cells[col] += crps, samples[col / kPart * p.rows + i / p.cols] += crps;
  }
  for (size_t i = 0; i < cells.size(); ++i) expect("a cell's CRPS", by_cell[i], cells[i], 1e-5);
  for (size_t i = 0; i < samples.size(); ++i) {
    expect("a sample's CRPS", by_sample[i], samples[i], 1e-5);
  }
}

template <class C>
void check_groups(const Kernels& kernels, Problem<C>& p) {
  const bool per_row = p.pick(2);
  const int64_t groups = p.cols / p.group, percent = 1 + p.pick(100);
  const int64_t pools = groups * (per_row ? p.rows : 1);
  for (Algorithm wanted : kAlgorithms) {
    std::vector<C> values(pools);
    std::vector<int64_t> totals(pools);
    const SelectPooledArgs args{p.source(), p.group, per_row,       {0, 1, percent, 100}, nullptr,
                                nullptr,    nullptr, values.data(), totals.data()};
    kernels.select_pooled(args, cpu::plan(args, wanted), kThreads);
    for (int64_t i = 0; i < pools; ++i) {
      const auto sorted =
          sorted_scores(p, i / groups, per_row ? 1 : p.rows, i % groups * p.group, p.group);
      expect("a pooled selection", values[i], at_percent(sorted, percent));
      expect("a pooled count", totals[i], sorted.size());
    }
  }
  std::vector<double> largest(p.rows * groups), squares(largest), totals(largest), twos(p.cols, 2);
  kernels.reduce_groups(
      {p.source(), p.group, Reduction::maximum, nullptr, largest.data(), totals.data()}, kThreads);
  kernels.reduce_groups(
      {p.source(), p.group, Reduction::sum_of_squares, twos.data(), squares.data(), totals.data()},
      kThreads);
  for (size_t i = 0; i < largest.size(); ++i) {
    const auto sorted = sorted_scores(p, i / groups, 1, i % groups * p.group, p.group);
    double sum = sorted.empty() ? NAN : 0;
    for (double score : sorted) sum += 2 * score * score;
    expect("a maximum", largest[i], sorted.empty() ? NAN : sorted.back());
    expect("a sum of squares", squares[i], sum, 1e-10);
    expect("a total weight", totals[i], 2 * sorted.size());
  }
}

template <class C>
void check_intervals(const Kernels& kernels, Problem<C>& p) {
  using L = OneLane<C>;
  const std::vector<C> radius(p.upper.values.begin(), p.upper.values.begin() + p.cols);
  const Intervals intervals{p.rows, p.cols,         p.kCompute,    p.pred.matrix,
                            {},     p.scale.matrix, radius.data(), radius.data()};
  const int64_t size = p.rows * p.cols;
  std::vector<C> lower(size), upper(size);
  std::vector<int32_t> by_cell(3 * p.cols);
  std::vector<double> widths(p.cols);
  std::vector<int64_t> by_group(2 * size / p.group), threes(p.cols, 3);
  const int weight = p.pick(2) ? 3 : 1;
  kernels.bounds({intervals, lower.data(), upper.data()}, kThreads);
  kernels.coverage(
      {intervals, p.truth.matrix, p.mask, p.group, weight == 3 ? threes.data() : nullptr,
       by_cell.data(), widths.data(), by_group.data()},
      kThreads);
  std::vector<double> summed(p.cols);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t col = i % p.cols;
    const C r = radius[col], pred = p.pred.values[i], truth = p.truth.values[i];
    const C far =
        p.scale.matrix.data ? reach<L, true>(r, p.scale.values[i]) : reach<L, false>(r, r);
    const Interval<L> scalar = interval_around<L>(pred, pred, far, far);
    expect("a lower bound", lower[i], scalar.lower);
    expect("an upper bound", upper[i], scalar.upper);
    if (!p.observed(i) || std::isnan(r)) continue;
    const bool covered = lower[i] <= truth && truth <= upper[i];
    by_cell[col] -= covered;
    by_cell[p.cols + col] -= 1;
    by_cell[2 * p.cols + col] -= std::isnan(lower[i]);
    by_group[i / p.group] -= weight * covered;
    by_group[(size + i) / p.group] -= weight;
    summed[col] += upper[i] > lower[i] ? upper[i] - lower[i] : 0;
  }
  for (int32_t left : by_cell) expect("a cell's surplus count", left, 0);
  for (int64_t left : by_group) expect("a group's surplus weight", left, 0);
  for (int64_t col = 0; col < p.cols; ++col) expect("a width", widths[col], summed[col], 1e-5);
}

template <class C>
void check_sums(const Kernels& kernels, Problem<C>& p) {
  std::vector<double> mean(p.cols), squares(p.cols);
  kernels.update_moments({p.rows, p.cols, p.pred.matrix, 0, mean.data(), squares.data()}, kThreads);
  for (int64_t col = 0; col < p.cols; ++col) {
    double sum = 0, square = 0;
    for (int64_t row = 0; row < p.rows; ++row) {
      const double value = p.pred.values[row * p.cols + col];
      sum += value, square += value * value;
    }
    if (!std::isfinite(sum)) continue;
    expect("a mean", mean[col], sum / p.rows, 1e-10);
    expect("a sum of deviations", squares[col], square - sum * sum / p.rows, 1e-9);
  }
  const double edge = 1, table[4] = {};
  double sums[kGaussianSums], errors = 0;
  int64_t counts[2], invalid, beyond = 0;
  kernels.gaussian_sums({p.rows, p.cols, p.pred.matrix, p.upper.matrix, p.truth.matrix, p.mask,
                         p.cols, 1, &edge, table, sums, counts, &invalid},
                        kThreads);
  for (int64_t i = 0; i < p.rows * p.cols; ++i) {
    const double error = std::abs(static_cast<double>(p.pred.values[i]) - p.truth.values[i]);
    const double std = p.upper.values[i];
    if (!p.observed(i) || !std::isfinite(error + std) || std <= 0) continue;
    errors += error, beyond += error / std > edge;
  }
  expect("a sum of errors", sums[0], errors, 1e-10);
  expect("a bin", counts[1], beyond);
}

template <class C>
bool passes(const Kernels& kernels, unsigned seed, int64_t rows, int64_t cols) {
  Problem<C> problem(seed, rows, cols);
  try {
    check_columns(kernels, problem);
    check_groups(kernels, problem);
    check_intervals(kernels, problem);
    check_sums(kernels, problem);
    check_tables(kernels, problem);
    check_crps(kernels, problem, 1 + seed % 9, seed % 4 < 2 ? -0.5 : -INFINITY);
    return true;
  } catch (const Failure&) {
    std::printf("  %s, seed %u, [%d, %d] of %zu bytes\n", kernels.name, seed, int(rows), int(cols),
                sizeof(C));
    return false;
  }
}

}  // namespace
}  // namespace check

int main() {
  std::vector<const cpfast::cpu::Kernels*> builds;
  for (auto found = cpfast::cpu::supported_kernels(); *found; ++found) builds.push_back(*found);
#ifdef CPFAST_CHECK_WIDE
  builds.push_back(&cpfast::wide::kernels);
#endif
  std::vector<std::pair<int64_t, int64_t>> shapes = {{33, 3100}, {70001, 1}, {700, 150}, {2, 2048}};
  for (int64_t rows : {1, 2, 7, 8, 17, 64, 65, 150, 330}) {
    for (int64_t cols : {1, 3, 8, 15, 16, 33, 64}) shapes.emplace_back(rows, cols);
  }
  int failures = !check::threads_pass();
  for (const auto* kernels : builds) {
    int failed = 0;
    unsigned seed = 0;
    for (const auto& [rows, cols] : shapes) {
      failed += !check::passes<float>(*kernels, seed++, rows, cols);
      failed += !check::passes<double>(*kernels, seed++, rows, cols);
    }
    for (int i = 0; i < 48; ++i) failed += !check::layers_pass(*kernels, seed++);
    std::printf("%s: %u passed, %d failed\n", kernels->name, seed - failed, failed);
    failures += failed;
  }
  return failures != 0;
}
