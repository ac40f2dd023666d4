// A warp sums each part of a group. Float32 input has its terms worked out in float32, which a card
// does up to 64 times as fast. An entry that float32 could get wrong is redone in float64.
#include "core/gaussian.h"
#include "cuda/entry.cuh"
#include "cuda/parts.h"

namespace cpfast::cuda {
namespace {

constexpr int kWarps = kBlock / kWarp;
constexpr int kLevels = 8;
constexpr int kLeaves = 1 << kLevels;
static_assert(kLeaves == kMaxEdges + 1);

// Between these, no quotient, square or sum of a patch's squares leaves float32's normal range.
constexpr float kLeast = 0x1p-60f, kMost = 0x1p60f;
// In float32, z is within 2^-22 of itself and an edge within 2^-24. If they are further apart than
// this share of z, then float64 has them in the same order.
constexpr float kMargin = 0x1p-20f;

struct GaussianMemory {
  // The edges as a search tree, in which node i has the children 2i and 2i + 1. A level's nodes are
  // adjacent, which spreads a warp's reads over the banks.
  float tree[kLeaves];
  float2 table[kLeaves];
  // One for each warp. The last place takes the entries that are not counted, which saves a branch.
  unsigned histograms[kWarps][kLeaves + 1];
};

struct Totals {
  double sums[kGaussianSums];
  unsigned invalid;
  unsigned* histogram;
};

CPFAST_DEVICE void fill_tables(const GaussianSumsArgs& args, GaussianMemory& memory) {
  static_assert(kBlock == kLeaves);
  const int bin = threadIdx.x;
  const auto slope = [&](int i) {
    return args.table && bin <= args.edge_count
               ? static_cast<float>(__ldg(args.table + 2 * bin + i))
               : 0;
  };
  memory.table[bin] = {slope(0), slope(1)};
  const double edge = bin < args.edge_count ? __ldg(args.edges + bin) : infinity<OneLane<double>>();
  // The search goes by the sign of edge - z, so only a negative edge may have a sign.
  const int node = (kLeaves + bin + 1) >> __ffs(bin + 1);
  memory.tree[bin < kMaxEdges ? node : 0] = edge < 0 ? -1 : fabsf(static_cast<float>(edge));
}

// The card's own approximations, within 2^-22 for the normal numbers that count here.
#ifdef __CUDA_ARCH__
CPFAST_DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CPFAST_DEVICE float quick_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
CPFAST_DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
CPFAST_DEVICE float quick_reciprocal(float x) { return 1 / x; }
CPFAST_DEVICE float quick_log2(float x) { return log2f(x); }
CPFAST_DEVICE float quick_exp2(float x) { return exp2f(x); }
#endif

// 2 (pdf(z) - z (1 - cdf(z))), for which CRPS = |error| + std (that - 1 / sqrt(pi)). Its logarithm
// is a minimax fit on [0, 6], within 1.2e-7 of the CRPS, which falls on from there.
CPFAST_DEVICE float crps_excess(float z) {
  constexpr float fit[] = {-5.22919836e-05f, 0.00022125867f, 0.00299055711f, -0.0428253338f,
                           -0.411704063f,    -1.80815339f,   -0.325748026f};
  float power = fit[0];
#pragma unroll
  for (int i = 1; i < 7; ++i) power = fmaf(power, z, fit[i]);
  return quick_exp2(power);
}

// The bins of a piece's z, searched side by side, and how near each z came to an edge.
CPFAST_DEVICE void search(const float* tree, const Piece<float>& z, Piece<unsigned>& bins,
                          Piece<float>& gaps) {
#pragma unroll
  for (int j = 0; j < kWidth<float>; ++j) {
    unsigned node = 1;
    float nearest = infinity<OneLane<float>>();
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const float gap = tree[node] - z.at[j];
      nearest = fminf(nearest, fabsf(gap));
      node = __funnelshift_l(__float_as_uint(gap), node, 1);  // Appends the sign.
    }
    bins.at[j] = node - kLeaves;
    gaps.at[j] = nearest;
  }
}

CPFAST_DEVICE unsigned bit_of(int i, int j) { return 1u << (i * kWidth<float> + j); }

// Adds the entries that float32 is sure of, and returns a bit for each other one that is observed.
template <int pieces>
CPFAST_DEVICE unsigned add_in_float32(const Values<float, pieces>& means,
                                      const Values<float, pieces>& stds,
                                      const Values<float, pieces>& truths,
                                      const GaussianMemory& memory, Totals& totals) {
  constexpr float log_two = 0.693147180559945309f;
  Values<float, pieces> errors;
  unsigned doubtful = 0;
  for_each_entry<float, pieces>([&](int i, int j) {
    errors(i, j) = fabsf(means(i, j) - truths(i, j));
    if (truths(i, j) == truths(i, j)) doubtful |= bit_of(i, j);
  });
  float sums[kGaussianSums] = {};
#pragma unroll
  for (int i = 0; i < pieces; ++i) {
    Piece<float> zs, gaps;
    Piece<unsigned> bins;
#pragma unroll
    for (int j = 0; j < kWidth<float>; ++j) {
      // The bound also turns a NaN into a number, whose search stays among the bins.
      zs.at[j] = fminf(fabsf(errors(i, j) * quick_reciprocal(stds(i, j))), kMost);
    }
    search(memory.tree, zs, bins, gaps);
#pragma unroll
    for (int j = 0; j < kWidth<float>; ++j) {
      float error = errors(i, j), std = stds(i, j), z = zs.at[j];
      const float2 slopes = memory.table[bins.at[j]];
      const float spread = crps_excess(z) - static_cast<float>(kOneOverRootPi);
      float surprise = fmaf(0.5f * z, z, fmaf(quick_log2(std), log_two, kHalfLogTwoPi));
      const bool sure = (std >= kLeast) & (fmaxf(fmaxf(std, error), z) < kMost) &
                        ((error >= kLeast) | (error == 0)) & (gaps.at[j] >= kMargin * z);
      if (sure) {
        doubtful ^= bit_of(i, j);
      } else {
        error = std = surprise = 0;
        bins.at[j] = kLeaves;
      }
      sums[0] += error;
      sums[1] = fmaf(error, error, sums[1]);
      sums[2] = fmaf(std, std, sums[2]);
      sums[3] += surprise;
      sums[4] += fmaf(std, spread, error);
      sums[5] += fmaf(slopes.x, std, slopes.y * error);
    }
#pragma unroll
    for (int j = 0; j < kWidth<float>; ++j) atomicAdd(totals.histogram + bins.at[j], 1u);
  }
#pragma unroll
  for (int i = 0; i < kGaussianSums; ++i) totals.sums[i] += sums[i];
  return doubtful;
}

CPFAST_DEVICE void add_in_float64(const GaussianSumsArgs& args, double mean, double std,
                                  double truth, Totals& totals) {
  if (gaussian_valid(mean, std, truth)) {
    const int bin =
        add_gaussian_terms(mean, std, truth, args.edges, args.edge_count, args.table, totals.sums);
    atomicAdd(totals.histogram + bin, 1u);
  } else {
    totals.invalid += truth == truth;
  }
}

template <class C, int pieces>
CPFAST_DEVICE void add_patch(const GaussianSumsArgs& args, const Patch<C, pieces>& patch,
                             const GaussianMemory& memory, Totals& totals) {
  const auto mean_bits = fetch(args.mean, patch), std_bits = fetch(args.std, patch);
  const auto truths = widen_truth(args.truth, fetch(args.truth, patch), args.mask,
                                  fetch_mask(args.mask, patch), patch);
  const auto means = widen<C>(args.mean, mean_bits), stds = widen<C>(args.std, std_bits);
  if constexpr (sizeof(C) == 8) {
    for_each_entry<C, pieces>(
        [&](int i, int j) { add_in_float64(args, means(i, j), stds(i, j), truths(i, j), totals); });
  } else {
    // Registers cannot be indexed, so these few entries are read again.
    for (unsigned left = add_in_float32(means, stds, truths, memory, totals); left;
         left &= left - 1) {
      const int entry = __ffs(left) - 1, i = entry / kWidth<C>, j = entry % kWidth<C>;
      const auto read = [row = patch.row_of(i), col = patch.col_of(i, j)](const Matrix& matrix) {
        return entry_or<C>(matrix, row * matrix.row_stride + col * matrix.col_stride, 0);
      };
      add_in_float64(args, read(args.mean), read(args.std), read(args.truth), totals);
    }
  }
}

// Writes args.sums with a leading axis of parts, and adds to args.counts and args.invalid.
template <class C>
__global__ void __launch_bounds__(kBlock, sizeof(C) == 4 ? 2 : 3)
    gaussian_kernel(const GaussianSumsArgs args, const Grid grid) {
  // The terms need most of the registers, so patches are small.
  constexpr int pieces = sizeof(C) == 4 ? 2 : 1;
  GaussianMemory& memory = shared_memory<GaussianMemory>();
  const Team team = team_of(grid);
  unsigned* const histogram = memory.histograms[threadIdx.x / kWarp];
  for (int bin = team.lane; bin <= kLeaves; bin += kWarp) histogram[bin] = 0;
  if constexpr (sizeof(C) == 4) fill_tables(args, memory);
  __syncthreads();
  // With one group, the warps count together, so that fewer atomics queue for its counts.
  const bool together = grid.tiles() == 1 && grid.rows.part * grid.cols.part <= UINT32_MAX / kWarps;
  Totals totals{{}, 0, together ? memory.histograms[0] : histogram};
  for_each_patch<C, pieces>(
      grid, team, [&](const Patch<C, pieces>& patch) { add_patch(args, patch, memory, totals); });
  __syncthreads();
  if (!team.exists) return;
  const int bins = args.edge_count + 1;
  Count* const counts = reinterpret_cast<Count*>(args.counts) + team.tile * bins;
  for (int bin = team.lane; bin < bins; bin += kWarp) {
    if (histogram[bin]) atomicAdd(counts + bin, Count{histogram[bin]});
  }
  if (totals.invalid) {
    atomicAdd(reinterpret_cast<Count*>(args.invalid) + team.tile, Count{totals.invalid});
  }
#pragma unroll
  for (int i = 0; i < kGaussianSums; ++i) {
    const double sum = combine_lanes(args.table ? totals.sums[i] : 0, kWarp, Sum{});
    if (team.lane == 0) args.sums[(team.part * grid.tiles() + team.tile) * kGaussianSums + i] = sum;
  }
}

}  // namespace

void run(const GaussianSumsArgs& args, const Job& job) {
  const Grid& grid = job.plan.grid;
  const bool split = job.plan.algorithm == Algorithm::split;
  GaussianSumsArgs by_part = args;
  if (split) by_part.sums = static_cast<double*>(job.workspace);
  clear(args.counts, grid.tiles() * (args.edge_count + 1), job.stream);
  clear(args.invalid, grid.tiles(), job.stream);
  visit_compute(problem_of(args).compute, [&](auto zero) {
    launch(launch_of("gaussian_sums", job.plan, sizeof(GaussianMemory)), job.stream,
           gaussian_kernel<decltype(zero)>, by_part, grid);
  });
  if (split) {
    sum_parts(by_part.sums, grid.parts(), grid.tiles() * kGaussianSums, args.sums, job.stream);
  }
}

}  // namespace cpfast::cuda
