// Rows must be folded in order, so a thread takes a piece of columns through all of them.
#include "core/moments.h"
#include "cuda/patch.cuh"

namespace cpfast::cuda {
namespace {

// Deeper than other patches, since there is one operand to keep in flight.
constexpr int kRows = 8;

__global__ void __launch_bounds__(kBlock)
    moments_kernel(const UpdateMomentsArgs args, const Grid grid) {
  const Team team = team_of(grid);
  const int64_t col = team.cols.begin + team.lane * kWidth<double>;
  if (!team.exists || col >= args.cols) return;
  const Patch<double, 1> cells(0, col, 0, 0, 1, args.cols);
  Values<double, 1> mean{}, squares{};
  for_each_entry<double, 1>([&](int, int j) {
    if (!cells.has(0, j)) return;
    mean(0, j) = args.mean[col + j];
    squares(0, j) = args.squares[col + j];
  });
#pragma unroll 1
  for (int64_t row = 0; row < args.rows; row += kRows) {
    const Patch<double, kRows> patch(row, col, 1, 0, args.rows, args.cols);
    const auto values = widen<double>(args.values, fetch(args.values, patch));
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (!patch.has(i, 0)) continue;
      const double share = 1.0 / static_cast<double>(args.seen + row + i + 1);
      for_each_entry<double, 1>(
          [&](int, int j) { fold_moments(values(i, j), share, mean(0, j), squares(0, j)); });
    }
  }
  store(args.mean, args.cols, cells, mean);
  store(args.squares, args.cols, cells, squares);
}

}  // namespace

void run(const UpdateMomentsArgs& args, const Job& job) {
  launch(launch_of("update_moments", job.plan), job.stream, moments_kernel, args, job.plan.grid);
}

}  // namespace cpfast::cuda
