// Each mode's product runs on the tensor cores, as four real ones. A block takes four
// sites, because four adjacent places fill a sector of memory, and turns them round in shared
// memory. A warp has one site and 16 outputs, and streams weights that no other warp there reads.
#include "cuda/mma.cuh"
#include "cuda/team.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kSites = 4;
constexpr int kThreads = 256;
constexpr int kSide = 32;   // a block's outputs, and the most rows that it takes
constexpr int kChunk = 16;  // the channels between two barriers

// A square for each site, in runs of 8 along its second index. The padding spreads the sites over
// the banks. It holds two chunks of [row][channel], and at the end [output][row].
struct Squares {
  float2 values[kSites][kSide * kSide + 4];

  CPFAST_DEVICE float2& at(int site, int i, unsigned j) {
    return values[site][(j / 8 * kSide + i) * 8 + j % 8];
  }
  CPFAST_DEVICE float4& pair_at(int site, int i, unsigned j) {
    return reinterpret_cast<float4&>(at(site, i, j));
  }
};

// The first of a block's rows, outputs and sites, and how many rows it has.
struct Corner {
  int64_t row;
  int output, site, rows;
};

// Threads copy between the two memories with the site fastest, then a square's second index.
struct Copier {
  int site = threadIdx.x % kSites, j = threadIdx.x / kSites % 8, i = threadIdx.x / kWarp;
};

// A thread multiplies as lane (g, t) of mma.cuh.
struct Multiplier {
  int site = threadIdx.x / kWarp % kSites, output = threadIdx.x / kWarp / kSites * 16;
  int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
};

CPFAST_DEVICE int look_up(const MixModesArgs& args, int table, int site) {
  return site < args.site_count ? __ldg(args.sites + int64_t{table} * args.site_count + site) : -1;
}

// By the real or imaginary part and the run of 8 rows. Each has outputs down and rows across.
template <int kRuns>
using Sums = float[2][kRuns][4];

// Adds the product that `table` names, for the sites that have one.
template <int kRuns>
CPFAST_DEVICE void add_term(const MixModesArgs& args, const Corner& corner, int table,
                            Sums<kRuns>& sums) {
  Squares& squares = shared_memory<Squares>();
  const Copier copier;
  const Multiplier me;
  const int place = look_up(args, table, corner.site + copier.site);
  const int mode = look_up(args, table + 1, corner.site + me.site);

  const int channels = args.channels, output = corner.output + me.output;
  const int outputs = mode < 0 ? 0 : args.width - output;
  const int rows = place < 0 ? 0 : corner.rows - copier.i;
  const int64_t row_stride = int64_t{args.input_width} * args.places;
  const int run_stride = (args.width + 7) / 8 * kWarp;
  const float2* input = reinterpret_cast<const float2*>(args.input) + place +
                        (corner.row + copier.i) * row_stride + copier.j * args.places;
  const float4* weight = reinterpret_cast<const float4*>(args.weights) + (output + me.g) * 4 +
                         me.t + int64_t{mode} * ((channels + 7) / 8) * run_stride;

  // Each register is loaded again as soon as it has been used, a chunk ahead.
  float2 inputs[2][kRuns];
  float4 weights[2][2];
  const auto fetch_inputs = [&](int k, int channel) {
    const float2* from = input;
#pragma unroll
    for (int r = 0; r < kRuns; ++r, from += 8 * row_stride) {
      inputs[k][r] = 8 * r < rows && channel + copier.j < channels ? __ldg(from) : float2{};
    }
    input += 8 * args.places;
  };
  const auto fetch_weights = [&](int k, int channel) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      weights[k][m] = 8 * m < outputs && channel < channels ? __ldg(weight + m * kWarp) : float4{};
    }
    weight += run_stride;
  };

#pragma unroll
  for (int k = 0; k < 2; ++k) {
    fetch_inputs(k, 8 * k);
    fetch_weights(k, 8 * k);
  }
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += kChunk) {
    const int buffer = channel % kSide;
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        squares.at(copier.site, 8 * r + copier.i, buffer + 8 * k + copier.j) = inputs[k][r];
      }
      fetch_inputs(k, channel + kChunk + 8 * k);
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (outputs <= 0 || channel + 8 * k >= channels) break;
      const float4 upper = weights[k][0], lower = weights[k][1];
      const Left real = fragment(upper.x, lower.x, upper.z, lower.z);
      const Left imaginary = fragment(upper.y, lower.y, upper.w, lower.w);
      fetch_weights(k, channel + kChunk + 8 * k);
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        const float4 x = squares.pair_at(me.site, 8 * r + me.g, buffer + 8 * k + 2 * me.t);
        add_product(sums[0][r], real, fragment(x.x, x.z));
        add_product(sums[1][r], imaginary, fragment(x.x, x.z));
        add_product(sums[0][r], imaginary, fragment(-x.y, -x.w));
        add_product(sums[1][r], real, fragment(x.y, x.w));
      }
    }
  }
  __syncthreads();
}

template <int kRuns>
__global__ void __launch_bounds__(kThreads, 2)
    mix_modes_kernel(const MixModesArgs args, const unsigned across, const unsigned groups) {
  const int64_t first_row = int64_t{blockIdx.x / across / groups} * 8 * kRuns;
  const Corner corner{first_row, static_cast<int>(blockIdx.x % across * kSide),
                      static_cast<int>(blockIdx.x / across % groups * kSites),
                      static_cast<int>(lesser<int64_t>(args.rows - first_row, kSide))};
  const Copier copier;
  const Multiplier me;
  Sums<kRuns> sums{};
  if (corner.site < args.paired_count) {
    add_term<kRuns>(args, corner, MixModesArgs::kConjugated, sums);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) sums[1][i / 4][i % 4] *= -1;
  }
  add_term<kRuns>(args, corner, MixModesArgs::kOwn, sums);

  Squares& squares = shared_memory<Squares>();
  const int place = look_up(args, MixModesArgs::kWritten, corner.site + copier.site);
#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    const int r = i / 2, half = i % 2;
    const float *real = sums[0][r] + 2 * half, *imaginary = sums[1][r] + 2 * half;
    squares.pair_at(me.site, me.output + 8 * half + me.g, 8 * r + 2 * me.t) = {
        real[0], imaginary[0], real[1], imaginary[1]};
  }
  __syncthreads();
  if (place < 0) return;
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) {
    const int output = i % 4 * 8 + copier.i, row = i / 4 * 8 + copier.j;
    if (corner.output + output >= args.width || row >= corner.rows) continue;
    const int64_t spectrum = (corner.row + row) * args.width + corner.output + output;
    reinterpret_cast<float2*>(args.result)[spectrum * args.places + place] =
        squares.at(copier.site, output, row);
  }
}

}  // namespace

void run(const MixModesArgs& args, void* stream) {
  const bool few = args.rows <= 16;
  const int64_t across = ceil_div(args.width, kSide), groups = ceil_div(args.site_count, kSites);
  const int64_t blocks = ceil_div(args.rows, few ? 8 : kSide) * groups * across;
  launch({"mix_modes", blocks, kThreads, sizeof(Squares)}, stream,
         few ? mix_modes_kernel<1> : mix_modes_kernel<kSide / 8>, args,
         static_cast<unsigned>(across), static_cast<unsigned>(groups));
}

}  // namespace cpfast::cuda
