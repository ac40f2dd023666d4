// Branches and barriers. A warp follows one path until that waits or ends, and then takes the one
// that is furthest behind. The lanes that it waits for go first, because the two sides of a branch
// may use the same barrier register.
#include "machine.h"

namespace interpreter {
namespace {

constexpr int kInstructionBytes = 16;

void open_barrier_if_all_came(Block& block) {
  if (!block.waiting_warps || block.waiting_warps < block.live_warps) return;
  block.waiting_warps = 0;
  ++block.barriers_passed;
  block.last_vote = block.vote;
  block.vote = {};
  for (Warp& warp : block.warps) warp.at_barrier = false;
}

// Frees the paths whose lanes have all come. Returns whether they came to the block's barrier.
bool release_paths(Warp& warp) {
  bool at_barrier = false;
  for (const Path& path : warp.other_paths) {
    const int awaited = path.awaited;
    if (awaited == Path::kNothing) continue;
    Mask present = 0;
    for (const Path& other : warp.other_paths)
      present |= other.awaited == awaited ? other.lanes : 0;
    if (warp.members[awaited] & warp.alive & ~present) continue;
    for (Path& other : warp.other_paths) {
      if (other.awaited == awaited) other.awaited = Path::kNothing;
    }
    at_barrier |= awaited == Path::kBlock;
  }
  return at_barrier;
}

void switch_path(Warp& warp) {
  std::vector<Path>& paths = warp.other_paths;
  if (warp.path.lanes) paths.push_back(warp.path);
  const int awaited = warp.path.awaited;
  const Mask wanted = awaited == Path::kNothing ? kAllLanes : warp.members[awaited];
  warp.at_barrier = release_paths(warp);
  warp.ended = paths.empty();
  warp.path = {UINT32_MAX, 0};
  for (const Mask lanes : {wanted, kAllLanes}) {
    if (warp.path.next != UINT32_MAX) break;
    for (const Path& path : paths) {
      if (path.awaited != Path::kNothing || !(path.lanes & lanes)) continue;
      if (path.next < warp.path.next) warp.path.next = path.next;
    }
  }
  for (size_t i = paths.size(); i--;) {
    if (paths[i].awaited != Path::kNothing || paths[i].next != warp.path.next) continue;
    warp.path.lanes |= paths[i].lanes;
    paths.erase(paths.begin() + i);
  }
  if (!warp.ended && !warp.path.lanes) fail("a warp's lanes wait for each other");
  warp.block->live_warps -= warp.ended;
  warp.block->waiting_warps += warp.at_barrier;
  open_barrier_if_all_came(*warp.block);
}

void wait(Step& s, int awaited) {
  if (s.active != s.warp.path.lanes) fail("only some of a path's lanes wait");
  s.warp.path.awaited = awaited;
  switch_path(s.warp);
}

void jump(Warp& warp, Mask lanes, uint32_t address) {
  if (lanes == warp.path.lanes) {
    warp.path.next = address / kInstructionBytes;
  } else if (lanes) {
    warp.path.lanes &= ~lanes;
    warp.other_paths.push_back({address / kInstructionBytes, lanes});
  }
}

// Beside its guard, an instruction here may have a second condition as its first operand.
bool has_condition(const Step& s) { return s.last() >= 0 && s.is_predicate(0); }
Mask taken(const Step& s) { return has_condition(s) ? s.active & s.predicate(0) : s.active; }

// With .DIV it is taken if some lanes of a mask are on other paths, and with .CONV if none are.
void branch(Step& s) {
  if (s.has(DIV) || s.has(CONV)) {
    const Mask wanted = s.last() > 0 ? s.integer(0)[0] : kAllLanes;
    if (bool(wanted & s.warp.alive & ~s.warp.path.lanes) != s.has(DIV)) return;
  }
  jump(s.warp, taken(s), s.operand(s.last()).value);
}

// To an address in a register, plus an offset. A jump table's are relative to the next instruction.
template <bool kRelative>
void branch_indirectly(Step& s) {
  const int first = has_condition(s);
  const Words targets = s.word(first);
  const uint32_t base = (kRelative ? s.warp.path.next * kInstructionBytes : 0) +
                        (s.last() > first ? s.operand(first + 1).value : 0);
  for (Mask left = taken(s); left;) {
    const uint32_t target = targets[first_lane(left)];
    const Mask together = left & lanes_where([&](int l) { return targets[l] == target; });
    jump(s.warp, together, base + target);
    left &= ~together;
  }
}

void end_lanes(Step& s) {
  s.warp.alive &= ~taken(s);
  s.warp.path.lanes &= ~taken(s);
  if (!s.warp.path.lanes) switch_path(s.warp);
}

Mask& members(Step& s, int i) { return s.warp.members[s.operand(i).index]; }

void begin_divergence(Step& s) { members(s, 0) = s.active; }
void leave_divergence(Step& s) { members(s, s.last()) &= ~taken(s); }

void end_divergence(Step& s) {
  if (!s.warp.other_paths.empty()) wait(s, s.operand(0).index);
}

void move_members(Step& s) {
  if (s.operand(0).kind == Kind::reg) return s.set(0, broadcast(members(s, 1)));
  members(s, 0) = s.word(1)[first_lane(s.active)];
}

void warp_barrier(Step& s) {
  if (s.warp.other_paths.empty()) return;
  s.warp.members[Path::kWarp] = s.has(ALL) ? kAllLanes : s.word(0)[first_lane(s.active)];
  wait(s, Path::kWarp);
}

void block_barrier(Step& s) {
  if (s.operand(0).value || (s.last() > 0 && !s.is_predicate(1))) fail("no named barriers");
  wait(s, Path::kBlock);
}

void block_vote(Step& s) {
  const Mask votes = s.predicate(s.last());
  s.warp.block->vote.count += count_lanes(s.active & (s.has(AND) ? ~votes : votes));
  s.warp.block->vote.inverted = s.has(AND);
  block_barrier(s);
}

void read_block_vote(Step& s) {
  const Block::Vote& vote = s.warp.block->last_vote;
  s.set(0, broadcast<uint32_t>(vote.count));
  if (s.last() > 0) s.set_predicate(1, (vote.count > 0) != vote.inverted ? kAllLanes : 0);
}

void nothing(Step&) {}

}  // namespace

const Definitions kControlInstructions = {
    {"BRA", Pipe::control, branch, "U DIV CONV"},
    {"CALL.REL.NOINC", Pipe::control, branch},
    {"RET.REL.NODEC", Pipe::control, branch_indirectly<false>},
    {"BRX", Pipe::control, branch_indirectly<true>},
    {"BRXU", Pipe::control, branch_indirectly<true>},
    {"EXIT", Pipe::control, end_lanes},
    {"BSSY", Pipe::control, begin_divergence},
    {"BREAK", Pipe::control, leave_divergence},
    {"BSYNC", Pipe::control, end_divergence},
    {"BMOV.32", Pipe::control, move_members, "CLEAR"},
    {"WARPSYNC", Pipe::control, warp_barrier, "ALL COLLECTIVE"},
    {"BAR.SYNC", Pipe::control, block_barrier, "DEFER_BLOCKING"},
    {"BAR.RED", Pipe::control, block_vote, "AND OR POPC DEFER_BLOCKING"},
    {"B2R.RESULT", Pipe::control, read_block_vote},
    {"ENDCOLLECTIVE", Pipe::control, nothing},
    {"DEPBAR", Pipe::control, nothing, "LE"},
    {"YIELD", Pipe::control, nothing},
    {"NOP", Pipe::control, nothing},
};

}  // namespace interpreter
