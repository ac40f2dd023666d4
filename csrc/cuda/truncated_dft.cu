// The kept modes of a plane are two matrix products, one down it and one across, which run on the
// tensor cores. A warp takes a strip of 32 columns. Its sums from one product are already laid out
// as the left operand of the next, and the plane itself goes straight between memory and registers.
//
// Phases down a plane count from its middle, so a line and its mirror image have conjugate waves.
// Their sum meets the waves' real parts, and their difference the imaginary ones, for half the
// work.
#include <algorithm>

#include "cuda/mma.cuh"
#include "cuda/team.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kStrip = 32;
constexpr int kForwardWarps = 8;
constexpr int kInverseWarps = 4;

// The counts of tiles that follow from the arguments.
struct Tiles {
  int strips;
  int folded;       // lines, from the first to the middle
  int line_runs;    // of 8 folded lines
  int down_runs;    // of 8 modes
  int across_runs;  // of 4 modes
  int modes;        // of a spectrum
};

// A strip's line has 8 pieces. One that is aligned has adjacent columns, and is one access. Any
// other has every eighth column, so that adjacent lanes still have adjacent ones.
template <bool kAligned>
struct Piece {
  float at[4];

  static CPFAST_DEVICE int column(int strip, int piece) {
    return strip * kStrip + piece * (kAligned ? 4 : 1);
  }

  // `room` is how many values exist from `first` on. The others read as 0.
  static CPFAST_DEVICE Piece load(const float* first, int room = kStrip) {
    if constexpr (kAligned) {
      const float4 all = room > 0 ? __ldg(reinterpret_cast<const float4*>(first)) : float4{};
      return {{all.x, all.y, all.z, all.w}};
    } else {
      Piece piece;
#pragma unroll
      for (int j = 0; j < 4; ++j) piece.at[j] = 8 * j < room ? __ldg(first + 8 * j) : 0;
      return piece;
    }
  }

  CPFAST_DEVICE void store(float* first, int room) const {
    if constexpr (kAligned) {
      if (room > 0) *reinterpret_cast<float4*>(first) = {at[0], at[1], at[2], at[3]};
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (8 * j < room) first[8 * j] = at[j];
      }
    }
  }
};

// How many values a line has from `column` on. It is 0 or less past the middle.
CPFAST_DEVICE int room_of(const TruncatedDftArgs& args, const Tiles& tiles, int folded, int line,
                          int column) {
  return folded < tiles.folded ? lesser(args.length, args.points - line * args.length) - column : 0;
}

// The runs of modes across that meet the `count` modes down from `first` on.
struct Runs {
  int begin, end;

  CPFAST_DEVICE Runs(const TruncatedDftArgs& args, const Tiles& tiles, int first, int count)
      : begin(args.diagonal ? first / 4 : 0),
        end(args.diagonal ? lesser((first + count) / 4, tiles.across_runs) : tiles.across_runs) {}
};

// Sums for 16 modes down and a strip's columns, by the part of the wave and the value of a piece.
using Columns = float[2][4][4];

template <bool kAligned>
CPFAST_DEVICE void sum_down(const TruncatedDftArgs& args, const Tiles& tiles, const float* plane,
                            int strip, int first_mode, Columns& sums) {
  using Values = Piece<kAligned>;
  const int lane = threadIdx.x % kWarp, column = Values::column(strip, lane / 4);
  const float4* waves = reinterpret_cast<const float4*>(args.down) + 4 * first_mode + lane;
  Values upper[2], lower[2];
  float4 wave[2];
  const auto fetch = [&](int run) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int line = 8 * run + 2 * (lane % 4) + i, mirror = args.height - 1 - line;
      upper[i] = Values::load(plane + (line * args.length + column),
                              room_of(args, tiles, line, line, column));
      lower[i] = Values::load(plane + (mirror * args.length + column),
                              room_of(args, tiles, line, mirror, column));
      wave[i] = __ldg(waves + (run * static_cast<int>(round_up(tiles.down_runs, 2)) + i) * kWarp);
    }
  };
  fetch(0);
#pragma unroll 1
  for (int run = 1; run <= tiles.line_runs; ++run) {
    const Left real = fragment(wave[0].x, wave[1].x, wave[0].z, wave[1].z);
    const Left imaginary = fragment(wave[0].y, wave[1].y, wave[0].w, wave[1].w);
    float even[4][2], odd[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      even[i / 2][i % 2] = upper[i % 2].at[i / 2] + lower[i % 2].at[i / 2];
      odd[i / 2][i % 2] = upper[i % 2].at[i / 2] - lower[i % 2].at[i / 2];
    }
    if (run < tiles.line_runs) fetch(run);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      add_product(sums[0][j], real, fragment(even[j][0], even[j][1]));
      add_product(sums[1][j], imaginary, fragment(odd[j][0], odd[j][1]));
    }
  }
}

// A block takes a plane, with a team of warps for every 16 modes down. A team shares out the
// strips. Shared memory holds each member's sums, as [member][run across][mode down][4].
template <bool kAligned>
__global__ void __launch_bounds__(kForwardWarps* kWarp, 2)
    forward_dft_kernel(const TruncatedDftArgs args, const Tiles tiles, const int members) {
  using Values = Piece<kAligned>;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int member = warp % members, first_mode = warp / members * 16;
  const int run_size = static_cast<int>(round_up(args.kept_down, 16)) * 4;
  const int share_size = tiles.across_runs * run_size;
  float2* const shares = &shared_memory<float2>();
  const float* const plane = args.input + int64_t{blockIdx.x} * args.points;
  const Runs runs(args, tiles, first_mode, 16);

#pragma unroll 1
  for (int strip = member; strip < tiles.strips; strip += members) {
    Columns columns{};
    sum_down<kAligned>(args, tiles, plane, strip, first_mode, columns);
#pragma unroll 1
    for (int run = runs.begin; run < runs.end; ++run) {
      const float* waves = args.across + (8 * run + lane / 4) * tiles.strips * kStrip;
      const Values even = Values::load(waves + Values::column(strip, lane % 4 * 2));
      const Values odd = Values::load(waves + Values::column(strip, lane % 4 * 2 + 1));
      float sums[2][4]{};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float* left = columns[i % 2][i / 2];
        add_product(sums[i % 2], fragment(left[0], left[2], left[1], left[3]),
                    fragment(even.at[i / 2], odd.at[i / 2]));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float2& share =
            shares[member * share_size + run * run_size + 4 * first_mode + i * kWarp + lane];
        const float2 before = strip == member ? float2{} : share;
        share = {before.x + (sums[0][2 * i] - sums[1][2 * i + 1]),
                 before.y + (sums[0][2 * i + 1] + sums[1][2 * i])};
      }
    }
  }
  __syncthreads();

  const int count = tiles.modes;
  float2* const spectrum = reinterpret_cast<float2*>(args.result) + int64_t{blockIdx.x} * count;
#pragma unroll 1
  for (unsigned mode = threadIdx.x; mode < static_cast<unsigned>(count); mode += blockDim.x) {
    const unsigned down = args.diagonal ? mode : mode / args.kept_across;
    const unsigned across = mode % args.kept_across;
    const float2* share = shares + across / 4 * run_size + 4 * down + across % 4;
    float2 sum{};
#pragma unroll 1
    for (int i = 0; i < members; ++i, share += share_size)
      sum = {sum.x + share->x, sum.y + share->y};
    spectrum[mode] = sum;
  }
}

// What 8 modes down amount to at a strip's columns, as left operands: by part, half and lane.
using Amplitudes = float4[2][2][kWarp];

template <bool kAligned>
CPFAST_DEVICE void spread_across(const TruncatedDftArgs& args, const Tiles& tiles,
                                 const float2* spectrum, int strip, int first_mode,
                                 Amplitudes& amplitudes) {
  using Values = Piece<kAligned>;
  const int lane = threadIdx.x % kWarp, down = first_mode + lane / 4;
  const Runs runs(args, tiles, first_mode, 8);
  const auto fetch = [&](int run) {
    const int across = 4 * run + lane % 4;
    const bool kept =
        down < args.kept_down && (args.diagonal ? across == down : across < args.kept_across);
    return kept ? __ldg(spectrum + (args.diagonal ? 0 : down * args.kept_across) + across)
                : float2{};
  };
  float sums[2][2][4]{};
  float2 next = fetch(runs.begin);
#pragma unroll 1
  for (int run = runs.begin; run < runs.end; ++run) {
    const int stride = tiles.strips * kStrip;
    const float* waves =
        args.across + 2 * (4 * run + lane % 4) * stride + Values::column(strip, lane / 4);
    const Values real = Values::load(waves), imaginary = Values::load(waves + stride);
    const float2 mode = next;
    next = fetch(run + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int j = 2 * half;
      const Left wave = fragment(real.at[j], real.at[j + 1], imaginary.at[j], imaginary.at[j + 1]);
      add_product(sums[0][half], wave, fragment(mode.x, mode.y));
      add_product(sums[1][half], wave, fragment(mode.y, -mode.x));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* sum = sums[i / 2][i % 2];
    amplitudes[i / 2][i % 2][lane] = {sum[0], sum[2], sum[1], sum[3]};
  }
}

// Writes two runs of folded lines, and their mirror images.
template <bool kAligned>
CPFAST_DEVICE void spread_down(const TruncatedDftArgs& args, const Tiles& tiles,
                               const Amplitudes* amplitudes, int strip, int first_run,
                               float* plane) {
  using Values = Piece<kAligned>;
  const int lane = threadIdx.x % kWarp, column = Values::column(strip, lane / 4);
  const float4* waves = reinterpret_cast<const float4*>(args.down) + first_run * kWarp + lane;
  float sums[2][2][2][4]{};  // [run of lines][part][half]
#pragma unroll 1
  for (int run = 0; run < tiles.down_runs; ++run, waves += round_up(tiles.line_runs, 2) * kWarp) {
    const float4 wave[2] = {__ldg(waves), __ldg(waves + kWarp)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int part = i / 4, half = i / 2 % 2;
      const float4 left = amplitudes[run][part][half][lane], right = wave[i % 2];
      add_product(sums[i % 2][part][half], fragment(left.x, left.y, left.z, left.w),
                  part ? fragment(right.y, right.w) : fragment(right.x, right.z));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int line = 8 * (first_run + i / 2) + 2 * (lane % 4) + i % 2;
    const int mirror = args.height - 1 - line;
    Values upper, lower;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float even = sums[i / 2][0][j / 2][j % 2 * 2 + i % 2];
      const float odd = sums[i / 2][1][j / 2][j % 2 * 2 + i % 2];
      upper.at[j] = even + odd;
      lower.at[j] = even - odd;
    }
    upper.store(plane + (line * args.length + column), room_of(args, tiles, line, line, column));
    lower.store(plane + (mirror * args.length + column),
                room_of(args, tiles, line, mirror, column));
  }
}

// A block takes a strip. Its warps share out the modes down, and then the lines.
template <bool kAligned>
__global__ void __launch_bounds__(kInverseWarps* kWarp, 5)
    inverse_dft_kernel(const TruncatedDftArgs args, const Tiles tiles, const int warps) {
  const int warp = threadIdx.x / kWarp, strip = blockIdx.x % tiles.strips;
  const int64_t plane = blockIdx.x / tiles.strips;
  const float2* const spectrum = reinterpret_cast<const float2*>(args.input) + plane * tiles.modes;
  Amplitudes* const amplitudes = &shared_memory<Amplitudes>();
#pragma unroll 1
  for (int run = warp; run < tiles.down_runs; run += warps) {
    spread_across<kAligned>(args, tiles, spectrum, strip, 8 * run, amplitudes[run]);
  }
  __syncthreads();
#pragma unroll 1
  for (int run = 2 * warp; run < tiles.line_runs; run += 2 * warps) {
    spread_down<kAligned>(args, tiles, amplitudes, strip, run, args.result + plane * args.points);
  }
}

int count_of(int size, int tile) { return static_cast<int>(ceil_div(size, tile)); }

}  // namespace

void run(const TruncatedDftArgs& args, void* stream) {
  const int folded = count_of(args.height, 2);
  const Tiles tiles{
      count_of(args.length, kStrip), folded,
      count_of(folded, 8),           count_of(args.kept_down, 8),
      count_of(args.kept_across, 4), args.kept_down * (args.diagonal ? 1 : args.kept_across)};
  const auto address = reinterpret_cast<uintptr_t>(args.inverse ? args.result : args.input);
  const bool aligned = address % 16 == 0 && args.length % 4 == 0 && args.points % 4 == 0;
  const int64_t planes = args.rows * args.planes;
  if (args.inverse) {
    const int warps = lesser(std::max(tiles.down_runs, count_of(folded, 16)), kInverseWarps);
    launch({"truncated_dft", planes * tiles.strips, warps * kWarp,
            tiles.down_runs * sizeof(Amplitudes)},
           stream, aligned ? inverse_dft_kernel<true> : inverse_dft_kernel<false>, args, tiles,
           warps);
    return;
  }
  const int teams = count_of(args.kept_down, 16);
  const int share_bytes = teams * tiles.across_runs * 16 * 4 * sizeof(float2);
  const int most = lesser(kForwardWarps / teams, TruncatedDftArgs::kSpectrumBytes / share_bytes);
  const int members = count_of(tiles.strips, count_of(tiles.strips, most));
  launch({"truncated_dft", planes, teams * members * kWarp, size_t{1} * members * share_bytes},
         stream, aligned ? forward_dft_kernel<true> : forward_dft_kernel<false>, args, tiles,
         members);
}

}  // namespace cpfast::cuda
