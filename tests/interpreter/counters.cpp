#include "counters.h"

#include <algorithm>

namespace interpreter {
namespace {

// Appends `value` unless it is there.
void insert(uint64_t* values, int& count, uint64_t value) {
  if (std::find(values, values + count, value) == values + count) values[count++] = value;
}

// 64- and 128-bit accesses go by half and quarter warps. Those of a load pair up if neighbouring
// lanes share their addresses.
int lanes_in_phase(const Step& s) {
  if (s.instruction.bytes <= 4) return kLanes;
  const Pairs& at = s.access.addresses;
  const auto shared_with = [&](int flip) {
    return !(s.active & lanes_where([&](int l) {
               return holds(s.active, l ^ flip) && at[l] != at[l ^ flip];
             }));
  };
  const bool paired = s.access.use == Use::load && (shared_with(1) || shared_with(2));
  return 128 / s.instruction.bytes * (paired ? 2 : 1);
}

// A phase takes as many waves as its busiest bank has words. Lanes on one word are served at once,
// unless they take turns.
void add_waves(const Step& s, bool take_turns, Traffic& traffic) {
  const int lanes = lanes_in_phase(s);
  for (int first = 0; first < kLanes; first += lanes) {
    uint64_t words[32][kLanes];
    int counts[32] = {}, most = 0;
    for_lanes(s.active & kAllLanes >> (kLanes - lanes) << first, [&](int l) {
      const uint64_t word = s.access.addresses[l] / 4, bank = word % 32;
      if (take_turns) {
        ++counts[bank];
      } else {
        insert(words[bank], counts[bank], word);
      }
      most = std::max(most, counts[bank]);
    });
    traffic.waves += most;
    traffic.least_waves += most > 0;
  }
}

bool is_plain(Use use) { return use == Use::load || use == Use::store; }

}  // namespace

Traffic::Traffic(const Step& s) {
  if (s.access.space == Space::local) {
    waves = least_waves = std::max(s.instruction.bytes / 4, 1);
  } else if (s.access.space == Space::shared) {
    add_waves(s, s.access.use == Use::atomic, *this);
    if (s.access.use == Use::spin) waves = least_waves;
    if (!is_plain(s.access.use)) waves *= 2, least_waves *= 2;  // a read and a write
  } else if (s.access.space == Space::global) {
    uint64_t lines[kLanes];
    int line_count = 0;
    for_lanes(s.active, [&](int l) {
      const uint64_t sector = s.access.addresses[l] / kSectorBytes;
      insert(sectors, sector_count, sector);
      insert(lines, line_count, sector / kSectorsInLine);
    });
    add_waves(s, false, *this);
    waves = least_waves = std::max(waves, (line_count + 3) / 4);  // Four tags are checked at once.
  }
}

void Counters::add(const Step& s, const Traffic& traffic) {
  ++instructions;
  if (s.instruction.awaited_scoreboards & s.warp.loading_scoreboards) {
    ++round_trips;
    s.warp.loading_scoreboards = 0;
  }
  if (s.access.space == Space::global && s.access.use == Use::load) {
    ++global_loads;
    loaded_bytes += s.instruction.bytes * count_lanes(s.active);
    loaded_sectors += traffic.sector_count;
    s.warp.loading_scoreboards |= 1 << s.instruction.write_scoreboard;
  } else if (s.access.space == Space::shared && is_plain(s.access.use)) {
    shared_waves += traffic.waves;
    least_shared_waves += traffic.least_waves;
  }
}

}  // namespace interpreter
