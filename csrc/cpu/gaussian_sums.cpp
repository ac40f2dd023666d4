#include "core/gaussian.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {
namespace {

struct Totals {
  double sums[kGaussianSums];
  int64_t counts[kMaxEdges + 1];
  int64_t invalid;
};

void add_segment(const GaussianSumsArgs& args, const Segment& segment, Totals& totals) {
  Scratch<double> scratch[3];
  const double* mean = read_values(args.mean, segment, scratch[0]);
  const double* std = read_values(args.std, segment, scratch[1]);
  const double* truth = read_masked(args.truth, args.mask, segment, scratch[2]);
  double sums[kGaussianSums] = {};
  for (int64_t i = 0; i < segment.size; ++i) {
    if (gaussian_valid(mean[i], std[i], truth[i])) {
      ++totals.counts[add_gaussian_terms(mean[i], std[i], truth[i], args.edges, args.edge_count,
                                         args.table, sums)];
    } else {
      totals.invalid += truth[i] == truth[i];
    }
  }
  for (int i = 0; i < kGaussianSums; ++i) totals.sums[i] += sums[i];
}

void sum_group(const GaussianSumsArgs& args, int64_t group, int threads) {
  const Region region{0, args.rows, group * args.group, args.group};
  Buffer<Totals> parts(threads);
  fill<Totals>(parts, threads, {});
  parallel_for(region.segments(), threads, [&](int64_t begin, int64_t end, int part) {
    region.for_segments(begin, end, [&](const Segment& segment, const Segment&) {
      add_segment(args, segment, parts[part]);
    });
  });
  const int bins = args.edge_count + 1;
  Totals& all = parts[0];
  for (int part = 1; part < threads; ++part) {
    for (int i = 0; i < kGaussianSums; ++i) all.sums[i] += parts[part].sums[i];
    for (int i = 0; i < bins; ++i) all.counts[i] += parts[part].counts[i];
    all.invalid += parts[part].invalid;
  }
  __builtin_memcpy(args.sums + group * kGaussianSums, all.sums, sizeof all.sums);
  __builtin_memcpy(args.counts + group * bins, all.counts, bins * sizeof(int64_t));
  args.invalid[group] = all.invalid;
}

}  // namespace

void gaussian_sums(const GaussianSumsArgs& args, int threads) {
  parallel_problems(args.cols / args.group, args.rows * args.group, threads,
                    [&](int64_t begin, int64_t end, int inner) {
                      for (int64_t group = begin; group < end; ++group)
                        sum_group(args, group, inner);
                    });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
