// Chooses a selection algorithm from the shape alone. benchmarks/planner.py measures each of them
// on both sides of these thresholds.
#include "core/rank.h"
#include "cpu/kernels.h"

namespace cpfast::cpu {
namespace {

// Below this many cells most SIMD lanes would idle, so long columns are taken one at a time.
constexpr int64_t kFewCells = 12;
constexpr int64_t kLongColumn = 1024;
// A strip of bytes is at least this wide, and one that is part empty costs as much as a full one.
// Once it leaves the L2 cache, taking its cells one at a time is faster.
constexpr int64_t kSeveralCells = 32;
constexpr int64_t kUncachedColumn = 16384;
// Finding each cell's window of bytes pays from this many rows on.
constexpr int64_t kShortColumn = 64;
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
  if (wanted == Algorithm::bytes || wanted == Algorithm::bisect) return wanted;
  if (depth_needed(args) <= kNetworkDepth) return Algorithm::network;
  if (args.source.cols < kSeveralCells && rows >= kUncachedColumn) return Algorithm::bracket;
  return rows < kShortColumn ? Algorithm::bisect : Algorithm::bytes;
}

Algorithm plan(const SelectPooledArgs& args, Algorithm wanted) {
  if (args.cell_weights || args.row_weights) return Algorithm::radix;
  return plan_pool(args.group * (args.per_row ? 1 : args.source.rows), wanted);
}

}  // namespace cpfast::cpu
