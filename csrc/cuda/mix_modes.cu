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

// A square for each site. It holds two chunks of [row][channel], and at the end [output][row].
struct Square {
  float2 at[kSide / 8][kSide][8];  // the second index is split into runs of 8
  int place;                       // that the site writes
  int padding[7];                  // spreads the sites over the banks

  CPFAST_DEVICE float4& pair_at(int run, int i, int pair) {
    return reinterpret_cast<float4*>(at[run][i])[pair];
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

// It costs nothing, since a tensor core can negate an operand.
CPFAST_DEVICE Right negated(const Right& x) {
  return {{-x.value[0], -x.value[1]}, {-x.rest[0], -x.rest[1]}};
}

// By the real or imaginary part and the run of 8 rows. Each has outputs down and rows across.
template <int kRuns>
using Sums = float[2][kRuns][4];

// Adds the product that `table` names, for the sites that have one.
template <int kRuns>
CPFAST_DEVICE void add_term(const MixModesArgs& args, const Corner& corner, int table,
                            Sums<kRuns>& sums) {
  Square* const squares = &shared_memory<Square>();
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
                        (corner.row + copier.i) * row_stride + int64_t{copier.j} * args.places;
  const float4* weight = reinterpret_cast<const float4*>(args.weights) + (output + me.g) * 4 +
                         me.t + int64_t{mode} * ((channels + 7) / 8) * run_stride;

  // Each register is loaded again as soon as it has been used. With few rows the weights are soon
  // used up, so more of them must be on their way.
  constexpr int kAhead = kRuns == 1 ? 2 : 1;
  float2 inputs[2][kRuns];
  float4 weights[kAhead][2];
  const auto fetch_inputs = [&](int channel) {
#pragma unroll
    for (int k = 0; k < 2; ++k, channel += 8, input += int64_t{8} * args.places) {
      const float2* from = input;
#pragma unroll
      for (int r = 0; r < kRuns; ++r, from += 8 * row_stride) {
        inputs[k][r] = 8 * r < rows && channel + copier.j < channels ? __ldg(from) : float2{};
      }
    }
  };
  const auto fetch_weights = [&](int k, int channel) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      weights[k][m] = 8 * m < outputs && channel < channels ? __ldg(weight + m * kWarp) : float4{};
    }
    weight += run_stride;
  };

  fetch_inputs(0);
#pragma unroll
  for (int k = 0; k < kAhead; ++k) fetch_weights(k, 8 * k);
#pragma unroll 1
  for (int channel = 0; channel < channels; channel += kChunk) {
    const int run = channel / 8 & 2;
#pragma unroll
    for (int i = 0; i < 2 * kRuns; ++i) {
      squares[copier.site].at[run + i % 2][i / 2 * 8 + copier.i][copier.j] = inputs[i % 2][i / 2];
    }
    fetch_inputs(channel + kChunk);
    __syncthreads();
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (outputs <= 0 || channel + 8 * k >= channels) break;
      const float4 upper = weights[k % kAhead][0], lower = weights[k % kAhead][1];
      const Left real = fragment(upper.x, lower.x, upper.z, lower.z);
      const Left imaginary = fragment(upper.y, lower.y, upper.w, lower.w);
      fetch_weights(k % kAhead, channel + 8 * (k + kAhead));
#pragma unroll
      for (int r = 0; r < kRuns; ++r) {
        const float4 x = squares[me.site].pair_at(run + k, 8 * r + me.g, me.t);
        const Right x_real = fragment(x.x, x.z), x_imaginary = fragment(x.y, x.w);
        add_product(sums[0][r], real, x_real);
        add_product(sums[1][r], imaginary, x_real);
        add_product(sums[0][r], imaginary, negated(x_imaginary));
        add_product(sums[1][r], real, x_imaginary);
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
                      static_cast<int>(lesser<int64_t>(args.rows - first_row, 8 * kRuns))};
  const Copier copier;
  const Multiplier me;
  Square* const squares = &shared_memory<Square>();
  if (threadIdx.x < kSites) {
    squares[copier.site].place = look_up(args, MixModesArgs::kWritten, corner.site + copier.site);
  }
  Sums<kRuns> sums{};
  if (corner.site < args.paired_count) {
    add_term<kRuns>(args, corner, MixModesArgs::kConjugated, sums);
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i) sums[1][i / 4][i % 4] *= -1;
  }
  add_term<kRuns>(args, corner, MixModesArgs::kOwn, sums);

#pragma unroll
  for (int i = 0; i < 2 * kRuns; ++i) {
    const int r = i / 2, half = i % 2;
    const float *real = sums[0][r] + 2 * half, *imaginary = sums[1][r] + 2 * half;
    squares[me.site].pair_at(r, me.output + 8 * half + me.g, me.t) = {real[0], imaginary[0],
                                                                      real[1], imaginary[1]};
  }
  __syncthreads();
  const Square& square = squares[copier.site];
  const int rows = square.place < 0 ? 0 : corner.rows - copier.j, output = corner.output + copier.i;
  const int64_t stride = int64_t{8} * args.places;
  float2* result = reinterpret_cast<float2*>(args.result) + square.place +
                   ((corner.row + copier.j) * args.width + output) * args.places;
#pragma unroll 1
  for (int r = 0; 8 * r < rows; ++r, result += stride * args.width) {
#pragma unroll
    for (int i = 0; i < kSide / 8; ++i) {
      if (output + 8 * i < args.width)
        result[i * stride] = square.at[r][8 * i + copier.i][copier.j];
    }
  }
}

}  // namespace

void run(const MixModesArgs& args, void* stream) {
  const int64_t across = ceil_div(args.width, kSide), groups = ceil_div(args.site_count, kSites);
  const bool few = args.rows <= 8;
  const int64_t blocks = ceil_div(args.rows, few ? 8 : kSide) * groups * across;
  launch({"mix_modes", blocks, kThreads, kSites * sizeof(Square)}, stream,
         few ? mix_modes_kernel<1> : mix_modes_kernel<kSide / 8>, args,
         static_cast<unsigned>(across), static_cast<unsigned>(groups));
}

}  // namespace cpfast::cuda
