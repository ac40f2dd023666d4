// Chooses a selection algorithm from the shape alone. benchmarks/planner.py measures each of them
// on both sides of these thresholds.
#include "core/rank.h"
#include "cpu/kernels.h"

namespace cpfast::cpu {
namespace {

// Below this many cells most SIMD lanes would idle, so long columns are taken one at a time.
constexpr int64_t kFewCells = 6;
constexpr int64_t kLongColumn = 1024;
// Up to this size a pool's keys stay in the L1 cache, and sampling would not pay.
constexpr int64_t kSmallPool = 2048;

Algorithm plan_pool(int64_t size, Algorithm wanted) {
  if (wanted == Algorithm::bracket || wanted == Algorithm::radix) return wanted;
  const bool bisect = wanted == Algorithm::bisect ? size <= INT32_MAX : size <= kSmallPool;
  return bisect ? Algorithm::bisect : Algorithm::bracket;
}

}  // namespace

Algorithm plan(const SelectArgs& args, Algorithm wanted) {
  const int64_t rows = args.source.rows;
  if (wanted == Algorithm::bracket || wanted == Algorithm::radix) return wanted;
  // The lane-wise algorithms count in 32 bits.
  if (rows > INT32_MAX) return Algorithm::bracket;
  if (wanted == Algorithm::automatic && args.source.cols < kFewCells && rows >= kLongColumn) {
    return Algorithm::bracket;
  }
  const bool network = wanted != Algorithm::bisect && depth_needed(args) <= kMaxNetworkDepth;
  return network ? Algorithm::network : Algorithm::bisect;
}

Algorithm plan(const SelectPooledArgs& args, Algorithm wanted) {
  if (args.cell_weights || args.row_weights) return Algorithm::radix;
  return plan_pool(args.group * (args.per_row ? 1 : args.source.rows), wanted);
}

}  // namespace cpfast::cpu
