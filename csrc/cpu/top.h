// The largest keys of each strip of a tile, where a strip is a vector of adjacent cells.
//
// Both kinds are views of `storage`, which has `stride` vectors a strip, so that a loop can hold
// them in registers. After `finish`, a strip starts with its `needed` largest keys, in order.
#pragma once

#include "core/network.h"
#include "cpu/read.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// Merges every batch in, which is cheapest for a few keys.
template <class L, int depth>
struct ShallowTops {
  explicit ShallowTops(int64_t) {}

  void clear(int64_t strip) const { fill(storage + strip * stride, depth, missing_key<L>()); }

  CPFAST_INLINE void add(int64_t strip, const Key<L>* sorted) const {
    keep_largest_of<depth, kBatchRows>(storage + strip * stride, sorted);
  }

  void finish(int64_t) const {}

  static constexpr int64_t stride = depth;
  Key<L>* storage = nullptr;
};

// Long networks are loops over blocks of this size. Unrolled, they would overflow the processor's
// cache of decoded instructions.
constexpr int kBlockKeys = 16;

// As sort_bitonic, for any power of two from kBlockKeys up.
template <class V>
void sort_long_bitonic(V* v, int64_t n) {
  if (n == kBlockKeys) return sort_bitonic<kBlockKeys>(v);
  const int64_t parts = n == 2 * kBlockKeys ? 2 : 4, part = n / parts;
  for (int64_t i = 0; i < part; ++i) {
    if (parts == 2) {
      order_pair(v[i], v[i + part]);
    } else {
      V column[4] = {v[i], v[i + part], v[i + 2 * part], v[i + 3 * part]};
      sort_bitonic<4>(column);
#pragma GCC unroll 4
      for (int p = 0; p < 4; ++p) v[i + p * part] = column[p];
    }
  }
  for (int64_t p = 0; p < parts; ++p) sort_long_bitonic(v + p * part, part);
}

template <class V>
void sort_long(V* v, int64_t n) {
  if (n == kBlockKeys) return sort_keys<kBlockKeys>(v);
  sort_long(v, n / 2);
  sort_long(v + n / 2, n / 2);
  if (n == 2 * kBlockKeys) return merge_halves<2 * kBlockKeys>(v);
  for (int64_t i = 0; i < n / 2; ++i) order_pair(v[i], v[n - 1 - i]);
  sort_long_bitonic(v, n / 2);
  sort_long_bitonic(v + n / 2, n / 2);
}

// Sorting a batch gathers the keys that matter in its first vectors. Only those join a queue, which
// is merged in when it is full: under half the work, on scores in random order.
template <class L>
struct DeepTops {
  struct Queue {
    Key<L> threshold;
    int64_t size;
  };

  explicit DeepTops(int64_t needed)
      : needed(needed),
        depth(needed <= kBlockKeys ? kBlockKeys : int64_t{2} << (63 - __builtin_clzll(needed - 1))),
        capacity(depth <= 2 * kBlockKeys ? depth : depth / 2),
        stride(depth + kHeader + capacity + kBatchRows) {}

  void clear(int64_t strip) const {
    fill(storage + strip * stride, depth, missing_key<L>());
    *queue(strip) = {missing_key<L>(), 0};
  }

  CPFAST_INLINE void add(int64_t strip, const Key<L>* sorted) const {
    Queue* header = queue(strip);
    const Key<L> threshold = header->threshold;
    int64_t size = header->size;
    Key<L>* end = queued(strip) + size;
#pragma GCC unroll 4
    for (int i = 0; i < kBatchRows; ++i) {
      end[i] = sorted[i];
      size += any(sorted[i] > threshold);
    }
    header->size = size;
    if (size >= capacity) merge(*this, strip);
  }

  void finish(int64_t strip) const {
    const int64_t size = queue(strip)->size;
    if (size == 0) return;
    fill(queued(strip) + size, capacity - size, missing_key<L>());
    merge(*this, strip);
  }

  __attribute__((noinline)) static void merge(const DeepTops tops, int64_t strip) {
    Key<L>* kept = tops.storage + strip * tops.stride;
    Key<L>* queued = tops.queued(strip);
    sort_long(queued, tops.capacity);
    Key<L>* last = kept + tops.depth - 1;
    for (int64_t i = 0; i < tops.capacity; ++i) last[-i] = greater(last[-i], queued[i]);
    sort_long_bitonic(kept, tops.depth);
#pragma GCC unroll 4
    for (int i = 0; i < kBatchRows; ++i) queued[i] = queued[tops.capacity + i];
    tops.queue(strip)->threshold = kept[tops.needed - 1];
    tops.queue(strip)->size -= tops.capacity;
  }

  CPFAST_INLINE Queue* queue(int64_t strip) const {
    return reinterpret_cast<Queue*>(storage + strip * stride + depth);
  }

  CPFAST_INLINE Key<L>* queued(int64_t strip) const {
    return storage + strip * stride + depth + kHeader;
  }

  static constexpr int kHeader = sizeof(Queue) / sizeof(Key<L>);
  const int64_t needed;
  const int64_t depth;
  const int64_t capacity;
  const int64_t stride;
  Key<L>* storage = nullptr;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
