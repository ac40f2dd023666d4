// A kernel's machine code, decoded from the text that listing.py writes.
#pragma once

#include <stdint.h>

#include <bitset>
#include <string>
#include <vector>

namespace interpreter {

// Those that change what an instruction computes. One that starts with a digit gets an underscore.
#define MODIFIERS(...)           \
  enum Modifier { __VA_ARGS__ }; \
  constexpr char kModifierNames[] = #__VA_ARGS__;
MODIFIERS(_32, _64, _128, U8, S8, U16, S16, U32, S32, U64, S64, F64, X, EX, HI, WIDE, SX32, R, W,
          SH, B1, B2, B3, RELU, AND, OR, XOR, MIN, MAX, SUM, EXCH, FTZ, SAT, RZ, RM, RP, TRUNC,
          FLOOR, CEIL, D2, D4, D8, M2, M4, M8, ANY, ALL, UP, DOWN, BFLY, DIV, CONV)
#undef MODIFIERS

// A comparison is true for the outcomes whose bits it has.
enum Outcome { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

// Uniform registers and predicates follow the others, and hold their value in every lane.
constexpr int kZeroRegister = 255, kFirstUniformRegister = 256, kRegisters = 321;
constexpr int kTruePredicate = 7, kFirstUniformPredicate = 8, kPredicates = 16;

enum class Kind { reg, predicate, immediate, constant, address, barrier, special };
enum Special { kThread, kBlock, kLane, kLanesBelow, kBlockInCluster };

struct Operand {
  Kind kind = Kind::immediate;
  int index = kZeroRegister;    // of the register, predicate, barrier or Special
  int uniform = kZeroRegister;  // the uniform register that an address adds
  int bank = 0;                 // of a constant
  int scale = 1;                // of an address's register
  int shift = 0;                // the bits below the chosen byte or half
  int64_t value = 0;            // an immediate's bits, or an address's offset
  bool negated = false, inverted = false, absolute = false;
  bool narrow = false;  // A global address takes one register, and not a pair.
};

// The unit that an instruction occupies. `slow` has the special functions and the conversions.
enum class Pipe { alu, fma, imad, f64, slow, memory, uniform, control, constant, tensor, count };

struct Step;

struct Definition {
  const char* name;  // It may include the modifiers that come first, as in "MUFU.RCP".
  Pipe pipe;
  void (*run)(Step&);
  const char* modifiers = "";  // All that it takes. "COMPARISON" stands for LT, EQ and their kin.
};
using Definitions = std::vector<Definition>;
extern const Definitions kIntegerInstructions, kFloatInstructions, kWarpInstructions,
    kMemoryInstructions, kControlInstructions;

// An instruction of unknown latency holds a scoreboard until it has written, or read, its operands.
constexpr int kScoreboards = 6;

struct Instruction {
  void (*run)(Step&);
  Pipe pipe;
  std::bitset<128> modifiers;
  int comparison = 0;
  int bytes = 4;        // that each lane loads or stores
  bool has_64 = false;  // whether it names a 64-bit type
  Operand guard;
  std::vector<Operand> operands;
  // What the compiler tells the scheduler. A scoreboard of kScoreboards or more is none.
  int stall, write_scoreboard, read_scoreboard, awaited_scoreboards;
  std::string text;

  bool has(Modifier modifier) const { return modifiers[modifier]; }
};

struct Parameter {
  int offset, bytes;  // in constant bank 0
};

struct Kernel {
  int architecture, registers, static_shared_bytes;
  std::vector<Parameter> parameters;
  std::vector<uint8_t> banks[4];
  std::vector<Instruction> code;
};

// Throws std::runtime_error for any instruction, modifier or operand that it does not know.
Kernel decode(const std::string& listing);

[[noreturn]] void fail(const std::string& what);

}  // namespace interpreter
