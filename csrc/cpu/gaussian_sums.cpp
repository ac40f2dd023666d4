#include "cpu/gaussian_terms.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

struct Totals {
  double sums[kGaussianSums];
  int64_t counts[kMaxEdges + 1];
  int64_t invalid;
};

// Adds the sums that need no bin. An entry that does not count gets a z of -1 and a std of 0.
template <bool summed>
CPFAST_INLINE void add_plain_terms(const double* means, const double* stds, const double* truths,
                                   int64_t size, double* zs, double* spreads, double* errors,
                                   Totals& totals) {
  using L = Simd<double>;
  const Doubles zero{};
  Doubles absolute{}, square{}, variance{}, exponent{};
  Key<L> counted{}, observed{};
  LogSum logs;
  for (int64_t i = 0; i < size; i += kDoubles) {
    __builtin_prefetch(means + i + kSegment, 0, 2);
    __builtin_prefetch(stds + i + kSegment, 0, 2);
    __builtin_prefetch(truths + i + kSegment, 0, 2);
    const Doubles mean = load(means + i), given = load(stds + i), truth = load(truths + i);
    // The sum is NaN unless all three are finite.
    const Doubles std = given + (mean * 0 + truth * 0 + given * 0);
    const Doubles divisor = std > 0 ? std : zero + 1;
    const Doubles error = std > 0 ? magnitude<L>(mean - truth) : zero;
    const Doubles spread = std > 0 ? std : zero, z = error / divisor;
    counted -= std > 0;
    observed -= truth == truth;
    store(zs + i, std > 0 ? z : zero - 1);
    if constexpr (!summed) continue;
    absolute += error;
    square += error * error;
    variance += spread * spread;
    exponent += 0.5 * z * z;
    logs.add(divisor);
    store(spreads + i, spread);
    store(errors + i, error);
  }
  totals.invalid += sum_of_lanes(observed - counted);
  if constexpr (!summed) return;
  totals.sums[0] += sum_of_lanes(absolute);
  totals.sums[1] += sum_of_lanes(square);
  totals.sums[2] += sum_of_lanes(variance);
  totals.sums[3] += kHalfLogTwoPi * sum_of_lanes(counted) + logs.total() + sum_of_lanes(exponent);
}

CPFAST_INLINE double sum_of_crps(const double* zs, const double* stds, const double* errors,
                                 int64_t size) {
  constexpr int n = 6;  // Enough to hide the polynomial's latency, and few enough for AVX2.
  Doubles sum{};
  for (int64_t first = 0; first < size; first += n * kDoubles) {
    Doubles excess[n];
    for (int i = 0; i < n; ++i) {
      const int64_t at = first + i * kDoubles;
      excess[i] = at < size ? magnitude<Simd<double>>(load(zs + at)) : Doubles{};
    }
    crps_excess<n>(excess);
    for (int i = 0; i < n; ++i) {
      const int64_t at = first + i * kDoubles;
      if (at < size) sum += load(errors + at) + load(stds + at) * (excess[i] - kOneOverRootPi);
    }
  }
  return sum_of_lanes(sum);
}

template <bool summed>
void add_segment(const GaussianSumsArgs& args, const Bins& bins, const Segment& segment,
                 Totals& totals) {
  Scratch<double> scratch[3];
  const double* mean = read_values(args.mean, segment, scratch[0]);
  const double* std = read_values(args.std, segment, scratch[1]);
  const double* truth = read_masked(args.truth, args.mask, segment, scratch[2]);
  double *const zs = scratch[0].values, *const stds = scratch[1].values;
  double* const errors = scratch[2].values;
  add_plain_terms<summed>(mean, std, truth, segment.size, zs, stds, errors, totals);
  if constexpr (summed) totals.sums[4] += sum_of_crps(zs, stds, errors, segment.size);
  const double* const table = args.table;
  double linear = 0;
  for (int64_t i = 0, size = segment.size; i < size; ++i) {
    if (zs[i] < 0) continue;
    const int bin = bins.of(zs[i]);
    ++totals.counts[bin];
    if constexpr (summed) linear += table[2 * bin] * stds[i] + table[2 * bin + 1] * errors[i];
  }
  totals.sums[5] += linear;
}

void sum_group(const GaussianSumsArgs& args, const Bins& bins, int64_t group, int threads) {
  const Region region{0, args.rows, group * args.group, args.group};
  Buffer<Totals> parts(threads);
  fill<Totals>(parts, threads, {});
  parallel_for(region.segments(), threads, [&](int64_t begin, int64_t end, int part) {
    region.for_segments(begin, end, [&](const Segment& segment, const Segment&) {
      (args.table ? add_segment<true> : add_segment<false>)(args, bins, segment, parts[part]);
    });
  });
  const int bin_count = args.edge_count + 1;
  Totals& all = parts[0];
  for (int part = 1; part < threads; ++part) {
    for (int i = 0; i < kGaussianSums; ++i) all.sums[i] += parts[part].sums[i];
    for (int i = 0; i < bin_count; ++i) all.counts[i] += parts[part].counts[i];
    all.invalid += parts[part].invalid;
  }
  __builtin_memcpy(args.sums + group * kGaussianSums, all.sums, sizeof all.sums);
  __builtin_memcpy(args.counts + group * bin_count, all.counts, bin_count * sizeof(int64_t));
  args.invalid[group] = all.invalid;
}

}  // namespace

void gaussian_sums(const GaussianSumsArgs& args, int threads) {
  const Bins bins(args.edges, args.edge_count);
  parallel_problems(args.cols / args.group, args.rows * args.group, threads,
                    [&](int64_t begin, int64_t end, int inner) {
                      for (int64_t group = begin; group < end; ++group)
                        sum_group(args, bins, group, inner);
                    });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
