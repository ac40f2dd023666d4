// The state of a running kernel, and what an instruction sees of it.
#pragma once

#include "instruction.h"
#include "lanes.h"

namespace interpreter {

// One launch. Grids and blocks have one dimension.
struct Grid {
  const Kernel& kernel;
  int blocks, threads;
  size_t shared_begin, shared_end;  // the addresses of shared memory that a block may use

  int warps() const { return (threads + kLanes - 1) / kLanes; }
};

// Lanes of a warp that are at one instruction.
struct Path {
  // What they wait for, if it is not a convergence barrier, which has a number under 16.
  enum { kNothing = -1, kWarp = 16, kBlock = 17 };
  uint32_t next;  // the index of the instruction
  Mask lanes;
  int awaited = kNothing;
};

struct Block;

struct Warp {
  Words registers[kRegisters];
  Mask predicates[kPredicates];
  Mask alive;
  Mask members[Path::kBlock + 1];  // the lanes that must come, for each thing that a path awaits
  Path path;
  std::vector<Path> other_paths;
  std::vector<uint8_t> local_memory;
  Block* block;
  int index;
  bool at_barrier, ended;
  unsigned loading_scoreboards;  // see Counters::round_trips
};

struct Block {
  struct Vote {
    int count = 0;
    bool inverted = false;  // An AND counts the lanes that are false.
  };

  const Grid* grid;
  int index, live_warps, waiting_warps, barriers_passed;
  Vote vote, last_vote;
  std::vector<uint8_t> shared_memory;
  std::vector<Warp> warps;

  void start(const Grid& grid, int index);
};

enum class Space { none, constant, local, shared, global };
// A `reduction` is an atomic that returns nothing. A `tally` adds 1 for all of a word's lanes at
// once. A `spin` is one attempt at a compare-and-swap, which is all that some atomics have.
enum class Use { load, store, atomic, reduction, tally, spin };

struct Access {
  Space space = Space::none;
  Use use;
  Pairs addresses;
};

// Runs a warp's next instruction as it is made, and then describes what that did.
struct Step {
  explicit Step(Warp& warp);

  Warp& warp;
  const Instruction& instruction;
  Mask active;
  Access access;

  bool has(Modifier modifier) const { return instruction.has(modifier); }
  const Operand& operand(int i) const { return instruction.operands.at(i); }
  bool is_predicate(int i) const { return operand(i).kind == Kind::predicate; }
  int last() const { return static_cast<int>(instruction.operands.size()) - 1; }

  // Operand i. `word` and `pair` leave out its signs, and the others apply them.
  Words word(int i) const;
  Pairs pair(int i) const;
  Words integer(int i) const;
  Lanes<float> float32(int i) const;
  Lanes<double> float64(int i) const;
  Mask predicate(int i) const;
  // The `part`th register from operand i's on.
  const Words& part(int i, int part) const;
  const uint8_t* constant(int bank, uint64_t offset, int bytes) const;

  // These write the active lanes of operand i.
  void set(int i, const Words& values, int part = 0);
  void set(int i, const Pairs& values);
  void set(int i, const Lanes<float>& values) { set(i, bit_cast<Words>(values)); }
  void set(int i, const Lanes<double>& values) { set(i, bit_cast<Pairs>(values)); }
  void set_predicate(int i, Mask values, int part = 0);

  // `result` joined to predicate operand i, by the instruction's AND, OR or XOR.
  Mask joined(Mask result, int i) const;
  // The lanes for which the instruction's comparison is true.
  template <class T>
  Mask compare(const Lanes<T>& a, const Lanes<T>& b) const {
    const Mask less = lanes_where([&](int l) { return a[l] < b[l]; });
    const Mask equal = lanes_where([&](int l) { return a[l] == b[l]; });
    const Mask greater = lanes_where([&](int l) { return a[l] > b[l]; });
    const auto when = [&](Outcome outcome, Mask lanes) {
      return instruction.comparison & outcome ? lanes : 0;
    };
    return when(kLess, less) | when(kEqual, equal) | when(kGreater, greater) |
           when(kUnordered, ~(less | equal | greater));
  }

 private:
  Mask written() const { return instruction.pipe == Pipe::uniform ? kAllLanes : active; }
};

}  // namespace interpreter
