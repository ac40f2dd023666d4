// The kept modes of a plane are two matrix products, one down it and one across, which run on the
// tensor cores. A warp takes a strip of 32 columns. Its sums from one product are already laid out
// as the left operand of the next, and the plane itself goes straight between memory and registers.
//
// Phases down a plane count from its middle, so a line and its mirror image have conjugate waves.
// That halves the work: their sum meets the real parts, and their difference the imaginary ones.
#include <algorithm>

#include "cuda/mma.cuh"
#include "cuda/team.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kStrip = 32;
constexpr int kForwardWarps = 16;
constexpr int kInverseWarps = 4;
constexpr int kRunsInFlight = 5;  // of a spectrum, so that the usual 17 modes wait for memory once

// The counts of tiles that follow from the arguments.
struct Tiles {
  int strips;
  int pitch;        // of the rows of `across`; its last 4 floats spread them over the cache's banks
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

  // `first` is at `place` in an array of `size` values. Those outside it read as 0.
  static CPFAST_DEVICE Piece load(const float* first, unsigned place = 0, unsigned size = kStrip) {
    if constexpr (kAligned) {
      const float4 all = place < size ? __ldg(reinterpret_cast<const float4*>(first)) : float4{};
      return {{all.x, all.y, all.z, all.w}};
    } else {
      const unsigned room = size - lesser(place, size);
      Piece piece;
#pragma unroll
      for (unsigned j = 0; j < 4; ++j) piece.at[j] = 8 * j < room ? __ldg(first + 8 * j) : 0;
      return piece;
    }
  }

  // `room` is how many columns there are from `first` on.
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

// A lane's place in a line and in that line's mirror image.
template <class Float>
struct Fold {
  Float *upper, *lower;
  int upper_place, lower_place;  // in the plane

  static CPFAST_DEVICE Fold at(const TruncatedDftArgs& args, Float* plane, int line, int column) {
    const int upper = line * args.length + column;
    const int lower = (args.height - 1 - line) * args.length + column;
    return {plane + upper, plane + lower, upper, lower};
  }

  CPFAST_DEVICE Fold inwards(int places) const {
    return {upper + places, lower - places, upper_place + places, lower_place - places};
  }
};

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
  auto next = Fold<const float>::at(args, plane, 2 * (lane % 4), column);
  Values upper[2], lower[2];
  // Past the middle or the end of a line the waves are 0, so any value of the plane will do.
  const auto fetch = [&](int run) {
    const unsigned points = run < tiles.line_runs ? args.points : 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto fold = next.inwards(i * args.length);
      upper[i] = Values::load(fold.upper, fold.upper_place, points);
      lower[i] = Values::load(fold.lower, fold.lower_place, points);
    }
    next = next.inwards(8 * args.length);
  };
  fetch(0);
#pragma unroll 1
  for (int run = 1; run <= tiles.line_runs; ++run) {
    const float4 top = __ldg(waves), bottom = __ldg(waves + kWarp);
    waves += (tiles.down_runs + 1) / 2 * 2 * kWarp;
    float even[4][2], odd[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      even[i / 2][i % 2] = upper[i % 2].at[i / 2] + lower[i % 2].at[i / 2];
      odd[i / 2][i % 2] = upper[i % 2].at[i / 2] - lower[i % 2].at[i / 2];
    }
    fetch(run);
    const Left real = fragment(top.x, bottom.x, top.z, bottom.z);
    const Left imaginary = fragment(top.y, bottom.y, top.w, bottom.w);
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
__global__ void __launch_bounds__(kForwardWarps* kWarp, 1)
    forward_dft_kernel(const TruncatedDftArgs args, const Tiles tiles, const unsigned members) {
  using Values = Piece<kAligned>;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int member = warp % members, first_mode = warp / members * 16;
  const int run_size = (tiles.down_runs + 1) / 2 * 16 * 4;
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
      const float* waves = args.across + (8 * run + lane / 4) * tiles.pitch;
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

  float2* spectrum = reinterpret_cast<float2*>(args.result) + int64_t{blockIdx.x} * tiles.modes;
  // Each thread steps through the modes without a division. A diagonal has one mode to a line.
  const unsigned width = args.diagonal ? 1 : args.kept_across;
  const unsigned step_down = blockDim.x / width, step_across = blockDim.x % width;
  unsigned down = threadIdx.x / width, rest = threadIdx.x % width;
#pragma unroll 1
  for (int mode = threadIdx.x; mode < tiles.modes; mode += blockDim.x) {
    const unsigned across = args.diagonal ? down : rest;
    const float2* share = shares + across / 4 * run_size + 4 * down + across % 4;
    float2 sum = *share;
#pragma unroll 1
    for (unsigned i = 1; i < members; ++i) {
      share += share_size;
      sum = {sum.x + share->x, sum.y + share->y};
    }
    spectrum[mode] = sum;
    const bool wraps = rest + step_across >= width;
    down += step_down + wraps;
    rest += step_across - (wraps ? width : 0);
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
  // The modes across that this lane's mode down has.
  const int begin = args.diagonal ? down : 0;
  const unsigned count = down >= args.kept_down ? 0 : args.diagonal ? 1 : args.kept_across;
  const float2* const line = spectrum + down * count;
  const float* waves =
      args.across + 2 * (4 * runs.begin + lane % 4) * tiles.pitch + Values::column(strip, lane / 4);
  float sums[2][2][4]{};
#pragma unroll 1
  for (int run = runs.begin; run < runs.end; run += kRunsInFlight) {
    float2 modes[kRunsInFlight];
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i) {
      const unsigned across = 4 * (run + i) + lane % 4 - begin;
      modes[i] = across < count ? __ldg(line + across) : float2{};
    }
#pragma unroll
    for (int i = 0; i < kRunsInFlight; ++i, waves += 8 * tiles.pitch) {
      if (run + i == runs.end) break;
      const Values real = Values::load(waves), imaginary = Values::load(waves + tiles.pitch);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        const Left wave =
            fragment(real.at[j], real.at[j + 1], imaginary.at[j], imaginary.at[j + 1]);
        add_product(sums[0][j / 2], wave, fragment(modes[i].x, modes[i].y));
        add_product(sums[1][j / 2], wave, fragment(modes[i].y, -modes[i].x));
      }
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
  for (int run = 0; run < tiles.down_runs; ++run, waves += (tiles.line_runs + 1) / 2 * 2 * kWarp) {
    const float4 wave[2] = {__ldg(waves), __ldg(waves + kWarp)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int part = i / 4, half = i / 2 % 2;
      const float4 left = amplitudes[run][part][half][lane], right = wave[i % 2];
      add_product(sums[i % 2][part][half], fragment(left.x, left.y, left.z, left.w),
                  part ? fragment(right.y, right.w) : fragment(right.x, right.z));
    }
  }
  const int first_line = 8 * first_run + 2 * (lane % 4);
  const auto first = Fold<float>::at(args, plane, first_line, column);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int lines = i / 2 * 8 + i % 2;
    const auto fold = first.inwards(lines * args.length);
    const int room = first_line + lines < tiles.folded ? args.length - column : 0;
    Values upper, lower;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float even = sums[i / 2][0][j / 2][j % 2 * 2 + i % 2];
      const float odd = sums[i / 2][1][j / 2][j % 2 * 2 + i % 2];
      upper.at[j] = even + odd;
      lower.at[j] = even - odd;
    }
    upper.store(fold.upper, lesser(room, args.points - fold.upper_place));
    lower.store(fold.lower, lesser(room, args.points - fold.lower_place));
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
  const int strips = count_of(args.length, kStrip), folded = count_of(args.height, 2);
  const int modes = args.kept_down * (args.diagonal ? 1 : args.kept_across);
  const Tiles tiles{strips,
                    strips * kStrip + 4,
                    folded,
                    count_of(folded, 8),
                    count_of(args.kept_down, 8),
                    count_of(args.kept_across, 4),
                    modes};
  const auto address = reinterpret_cast<uintptr_t>(args.inverse ? args.result : args.input);
  const bool aligned = address % 16 == 0 && args.length % 4 == 0 && args.points % 4 == 0;
  const int64_t planes = args.rows * args.planes;
  if (args.inverse) {
    // A warp for every 16 folded lines, and more only where a block takes much shared memory.
    const int warps =
        lesser(std::max(count_of(folded, 16), count_of(tiles.down_runs, 4)), kInverseWarps);
    launch({"truncated_dft", planes * tiles.strips, warps * kWarp,
            tiles.down_runs * sizeof(Amplitudes)},
           stream, aligned ? inverse_dft_kernel<true> : inverse_dft_kernel<false>, args, tiles,
           warps);
    return;
  }
  const int teams = count_of(args.kept_down, 16);
  const int share_bytes = teams * tiles.across_runs * 16 * 4 * sizeof(float2);
  // Two blocks on a multiprocessor fill each other's pauses, if there are enough planes for that.
  const int warps = planes > current_card().multiprocessors ? kForwardWarps / 2 : kForwardWarps;
  const int most = lesser(warps / teams, TruncatedDftArgs::kSpectrumBytes / share_bytes);
  const int members = count_of(tiles.strips, count_of(tiles.strips, most));
  launch({"truncated_dft", planes, teams * members * kWarp, size_t{1} * members * share_bytes},
         stream, aligned ? forward_dft_kernel<true> : forward_dft_kernel<false>, args, tiles,
         static_cast<unsigned>(members));
}

}  // namespace cpfast::cuda
