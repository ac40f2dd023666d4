// Instructions that read other lanes, or a thread's place in the grid.
#include <algorithm>

#include "machine.h"

namespace interpreter {
namespace {

void read_special(Step& s) {
  s.set(0, by_lane([&](int l) -> uint32_t {
          switch (s.operand(1).index) {
            case kThread:
              return s.warp.index * kLanes + l;
            case kBlock:
              return s.warp.block->index;
            case kLane:
              return l;
            case kLanesBelow:
              return kLaneBits[l] - 1;
            default:  // A block is alone in its cluster.
              return 0;
          }
        }));
}

void to_uniform(Step& s) {
  const int target = s.is_predicate(0);
  s.set(target, broadcast(s.word(target + 1)[first_lane(s.active)]));
}

void vote(Step& s) {
  const Mask ballot = s.predicate(s.last()) & s.active;
  if (s.last() == 2) s.set(0, broadcast(ballot));
  const bool result = s.has(ALL) ? ballot == s.active : ballot != 0;
  s.set_predicate(s.last() - 1, result ? kAllLanes : 0);
}

void reduce(Step& s) {
  const Words a = s.word(1);
  const uint32_t sign = s.has(S32) ? 0x80000000 : 0;
  uint32_t total = a[first_lane(s.active)];
  for_lanes(s.active & (s.active - 1), [&](int l) {
    total = s.has(MIN)   ? std::min(total ^ sign, a[l] ^ sign) ^ sign
            : s.has(MAX) ? std::max(total ^ sign, a[l] ^ sign) ^ sign
            : s.has(OR)  ? total | a[l]
            : s.has(SUM) ? total + a[l]
                         : total & a[l];
  });
  s.set(0, broadcast(total));
}

void match(Step& s) {
  const Words a = s.word(1);
  s.set(0, by_lane([&](int l) {
          return s.active & lanes_where([&](int other) { return a[other] == a[l]; });
        }));
}

// The last operand splits the warp into segments. A lane whose source lies outside keeps its value.
void shuffle(Step& s) {
  const Words values = s.word(2), picks = s.word(3), shapes = s.word(4);
  Words result = values;
  Mask inside = 0;
  for_lanes(s.active, [&](int l) {
    const int segment = shapes[l] >> 8 & 31, pick = picks[l] & 31;
    const int first = l & segment, bound = first | (shapes[l] & 31 & ~segment);
    const int source = s.has(UP)     ? l - pick
                       : s.has(DOWN) ? l + pick
                       : s.has(BFLY) ? l ^ pick
                                     : first | (pick & ~segment);
    if (s.has(UP) ? source < bound : source > bound) return;
    if (!holds(s.active, source)) fail("a shuffle reads an inactive lane");
    result[l] = values[source];
    inside |= kLaneBits[l];
  });
  s.set(1, result);
  s.set_predicate(0, inside);
}

}  // namespace

const Definitions kWarpInstructions = {
    {"S2R", Pipe::control, read_special},
    {"S2UR", Pipe::uniform, read_special},
    {"R2UR", Pipe::uniform, to_uniform},
    {"VOTE", Pipe::alu, vote, "ANY ALL"},
    {"VOTEU", Pipe::uniform, vote, "ANY ALL"},
    {"REDUX", Pipe::uniform, reduce, "SUM MIN MAX OR S32"},
    {"MATCH.ANY", Pipe::control, match},
    {"SHFL", Pipe::memory, shuffle, "IDX UP DOWN BFLY"},
};

}  // namespace interpreter
