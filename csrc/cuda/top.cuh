// Streams a tile's scores past a keeper of each column's largest.
//
// The block reads a batch of rows in wide pieces, and turns it in shared memory so that each
// thread has one column. A thread queues the scores above the least that it keeps, which soon are
// few. When some queue fills, every thread sorts its own and merges it into its keeper. The next
// batch is in flight meanwhile.
#pragma once

#include "core/network.h"
#include "cuda/top_readers.cuh"

namespace cpfast::cuda {

// The most scores that a thread sorts at once.
template <class C>
constexpr int kMaxSorted = 128 / sizeof(C);

template <class C, int sorted>
struct TopShared {
  static constexpr int batch = kBatchRows<C>;
  Piece<KeyOf<C>> stage[batch][kTopBlock / kWidth<C>];
  KeyOf<C> queue[(sorted + batch) * kTopBlock];
};

// Queues the scores above `least` in this thread's column of the stage. Returns those observed.
template <class Reader, class C, int sorted>
CPFAST_DEVICE int enqueue(TopShared<C, sorted>& shared, int& queued, KeyOf<C> least) {
  constexpr int batch = TopShared<C, sorted>::batch;
  // All are read first, or each read would wait for the write before it.
  KeyOf<C> keys[batch];
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    keys[i] = shared.stage[i][threadIdx.x / kWidth<C>].at[threadIdx.x % kWidth<C>];
  }
  constexpr unsigned step = kTopBlock * sizeof(KeyOf<C>);
  unsigned missing = 0, end = queued * step + threadIdx.x * sizeof(KeyOf<C>);
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    missing += Reader::is_missing(keys[i]);
    if (keys[i] <= least) continue;
    // An offset in bytes saves a multiplication for each score.
    *reinterpret_cast<KeyOf<C>*>(reinterpret_cast<char*>(shared.queue) + end) = keys[i];
    end += step;
  }
  queued = end / step;
  return batch - missing;
}

// Moves the last `sorted` scores of this thread's queue, or all if it has fewer, to its keeper.
template <class C, int sorted, class Keeper>
CPFAST_DEVICE void drain(const TopShared<C, sorted>& shared, int& queued, Keeper& keeper) {
  const int first = greater(queued - sorted, 0);
  KeyOf<C> keys[sorted];
#pragma unroll
  for (int i = 0; i < sorted; ++i) {
    keys[i] = i < queued ? shared.queue[(first + i) * kTopBlock + threadIdx.x]
                         : missing_key<OneLane<C>>();
  }
  queued = first;
  sort_keys<sorted>(keys);
  keeper.merge(keys);
}

// A Keeper has `sorted`, `least()` and `merge(keys)`. Returns the column's observed scores.
template <class C, class Reader, class Keeper>
CPFAST_DEVICE int64_t stream_largest(const Source& source, const Team& team, Keeper& keeper) {
  using Shared = TopShared<C, Keeper::sorted>;
  constexpr int across = kTopBlock / kWidth<C>;
  Shared& shared = shared_memory<Shared>();
  const unsigned x = threadIdx.x % across, y = threadIdx.x / across;
  Reader reader(source, team.rows, y * kPieces, team.cols.begin + x * kWidth<C>);
  int64_t observed = 0;
  int queued = 0;
  bool more;
#pragma unroll 1
  do {
    const Values<KeyOf<C>> keys = reader.keys();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) shared.stage[y * kPieces + i][x] = keys.piece[i];
    more = reader.advance();
    __syncthreads();
    observed += enqueue<Reader>(shared, queued, keeper.least());
    const int too_many = more ? Keeper::sorted : 1;
    // This barrier also lets the next batch overwrite the stage.
#pragma unroll 1
    while (__syncthreads_or(queued >= too_many)) drain(shared, queued, keeper);
  } while (more);
  return observed;
}

}  // namespace cpfast::cuda
