// Chooses a selection algorithm from the shape alone. benchmarks/planner.py measures each of them
// on both sides of these thresholds.
#include "core/rank.h"
#include "cpu/kernels.h"

namespace cpfast::cpu {
namespace {

// Below this many cells most SIMD lanes would idle, so long columns are taken one at a time.
constexpr int64_t kFewCells = 12;
constexpr int64_t kLongColumn = 1024;
// Bisection passes over a block of cells many times, which is slow once it leaves the L2 cache.
// Taking them one at a time is then faster, up to this many cells.
constexpr int64_t kSeveralCells = 32;
constexpr int64_t kUncachedColumn = 16384;
// A network's cost grows with the depth, less so where most scores fall short of the kept ones.
constexpr int64_t kShallow = 64;
constexpr int64_t kRowsPerKept = 7;
constexpr int64_t kDeepest = 8192;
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
  // The lane-wise algorithms count in 32 bits, with rows rounded up to whole batches.
  if (rows > INT32_MAX - 64) return Algorithm::bracket;
  if (wanted == Algorithm::automatic && args.source.cols < kFewCells && rows >= kLongColumn) {
    return Algorithm::bracket;
  }
  const int64_t depth = depth_needed(args);
  if (wanted == Algorithm::bytes || (wanted == Algorithm::automatic && depth > 16 && rows >= 128))
    return Algorithm::bytes;
  const bool pays = depth <= greater(kShallow, rows / kRowsPerKept);
  const bool network = wanted == Algorithm::network || (wanted == Algorithm::automatic && pays);
  if (network && depth <= kDeepest) return Algorithm::network;
  const bool uncached = args.source.cols < kSeveralCells && rows >= kUncachedColumn;
  return wanted == Algorithm::automatic && uncached ? Algorithm::bracket : Algorithm::bisect;
}

Algorithm plan(const SelectPooledArgs& args, Algorithm wanted) {
  if (args.cell_weights || args.row_weights) return Algorithm::radix;
  return plan_pool(args.group * (args.per_row ? 1 : args.source.rows), wanted);
}

}  // namespace cpfast::cpu
