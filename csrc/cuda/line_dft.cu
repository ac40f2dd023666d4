// A warp multiplies 16 lines by the matrix, on the tensor cores. They are the "points" of
// slices.cuh, so none can spoil another. The matrix is small, and comes from the first-level cache.
#include "cuda/operations.h"
#include "cuda/slices.cuh"

namespace cpfast::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kSlices = 2;  // that are read, and that are made, at a time
constexpr int kBlocks = kSlices * kSlice / kColumns;

// One side of the product, as a lane sees its two lines.
struct Side {
  int64_t starts[2];
  int lengths[2];  // 0 for a line past the last
  int64_t step;

  // Calls visit(value, place, inside) for the lane's values of the slices from entry `first` on.
  template <class Visit>
  CPFAST_DEVICE void walk(Slice* slices, int first, Visit visit) const {
    const int entry = first + first_channel();
    unrolled<2>([&](int line) {
      int64_t place = starts[line] + entry * step;
      unrolled<4 * kSlices>([&](int i) {
        visit(slices[i / 4](i % 4, line), place, 4 * i < lengths[line] - entry);
        place += 4 * step;
      });
    });
  }

  CPFAST_DEVICE void read(const float* values, int first, bool wanted, Slice* slices) const {
    walk(slices, first, [&](float& value, int64_t place, bool inside) {
      value = wanted && inside ? values[place] : 0;
    });
  }
};

__global__ void __launch_bounds__(kWarps* kWarp)
    line_dft_kernel(const LineDftArgs args, const unsigned lines) {
  const unsigned tile = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const unsigned inner = args.inner, width = args.width, per_plane = args.outer * inner;
  Side field{{}, {}, inner}, spectra{{}, {}, 1};
  unrolled<2>([&](int i) {
    const unsigned line = tile * kTilePoints + lane_index() / 4 + 8 * i, plane = line / per_plane;
    field.starts[i] = int64_t{line - line % inner} * args.size + line % inner;
    spectra.starts[i] =
        int64_t{(plane / width * per_plane + line % per_plane) * width + plane % width} *
        args.terms;
    field.lengths[i] = line < lines ? args.size : 0;
    spectra.lengths[i] = line < lines ? args.terms : 0;
  });
  const Side from = args.inverse ? spectra : field, to = args.inverse ? field : spectra;
  const int depth = args.inverse ? args.terms : args.size;
  const int columns = args.inverse ? args.size : args.terms;
  const Quad* blocks = reinterpret_cast<const Quad*>(args.matrix) + lane_index();
#pragma unroll 1
  for (int column = 0; column < columns; column += kSlices * kSlice) {
    Slice sums[kSlices], source[kSlices];
    to.read(args.result, column, args.add, sums);
#pragma unroll 1
    for (int row = 0; row < depth; row += kSlices * kSlice) {
      from.read(args.input, row, true, source);
      unrolled<kSlices>([&](int s) {
        add_slice_product<kBlocks>(sums, source[s], blocks);
        blocks += kBlocks * kWarp;
      });
    }
    to.walk(sums, column, [&](float value, int64_t place, bool inside) {
      if (inside) args.result[place] = value;
    });
  }
}

}  // namespace

void run(const LineDftArgs& args, void* stream) {
  const int64_t lines = args.rows * args.width * args.outer * args.inner;
  if (lines > INT32_MAX) throw std::length_error("line_dft: the field has too many lines");
  launch({"line_dft", ceil_div(lines, kWarps * kTilePoints), kWarps * kWarp}, stream,
         line_dft_kernel, args, static_cast<unsigned>(lines));
}

}  // namespace cpfast::cuda
