// From a listing's text to instructions.
#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>

#include "instruction.h"

namespace interpreter {
namespace {

using Strings = std::vector<std::string>;

Strings split(const std::string& text, const char* separators) {
  Strings words;
  for (size_t end = 0, begin; (begin = text.find_first_not_of(separators, end)) != text.npos;) {
    end = text.find_first_of(separators, begin);
    words.push_back(text.substr(begin, end - begin));
  }
  return words;
}

int position(const Strings& words, const std::string& word) {
  const auto found = std::find(words.begin(), words.end(), word);
  return found == words.end() ? -1 : found - words.begin();
}

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != text.npos;
}

bool take(std::string& text, const std::string& prefix) {
  if (text.compare(0, prefix.size(), prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

int number(const std::string& digits, int limit) {
  if (digits.empty() || digits.find_first_not_of("0123456789") != digits.npos ||
      std::stoi(digits) >= limit)
    fail("unknown operand");
  return std::stoi(digits);
}

int register_index(std::string name) {
  const bool uniform = take(name, "U");
  if (!take(name, "R")) fail("unknown operand");
  if (name == "Z") return kZeroRegister;
  return uniform ? kFirstUniformRegister + number(name, 63) : number(name, kZeroRegister);
}

void read_suffix(const std::string& suffix, Operand& operand) {
  static const std::map<std::string, int> shifts = {{"B1", 8},  {"B2", 16},   {"B3", 24},
                                                    {"H1", 16}, {"H0_H0", 0}, {"H1_H1", 16}};
  if (shifts.count(suffix)) {
    operand.shift = shifts.at(suffix);
  } else if (suffix == "U32") {
    operand.narrow = true;
  } else if (suffix[0] == 'X') {
    operand.scale = number(suffix.substr(1), 17);
  } else if (suffix != "reuse" && suffix != "64" && suffix != "SIGN") {
    fail("unknown suffix " + suffix);
  }
}

// Takes the suffixes of a word such as R2.X4, and returns its stem.
std::string stem(const std::string& word, Operand& operand) {
  const Strings parts = split(word, ".|");
  for (size_t i = 1; i < parts.size(); ++i) read_suffix(parts[i], operand);
  return parts.at(0);
}

// Such as c[0x0][0x210], [R2.X4+UR4+0x10] or desc[UR4][R2.64]. A descriptor only guides the caches.
void read_address(const std::string& word, Operand& operand) {
  const size_t open = word.rfind('['), close = word.rfind(']');
  operand.kind = word[0] == 'c' ? Kind::constant : Kind::address;
  if (word[0] == 'c') operand.bank = std::stoi(word.substr(2), nullptr, 16);
  if (operand.bank > 3) fail("unknown constant bank");
  for (const std::string& term : split(word.substr(open + 1, close - open - 1), "+")) {
    if (term[0] == 'R') {
      operand.index = register_index(stem(term, operand));
    } else if (term[0] == 'U') {
      operand.uniform = register_index(term);
    } else {
      operand.value += std::stoll(term, nullptr, 16);
    }
  }
  stem(word.substr(close), operand);
}

Operand read_operand(std::string word, uint32_t encoded) {
  static const std::map<std::string, Special> specials = {{"SR_TID.X", kThread},
                                                          {"SR_CTAID.X", kBlock},
                                                          {"SR_LANEID", kLane},
                                                          {"SR_LTMASK", kLanesBelow},
                                                          {"SR_CgaCtaId", kBlockInCluster}};
  Operand operand;
  const auto as = [&](Kind kind, int index) {
    operand.kind = kind;
    operand.index = index;
    return operand;
  };
  if (specials.count(word)) return as(Kind::special, specials.at(word));
  operand.negated = take(word, "-");
  if (isdigit(word[0]) || contains(word, "INF") || contains(word, "NAN")) {
    // The text of a float hides a NaN's payload, so its bits come from the encoding.
    const bool integer = take(word, "0x");
    operand.value = integer ? std::stoull(word, nullptr, 16) : encoded;
    if (integer && operand.negated) operand.value = -operand.value;
    operand.negated = false;
    return operand;
  }
  operand.inverted = take(word, "~") || take(word, "!");
  operand.absolute = take(word, "|");
  if (contains(word, "[")) {
    read_address(word, operand);
    return operand;
  }
  word = stem(word, operand);
  if (word == "SRZ") return as(Kind::reg, kZeroRegister);
  if (take(word, "B") || take(word, "SB")) return as(Kind::barrier, number(word, 16));
  const int first = take(word, "UP") ? kFirstUniformPredicate : take(word, "P") ? 0 : -1;
  if (first < 0) return as(Kind::reg, register_index(word));
  if (word == "T") return as(Kind::predicate, kTruePredicate);
  // PR is all the predicates, from the first on.
  return as(Kind::predicate, first + (word == "R" ? 0 : number(word, kTruePredicate)));
}

// The definition with the longest name that `opcode` starts with. Leaves the modifiers in `opcode`.
const Definition* take_definition(std::string& opcode) {
  static const auto by_name = [] {
    std::map<std::string, const Definition*> all;
    for (const auto* group : {&kIntegerInstructions, &kFloatInstructions, &kWarpInstructions,
                              &kMemoryInstructions, &kControlInstructions}) {
      for (const Definition& definition : *group) all[definition.name] = &definition;
    }
    return all;
  }();
  for (size_t end = opcode.size(); end && end != opcode.npos; end = opcode.rfind('.', end - 1)) {
    const auto found = by_name.find(opcode.substr(0, end));
    if (found == by_name.end()) continue;
    opcode.erase(0, end);
    return found->second;
  }
  return nullptr;
}

void read_opcode(std::string opcode, Instruction& instruction) {
  static const Strings modifiers = split(kModifierNames, ", _");
  static const Strings comparisons =
      split("F LT EQ LE GT NE GE NUM NAN LTU EQU LEU GTU NEU GEU T", " ");
  instruction.has_64 =
      contains(opcode, ".F64") || contains(opcode, ".U64") || contains(opcode, ".S64");
  // Most instructions have a twin for uniform registers, with a U before its name.
  const Definition* definition = take_definition(opcode);
  const bool twin = !definition && take(opcode, "U");
  if (twin) definition = take_definition(opcode);
  if (!definition) fail("unknown instruction");
  instruction.run = definition->run;
  instruction.pipe = twin ? Pipe::uniform : definition->pipe;

  const Strings allowed = split(definition->modifiers, " ");
  for (const std::string& word : split(opcode, ".")) {
    const int comparison = position(comparisons, word), modifier = position(modifiers, word);
    if (position(allowed, word) < 0 && (comparison < 0 || position(allowed, "COMPARISON") < 0))
      fail("unknown modifier " + word);
    if (comparison >= 0) instruction.comparison = comparison;
    if (modifier >= 0) instruction.modifiers.set(modifier);
  }
  if (instruction.has(U8) || instruction.has(S8)) instruction.bytes = 1;
  if (instruction.has(U16) || instruction.has(S16)) instruction.bytes = 2;
  if (instruction.has(_64) || instruction.has_64) instruction.bytes = 8;
  if (instruction.has(_128)) instruction.bytes = 16;
}

// `control` is the scheduler's part of the encoding, and `encoded` is where an immediate would lie.
Instruction read_instruction(uint32_t control, uint32_t encoded, const std::string& text) try {
  Instruction instruction;
  instruction.text = text;
  instruction.stall = control & 15;
  instruction.write_scoreboard = control >> 5 & 7;
  instruction.read_scoreboard = control >> 8 & 7;
  instruction.awaited_scoreboards = control >> 11 & 63;
  // Braces list further scoreboards for DEPBAR, which changes no result.
  Strings words = split(text.substr(0, text.find('{')), ", ");
  const bool guarded = take(words.at(0), "@");
  instruction.guard = read_operand(guarded ? words[0] : "PT", 0);
  read_opcode(words.at(guarded), instruction);
  for (size_t i = guarded + 1; i < words.size(); ++i)
    instruction.operands.push_back(read_operand(words[i], encoded));
  return instruction;
} catch (const std::exception& error) {
  fail(error.what() + (" in `" + text + "`"));
}

}  // namespace

void fail(const std::string& what) { throw std::runtime_error(what); }

Kernel decode(const std::string& listing) {
  Kernel kernel{};
  std::istringstream in(listing);
  for (std::string key, text; in >> key;) {
    if (key == "kernel") {
      int stack_bytes;
      in >> text >> kernel.architecture >> kernel.registers >> stack_bytes >>
          kernel.static_shared_bytes;
    } else if (key == "parameter") {
      Parameter& parameter = kernel.parameters.emplace_back();
      in >> parameter.offset >> parameter.bytes;
    } else if (key == "bank") {
      int bank;
      in >> bank >> text;
      for (size_t i = 0; i < text.size(); i += 2)
        kernel.banks[bank].push_back(std::stoi(text.substr(i, 2), nullptr, 16));
    } else {
      std::string encoded;
      std::getline(in >> encoded >> std::ws, text);
      kernel.code.push_back(
          read_instruction(std::stoul(key, nullptr, 16), std::stoul(encoded, nullptr, 16), text));
    }
  }
  return kernel;
}

}  // namespace interpreter
