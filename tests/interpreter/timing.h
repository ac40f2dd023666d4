// A model of the time that a launch takes on its busiest multiprocessor. docs/gpu.md has its error.
#pragma once

#include "counters.h"

namespace interpreter {

// cards.py says what each is, and has them in the same order.
struct Card {
  double multiprocessors, shared_bytes, gigahertz, dram_rate, l2_rate, l2_bytes, l1_bytes, warps,
      blocks, fma_cycles, f64_cycles, convert_cycles, tensor_cycles, dram_latency, l2_latency;
};

struct Span {
  uint64_t begin, end;
};

struct Timing {
  double microseconds = 0;
  int resident_blocks = 0;
  const char* busiest = "";  // the unit that is busy for the greatest share of the time
  double busiest_share = 0;
};

// How many of the blocks fit on a multiprocessor at once.
int resident_blocks(const Grid& grid, const Card& card);

// Runs blocks 0, m, 2m... of a card with m multiprocessors, and adds them to `counters`.
// `cached` is the memory that lies in the L2 cache from the start.
Timing run_timed(const Grid& grid, const Card& card, const std::vector<Span>& cached,
                 Counters& counters);

}  // namespace interpreter
