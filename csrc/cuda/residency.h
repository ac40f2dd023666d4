// The size of blocks whose number on a multiprocessor is set by their shared memory.
#pragma once

#include "cuda/device.h"
#include "cuda/grid.h"

namespace cpfast::cuda {

// The card sets 1 KiB aside for each block.
inline int64_t resident_blocks(const Card& card, int64_t shared_bytes) {
  return (card.shared_bytes + 1024) / (shared_bytes + 1024);
}

// Shares out a multiprocessor's `threads` among up to four blocks.
inline int block_threads(const Card& card, int64_t blocks, int64_t shared_bytes, int threads) {
  const int64_t together =
      lesser(resident_blocks(card, shared_bytes), ceil_div(blocks, card.multiprocessors));
  return threads / static_cast<int>(lesser<int64_t>(greater<int64_t>(together, 1), 4)) / kWarp *
         kWarp;
}

}  // namespace cpfast::cuda
