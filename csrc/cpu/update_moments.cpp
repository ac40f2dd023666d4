#include "core/moments.h"
#include "cpu/operations.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

void update_moments(const UpdateMomentsArgs& args, int threads) {
  constexpr int width = Simd<double>::width;
  const int useful = threads_for(args.rows * args.cols, threads);
  const Tiling tiling(args.cols, kSegment, width, useful);
  parallel_for(tiling.count, useful, [&](int64_t begin, int64_t end, int) {
    Scratch<double> scratch;
    for (int64_t tile = begin; tile < end; ++tile) {
      for (int64_t row = 0; row < args.rows; ++row) {
        const Segment segment = tiling.segment(row, tile);
        const double* values = read_values(args.values, segment, scratch);
        const double share = 1.0 / static_cast<double>(args.seen + row + 1);
        double* means = args.mean + segment.col;
        double* squares = args.squares + segment.col;
        for (int64_t i = 0; i < segment.size; i += width) {
          Vector<double> mean = load_first(means + i, segment.size - i);
          Vector<double> square = load_first(squares + i, segment.size - i);
          fold_moments(load(values + i), share, mean, square);
          store_first(means + i, mean, segment.size - i);
          store_first(squares + i, square, segment.size - i);
        }
      }
    }
  });
}

}  // namespace CPFAST_TARGET
}  // namespace cpfast
