// What can be counted without a clock, so that it depends on no timing model.
#pragma once

#include "machine.h"

namespace interpreter {

constexpr int kSectorBytes = 32, kSectorsInLine = 4;

// What an access asks of the memory system. A wave is one pass through the 32 banks.
struct Traffic {
  explicit Traffic(const Step& step);

  int waves = 0, least_waves = 0;  // with and without bank conflicts
  int sector_count = 0;
  uint64_t sectors[kLanes];  // of global memory, each once
};

struct Counters {
  int64_t blocks = 0;
  int64_t instructions = 0;  // Each counts once for its warp.
  int64_t global_loads = 0, loaded_bytes = 0, loaded_sectors = 0;
  // How often a warp would wait for global memory if every load took equally long and nothing else
  // took any time. All the loads that it has issued by then arrive together.
  int64_t round_trips = 0;
  int64_t shared_waves = 0, least_shared_waves = 0;  // of loads and stores

  void add(const Step& step, const Traffic& traffic);
};

}  // namespace interpreter
