// Starting a block, and reading and writing operands.
#include "machine.h"

#include <string.h>

#include <stdexcept>

namespace interpreter {

void Block::start(const Grid& launched, int block_index) {
  grid = &launched;
  index = block_index;
  live_warps = grid->warps();
  waiting_warps = barriers_passed = 0;
  vote = {};
  // Whatever is read before it is written gives a result that a test will notice.
  shared_memory.assign(grid->shared_end, 0xCD);
  warps.resize(live_warps);
  for (int i = 0; i < live_warps; ++i) {
    Warp& warp = warps[i];
    memset(warp.registers, 0xAB, grid->kernel.registers * sizeof(Words));
    memset(&warp.registers[kFirstUniformRegister], 0xAB,
           (kRegisters - kFirstUniformRegister) * sizeof(Words));
    warp.registers[kZeroRegister] = {};
    memset(warp.predicates, 0, sizeof warp.predicates);
    warp.predicates[kTruePredicate] = warp.members[Path::kBlock] = kAllLanes;
    warp.alive = lanes_where([&](int l) { return i * kLanes + l < grid->threads; });
    warp.path = {0, warp.alive};
    warp.other_paths.clear();
    warp.block = this;
    warp.index = i;
    warp.at_barrier = warp.ended = false;
    warp.loading_scoreboards = 0;
  }
}

Step::Step(Warp& warp)
    : warp(warp), instruction(warp.block->grid->kernel.code.at(warp.path.next++)) {
  const Mask guard = warp.predicates[instruction.guard.index];
  active = warp.path.lanes & (instruction.guard.inverted ? ~guard : guard);
  try {
    if (active) instruction.run(*this);
  } catch (const std::exception& error) {
    fail(error.what() + (" in `" + instruction.text + "`"));
  }
}

const uint8_t* Step::constant(int bank, uint64_t offset, int bytes) const {
  const std::vector<uint8_t>& values = warp.block->grid->kernel.banks[bank];
  if (offset + bytes > values.size()) fail("out of bounds in constant memory");
  return values.data() + offset;
}

const Words& Step::part(int i, int part) const {
  const int index = operand(i).index;
  return warp.registers[index == kZeroRegister ? index : index + part];
}

namespace {

// An immediate or a constant.
template <class T>
T scalar(const Step& step, const Operand& operand) {
  T value = operand.value;
  if (operand.kind == Kind::constant) {
    const uint32_t offset = operand.value + step.warp.registers[operand.uniform][0];
    memcpy(&value, step.constant(operand.bank, offset, sizeof value), sizeof value);
  } else if (operand.kind != Kind::immediate) {
    fail("an operand is not a value");
  }
  return value;
}

template <class T>
Lanes<T> with_float_signs(const Lanes<T>& bits, const Operand& operand) {
  const T sign = T{1} << (8 * sizeof(T) - 1);
  const T kept = operand.absolute ? ~sign : ~T{0}, flipped = operand.negated ? sign : 0;
  return by_lane([&](int l) { return (bits[l] & kept) ^ flipped; });
}

}  // namespace

Words Step::word(int i) const {
  const Operand& source = operand(i);
  const int shift = source.shift;
  if (source.kind != Kind::reg) return broadcast(scalar<uint32_t>(*this, source) >> shift);
  const Words& values = warp.registers[source.index];
  return by_lane([&](int l) { return values[l] >> shift; });
}

Pairs Step::pair(int i) const {
  if (operand(i).kind != Kind::reg) return broadcast(scalar<uint64_t>(*this, operand(i)));
  const Words &low = part(i, 0), &high = part(i, 1);
  return by_lane([&](int l) { return uint64_t{high[l]} << 32 | low[l]; });
}

Words Step::integer(int i) const {
  const Words bits = word(i);
  const uint32_t one = operand(i).negated, flipped = one || operand(i).inverted ? ~0u : 0;
  return by_lane([&](int l) { return (bits[l] ^ flipped) + one; });
}

Lanes<float> Step::float32(int i) const {
  return bit_cast<Lanes<float>>(with_float_signs(word(i), operand(i)));
}

Lanes<double> Step::float64(int i) const {
  // An immediate is the upper half.
  if (operand(i).kind == Kind::immediate)
    return broadcast(bit_cast<double>(static_cast<uint64_t>(operand(i).value) << 32));
  return bit_cast<Lanes<double>>(with_float_signs(pair(i), operand(i)));
}

Mask Step::predicate(int i) const {
  const Operand& source = operand(i);
  const Mask flipped = source.inverted ? kAllLanes : 0;
  if (source.kind == Kind::predicate) return warp.predicates[source.index] ^ flipped;
  const Words signs = word(i);
  return lanes_where([&](int l) { return signs[l] >> 31 != 0; }) ^ flipped;
}

void Step::set(int i, const Words& values, int part) {
  if (operand(i).kind != Kind::reg) fail("a result is not a register");
  if (operand(i).index == kZeroRegister) return;
  Words& target = warp.registers[operand(i).index + part];
  const Mask lanes = written();
  if (lanes == kAllLanes) {
    target = values;
  } else {
    target = by_lane([&](int l) { return holds(lanes, l) ? values[l] : target[l]; });
  }
}

void Step::set(int i, const Pairs& values) {
  set(i, by_lane([&](int l) -> uint32_t { return values[l]; }), 0);
  set(i, by_lane([&](int l) -> uint32_t { return values[l] >> 32; }), 1);
}

void Step::set_predicate(int i, Mask values, int part) {
  if (!is_predicate(i)) fail("a result is not a predicate");
  if (operand(i).index == kTruePredicate) return;
  Mask& target = warp.predicates[operand(i).index + part];
  target = (target & ~written()) | (values & written());
}

Mask Step::joined(Mask result, int i) const {
  return has(OR) ? result | predicate(i) : has(XOR) ? result ^ predicate(i) : result & predicate(i);
}

}  // namespace interpreter
