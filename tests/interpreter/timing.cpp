// Four schedulers each issue one instruction a cycle, from the warp that they ran last or else the
// oldest that is ready. An instruction waits for its stall count, its scoreboards and its pipe.
// Global accesses pass two caches, and get this multiprocessor's share of the bandwidth.
#include "timing.h"

#include <algorithm>

namespace interpreter {
namespace {

using Cycle = int64_t;
constexpr Cycle kAbsent = -1, kNever = INT64_MAX;
constexpr int kSchedulers = 4, kPipes = static_cast<int>(Pipe::count);
constexpr double kReservedSharedBytes = 1024;  // for each block

// 16 ways, of which the least recently used is replaced.
class Cache {
 public:
  explicit Cache(size_t bytes)
      : sets_(std::max<size_t>(bytes / (kSectorBytes * kSectorsInLine) / kWays, 1)),
        lines_(sets_ * kWays) {}

  // When the sector arrives. The caller sets it if it is absent.
  Cycle& arrival(uint64_t sector, Cycle now) {
    const uint64_t tag = sector / kSectorsInLine;
    Line* const set = &lines_[(tag * 0x9E3779B97F4A7C15 >> 32) % sets_ * kWays];
    Line* line = std::find_if(set, set + kWays, [=](const Line& way) { return way.tag == tag; });
    if (line == set + kWays) {
      line = std::min_element(set, line, [](auto& a, auto& b) { return a.used < b.used; });
      *line = {tag};
    }
    line->used = now;
    return line->arrivals[sector % kSectorsInLine];
  }

 private:
  static constexpr int kWays = 16;
  struct Line {
    uint64_t tag = 0;
    Cycle used = kAbsent, arrivals[kSectorsInLine] = {kAbsent, kAbsent, kAbsent, kAbsent};
  };
  size_t sets_;
  std::vector<Line> lines_;
};

// Serves its requests in turn.
struct Queue {
  double free = 0, busy = 0;

  double serve(double from, double cycles) {
    busy += cycles;
    return free = std::max(free, from) + cycles;
  }
};

// When an instruction has read its operands, and when it has written its results.
struct Completion {
  Cycle read, written;
};

class Memory {
 public:
  // `share` is this multiprocessor's part of the grid.
  Memory(const Card& card, double share, double carved_bytes, const std::vector<Span>& cached)
      : card_(card),
        cached_(cached),
        l1_(card.l1_bytes - carved_bytes),
        l2_(card.l2_bytes * kUsableL2 * share),
        l2_cycles_(kSectorBytes / std::min(kPortBytes, card.l2_rate / card.gigahertz * share)),
        dram_cycles_(kSectorBytes / std::min(kPortBytes, card.dram_rate / card.gigahertz * share)) {
  }

  Completion serve(const Access& access, const Traffic& traffic, Cycle now) {
    const double sent = banks.serve(now, std::max(traffic.waves, 1));
    Completion done{Cycle(sent + 4), Cycle(sent + (traffic.sector_count ? 33 : 23))};
    for (int i = 0; i < traffic.sector_count; ++i) {
      const uint64_t sector = traffic.sectors[i];
      Cycle uncached = kAbsent;
      Cycle& arrival = access.use == Use::load ? l1_.arrival(sector, now) : uncached;
      if (arrival == kAbsent) arrival = from_l2(sector, access.use, sent, now);
      if (access.use == Use::load || access.use == Use::atomic)
        done.written = std::max(done.written, arrival);
    }
    return done;
  }

  Queue banks, l2, dram;

 private:
  static constexpr double kPortBytes = 64;  // that a multiprocessor can take in a cycle
  static constexpr double kUsableL2 = 0.6;

  Cycle from_l2(uint64_t sector, Use use, double sent, Cycle now) {
    const Cycle if_present = l2.serve(sent, l2_cycles_) + card_.l2_latency;
    const auto holds_sector = [=](const Span& span) {
      return (sector + 1) * kSectorBytes > span.begin && sector * kSectorBytes < span.end;
    };
    const bool is_atomic = use != Use::load && use != Use::store;
    if (is_atomic || std::any_of(cached_.begin(), cached_.end(), holds_sector)) return if_present;
    Cycle& arrival = l2_.arrival(sector, now);
    if (arrival == kAbsent) {
      arrival = dram.serve(sent, dram_cycles_) + card_.dram_latency;
    } else if (use == Use::store && arrival < now - 2 * card_.dram_latency) {
      dram.serve(sent, dram_cycles_);  // It has been written back since, and must be again.
      arrival = now;
    }
    return std::max(if_present, arrival);
  }

  const Card& card_;
  const std::vector<Span>& cached_;
  Cache l1_, l2_;
  double l2_cycles_, dram_cycles_;  // for a sector
};

// The pipes of one scheduler.
class Pipes {
 public:
  explicit Pipes(const Card& card) : card_(card) {}

  Cycle free_for(const Instruction& instruction) {
    // A float instruction takes the multiplier, or a second pipe on the cards that have one.
    if (instruction.pipe == Pipe::fma)
      return card_.fma_cycles == 1 ? std::min(free(Pipe::fma), free(Pipe::imad)) : free(Pipe::imad);
    if (instruction.pipe == Pipe::slow)
      return free(slow_pipe(instruction)) - 16;  // It has a queue.
    return free(instruction.pipe);
  }

  Completion issue(const Instruction& instruction, Cycle now) {
    const auto occupy = [&](Pipe pipe, Cycle cycles) {
      busy[static_cast<int>(pipe)] += cycles;
      return free(pipe) = std::max(free(pipe), now) + cycles;
    };
    Completion done{now + 10, now + 25};
    switch (const Pipe pipe = instruction.pipe) {
      case Pipe::fma:
        occupy(card_.fma_cycles == 1 && free(pipe) <= now ? pipe : Pipe::imad, 2);
        break;
      case Pipe::imad:
        occupy(pipe, instruction.has(WIDE) || instruction.has(HI) ? 4 : 2);
        break;
      case Pipe::f64:
        done.written = occupy(pipe, card_.f64_cycles) + 10;
        break;
      case Pipe::tensor:
        occupy(pipe, card_.tensor_cycles);
        break;
      case Pipe::slow:
        done.read = occupy(slow_pipe(instruction), instruction.has_64 ? card_.convert_cycles : 8);
        done.written = done.read + 12;
        break;
      case Pipe::constant:
        done.written = occupy(pipe, 2) + 28;
        break;
      case Pipe::control:
        break;
      default:
        occupy(pipe, 2);
    }
    return done;
  }

  Cycle busy[kPipes] = {};

 private:
  Cycle& free(Pipe pipe) { return free_[static_cast<int>(pipe)]; }

  // Cards with little float64 convert on its pipe.
  Pipe slow_pipe(const Instruction& instruction) const {
    return instruction.has_64 && card_.convert_cycles > 8 ? Pipe::f64 : Pipe::slow;
  }

  const Card& card_;
  Cycle free_[kPipes] = {};
};

// A warp's place on the multiprocessor.
struct Slot {
  Warp* warp = nullptr;
  Cycle ready = 0, scoreboards[kScoreboards] = {};
  int64_t age = 0;
};

class Multiprocessor {
 public:
  Multiprocessor(const Grid& grid, const Card& card, Memory& memory, Counters& counters)
      : grid_(grid),
        card_(card),
        memory_(memory),
        counters_(counters),
        pipes_(kSchedulers, Pipes(card)) {}

  // Runs `count` blocks, `resident` at a time. Returns the cycles that they take.
  Cycle run(int count, int resident) {
    unstarted_ = count;
    blocks_.resize(std::min(count, resident));
    slots_.resize(blocks_.size() * grid_.warps());
    for (Block& block : blocks_) start(block);
    while (running_) {
      soonest_ = kNever;
      for (int turn = 0; turn < kSchedulers; ++turn) {
        const int scheduler = (turn + now_) % kSchedulers;
        if (Slot* slot = choose(scheduler)) issue(*slot, pipes_[scheduler]);
      }
      if (soonest_ == kNever) fail("a block's warps wait for each other");
      now_ = std::max(now_ + 1, soonest_);
    }
    return now_;
  }

  double busy(int pipe) const {
    double sum = 0;
    for (const Pipes& pipes : pipes_) sum += pipes.busy[pipe];
    return sum / kSchedulers;
  }

 private:
  Slot& slot_of(const Warp& warp) {
    return slots_[(warp.block - blocks_.data()) * grid_.warps() + warp.index];
  }

  void start(Block& block) {
    block.start(grid_, counters_.blocks++ * card_.multiprocessors);
    for (Warp& warp : block.warps) slot_of(warp) = {&warp, now_ + 30, {}, ages_++};
    --unstarted_;
    ++running_;
  }

  Cycle ready_at(Slot& slot, Pipes& pipes) {
    if (slot.ready > now_) return slot.ready;
    const Instruction& instruction = grid_.kernel.code[slot.warp->path.next];
    for (unsigned awaited = instruction.awaited_scoreboards; awaited; awaited &= awaited - 1)
      slot.ready = std::max(slot.ready, slot.scoreboards[__builtin_ctz(awaited)]);
    const bool is_access = instruction.pipe == Pipe::memory;  // It has a queue.
    return std::max(slot.ready,
                    is_access ? Cycle(memory_.banks.free - 48) : pipes.free_for(instruction));
  }

  Slot* choose(int scheduler) {
    Slot *best = nullptr, *&last = last_[scheduler];
    for (size_t i = scheduler; i < slots_.size(); i += kSchedulers) {
      Slot* const slot = &slots_[i];
      if (slot->warp->ended || slot->warp->at_barrier) continue;
      const Cycle ready = ready_at(*slot, pipes_[scheduler]);
      soonest_ = std::min(soonest_, ready);
      if (ready <= now_ && (!best || slot == last || (best != last && slot->age < best->age)))
        best = slot;
    }
    return best ? last = best : nullptr;
  }

  void issue(Slot& slot, Pipes& pipes) {
    Warp& warp = *slot.warp;
    const uint32_t following = warp.path.next + 1;
    const int barriers = warp.block->barriers_passed;
    const Step step(warp);
    const Traffic traffic(step);
    counters_.add(step, traffic);

    const Instruction& instruction = step.instruction;
    const Completion done = instruction.pipe == Pipe::memory
                                ? memory_.serve(step.access, traffic, now_)
                                : pipes.issue(instruction, now_);
    const auto hold = [&](int scoreboard, Cycle until) {
      if (scoreboard < kScoreboards)
        slot.scoreboards[scoreboard] = std::max(slot.scoreboards[scoreboard], until);
    };
    hold(instruction.read_scoreboard, done.read);
    hold(instruction.write_scoreboard, done.written);
    slot.ready = now_ + std::max(instruction.stall, 1) + (warp.path.next == following ? 0 : 6);
    if (warp.block->barriers_passed != barriers) {
      for (const Warp& other : warp.block->warps)
        slot_of(other).ready = std::max(slot_of(other).ready, now_ + 20);
    }
    if (warp.block->live_warps) return;
    --running_;
    if (unstarted_) start(*warp.block);
  }

  const Grid& grid_;
  const Card& card_;
  Memory& memory_;
  Counters& counters_;
  std::vector<Pipes> pipes_;
  std::vector<Block> blocks_;
  std::vector<Slot> slots_;
  Slot* last_[kSchedulers] = {};
  Cycle now_ = 0, soonest_ = 0;
  int64_t ages_ = 0;
  int unstarted_ = 0, running_ = 0;
};

int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

int resident_blocks(const Grid& grid, const Card& card) {
  const int registers_of_warp = round_up(grid.kernel.registers, 8) * kLanes;
  const int warps = std::min<int>(card.warps, 16384 / registers_of_warp * kSchedulers);
  const int by_shared = (card.shared_bytes + kReservedSharedBytes) /
                        round_up(grid.shared_end - grid.shared_begin + kReservedSharedBytes, 128);
  return std::min({static_cast<int>(card.blocks), warps / grid.warps(), by_shared});
}

Timing run_timed(const Grid& grid, const Card& card, const std::vector<Span>& cached,
                 Counters& counters) {
  Timing timing;
  const int resident = timing.resident_blocks = resident_blocks(grid, card);
  const int own = round_up(grid.blocks, card.multiprocessors) / card.multiprocessors;
  // Shared memory is carved from the L1 cache, in one of these sizes.
  double carved = 0;
  for (const double kibibytes : {228, 196, 164, 132, 100, 64, 32, 16, 8}) {
    if (kibibytes * 1024 >= resident * (grid.shared_end - grid.shared_begin + kReservedSharedBytes))
      carved = kibibytes * 1024;
  }
  Memory memory(card, static_cast<double>(own) / grid.blocks, carved, cached);
  Multiprocessor multiprocessor(grid, card, memory, counters);
  const double issuing = multiprocessor.run(own, resident);
  const double cycles = std::max(issuing, memory.dram.free);
  timing.microseconds = cycles / card.gigahertz / 1e3;

  const auto consider = [&](const char* unit, double busy) {
    if (busy / cycles <= timing.busiest_share) return;
    timing.busiest = unit;
    timing.busiest_share = busy / cycles;
  };
  const char* const names[kPipes] = {"alu", "fma",     "imad", "float64",  "special",
                                     "",    "uniform", "",     "constant", "tensor"};
  for (int pipe = 0; pipe < kPipes; ++pipe) consider(names[pipe], multiprocessor.busy(pipe));
  consider("issue", static_cast<double>(counters.instructions) / kSchedulers);
  consider("banks", memory.banks.busy);
  consider("L2", memory.l2.busy);
  consider("memory", memory.dram.busy);
  return timing;
}

}  // namespace interpreter
