// The largest keys of a strip: a vector of adjacent cells.
#pragma once

#include "core/network.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

template <int n, class V>
CPFAST_INLINE void copy(const V* from, V* to) {
#pragma GCC unroll 32
  for (int i = 0; i < n; ++i) to[i] = from[i];
}

// Sorting a batch gathers the keys that matter in its first vectors. Only those join a queue, which
// is merged in when it is full: under half the work, on scores in random order.
template <class L, int depth>
struct Top {
  static constexpr int kQueue = depth < 32 ? depth : 32;
  // The networks are loops over blocks of this size, or they would overflow the processor's cache
  // of decoded instructions.
  static constexpr int kBlock = depth < 16 ? depth : 16;

  void clear() {
    fill(kept, depth, missing_key<L>());
    threshold = missing_key<L>();
    queued = 0;
  }

  // Only the `needed` largest keys must come out right.
  CPFAST_INLINE void add(Key<L>* batch, int64_t needed) {
    sort_keys<kBatchRows>(batch);
    if constexpr (depth <= 2 * kBatchRows) {
      keep_largest_of<depth, kBatchRows>(kept, batch);
    } else {
      const Key<L> floor = threshold;
      int end = queued;
      copy<kBatchRows>(batch, queue + end);
#pragma GCC unroll 4
      for (int i = 0; i < kBatchRows; ++i) end += any(batch[i] > floor);
      queued = end;
      if (end >= kQueue) merge_queue(needed);
    }
  }

  // Leaves `kept` sorted, largest first.
  void finish() {
    if (queued == 0) return;
    fill(queue + queued, kQueue - queued, missing_key<L>());
    merge_queue(1);
  }

  __attribute__((noinline)) void merge_queue(int64_t needed) {
    constexpr int kept_blocks = depth / kBlock, queue_blocks = kQueue / kBlock;
#pragma GCC unroll 1
    for (Key<L>* block = queue; block < queue + kQueue; block += kBlock) sort_keys<kBlock>(block);
    if constexpr (queue_blocks == 1) {
      keep_largest_of<depth, kQueue>(kept, queue);
    } else {
      // The same steps, with the first ones taken a column of the blocks at a time.
      merge_halves<kQueue>(queue);
#pragma GCC unroll 1
      for (int i = 0; i < kBlock; ++i) {
        Key<L> column[kept_blocks];
#pragma GCC unroll 8
        for (int b = 0; b < kept_blocks; ++b) column[b] = kept[b * kBlock + i];
        const Key<L> pair[2] = {queue[kBlock - 1 - i], queue[kQueue - 1 - i]};
        keep_largest_of<kept_blocks, 2>(column, pair);
#pragma GCC unroll 8
        for (int b = 0; b < kept_blocks; ++b) kept[b * kBlock + i] = column[b];
      }
#pragma GCC unroll 1
      for (Key<L>* block = kept; block < kept + depth; block += kBlock) sort_bitonic<kBlock>(block);
    }
    copy<kBatchRows>(queue + kQueue, queue);
    queued -= kQueue;
    threshold = kept[needed - 1];
  }

  Key<L> threshold;
  int queued;
  Key<L> queue[kQueue + kBatchRows];
  Key<L> kept[depth];
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
