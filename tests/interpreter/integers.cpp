// Integer arithmetic, bits and predicates. Results come first among the operands.
#include <algorithm>

#include "machine.h"

namespace interpreter {
namespace {

void move(Step& s) { s.set(0, s.integer(1)); }

void clear(Step& s) {
  if (s.operand(1).kind != Kind::reg) fail("only zero can be read");
  for (int part = 0; part < (s.has(_32) ? 1 : 2); ++part) s.set(0, Words{}, part);
}

void select(Step& s) {
  const Words a = s.integer(1), b = s.integer(2);
  const Mask first = s.predicate(3);
  s.set(0, by_lane([&](int l) { return holds(first, l) ? a[l] : b[l]; }));
}

// Adds `bits`, with operand i's sign, as the adder does: a negation is an inversion and a carry.
void accumulate(const Step& s, Pairs& sum, const Words& bits, int i) {
  const uint32_t one = s.operand(i).negated, flipped = one || s.operand(i).inverted ? ~0u : 0;
  sum = by_lane([&](int l) { return sum[l] + (bits[l] ^ flipped) + one; });
}

// The carries that .X takes from `count` predicates, from operand i on.
Pairs carries(const Step& s, int i, int count) {
  if (!s.has(X)) return {};
  const Mask first = s.predicate(i), second = count > 1 ? s.predicate(i + 1) : 0;
  return by_lane([&](int l) -> uint64_t { return holds(first, l) + holds(second, l); });
}

// Writes the low word, and the carries to the predicates before operand `first_source`.
void set_sum(Step& s, const Pairs& sum, int first_source) {
  s.set(0, by_lane([&](int l) -> uint32_t { return sum[l]; }));
  for (int i = 1; i < first_source; ++i)
    s.set_predicate(i, lanes_where([&](int l) { return static_cast<int>(sum[l] >> 32) >= i; }));
}

void add_two(Step& s) {
  const Words a = s.integer(1), b = s.integer(2);
  s.set(0, by_lane([&](int l) { return a[l] + b[l]; }));
}

void add_three(Step& s) {
  int first = 1;
  while (s.is_predicate(first)) ++first;
  Pairs sum = carries(s, first + 3, 2);
  for (int i = first; i < first + 3; ++i) accumulate(s, sum, s.word(i), i);
  set_sum(s, sum, first);
}

// (a << shift) + b. With .HI it is the upper word of a shifted pair, which .SX32 makes from a.
void shift_and_add(Step& s) {
  const int first = 1 + s.is_predicate(1), shift_at = first + 2 + (s.has(HI) && !s.has(SX32));
  const Words low = s.word(first);
  const Words high = shift_at > first + 2 ? s.word(first + 2)
                                          : by_lane([&](int l) { return 0u - (low[l] >> 31); });
  const int shift = s.operand(shift_at).value, dropped = s.has(HI) ? 32 : 0;
  const Words shifted = by_lane(
      [&](int l) -> uint32_t { return (uint64_t{high[l]} << 32 | low[l]) << shift >> dropped; });
  Pairs sum = carries(s, shift_at + 1, 1);
  accumulate(s, sum, shifted, first);
  accumulate(s, sum, s.word(first + 1), first + 1);
  set_sum(s, sum, first);
}

void multiply_add(Step& s) {
  const Words a = s.integer(1), b = s.integer(2), c = s.integer(3);
  const Mask carry = s.has(X) ? s.predicate(4) : 0;
  s.set(0, by_lane([&](int l) { return a[l] * b[l] + c[l] + holds(carry, l); }));
}

// A 64-bit product and addend. .HI keeps the upper word.
void multiply_add_wide(Step& s) {
  const int first = 1 + s.is_predicate(1);
  const Words a = s.integer(first), b = s.integer(first + 1);
  const Pairs c = s.pair(first + 2), carry = carries(s, first + 3, 1);
  const uint64_t one = s.operand(first + 2).negated;
  const uint64_t flipped = one || s.operand(first + 2).inverted ? ~uint64_t{0} : 0;
  const Pairs product =
      s.has(U32)
          ? by_lane([&](int l) { return uint64_t{a[l]} * b[l]; })
          : by_lane([&](int l) -> uint64_t { return int64_t{int32_t(a[l])} * int32_t(b[l]); });
  const Pairs partial = by_lane([&](int l) { return product[l] + (c[l] ^ flipped); });
  const Pairs sum = by_lane([&](int l) { return partial[l] + one + carry[l]; });
  if (first == 2)
    s.set_predicate(
        1, lanes_where([&](int l) { return partial[l] < product[l] || sum[l] < partial[l]; }));
  if (s.has(WIDE)) return s.set(0, sum);
  s.set(0, by_lane([&](int l) -> uint32_t { return sum[l] >> 32; }));
}

void multiply(Step& s) { s.has(WIDE) || s.has(HI) ? multiply_add_wide(s) : multiply_add(s); }

// In the order of unsigned numbers, whether or not the instruction is signed.
Words ordered(const Step& s, const Words& values) {
  const uint32_t sign = s.has(U32) ? 0 : 0x80000000;
  return by_lane([&](int l) { return values[l] ^ sign; });
}

// The lesser where the last operand is true, and the greater elsewhere.
Words extreme(const Step& s, const Words& a, const Words& b) {
  const Words x = ordered(s, a), y = ordered(s, b);
  const Mask least = s.predicate(s.last());
  const Words result =
      by_lane([&](int l) { return (x[l] < y[l]) == holds(least, l) ? a[l] : b[l]; });
  if (!s.has(RELU)) return result;
  return by_lane([&](int l) { return result[l] >> 31 ? 0 : result[l]; });
}

void extreme_of_two(Step& s) { s.set(0, extreme(s, s.integer(1), s.integer(2))); }

void extreme_of_three(Step& s) {
  s.set(0, extreme(s, extreme(s, s.integer(1), s.integer(2)), s.integer(3)));
}

void add_and_extreme(Step& s) {
  const Words a = s.integer(1), b = s.integer(2);
  s.set(0, extreme(s, by_lane([&](int l) { return a[l] + b[l]; }), s.integer(3)));
}

void absolute(Step& s) {
  const Words a = s.integer(1);
  s.set(0, by_lane([&](int l) { return a[l] >> 31 ? 0 - a[l] : a[l]; }));
}

void compare(Step& s) {
  const Words a = ordered(s, s.integer(2)), b = ordered(s, s.integer(3));
  Mask result = s.compare(a, b);
  if (s.has(EX)) {  // These are upper words. Where they are equal, the lower words' result stands.
    const Mask equal = lanes_where([&](int l) { return a[l] == b[l]; });
    result = (result & ~equal) | (s.predicate(5) & equal);
  }
  const Mask first = s.joined(result, 4), second = s.joined(~result, 4);
  s.set_predicate(0, first);
  s.set_predicate(1, second);
}

// Each bit of the result is the bit of `table` that the bits of a, b and c number.
uint32_t look_up(uint32_t table, uint32_t a, uint32_t b, uint32_t c) {
  const auto entry = [=](int i) { return 0 - (table >> i & 1); };
  const auto by_c = [=](int i) { return (c & entry(i + 1)) | (~c & entry(i)); };
  const auto by_b = [=](int i) { return (b & by_c(i + 2)) | (~b & by_c(i)); };
  return (a & by_b(4)) | (~a & by_b(0));
}

void logic(Step& s) {
  const int target = s.is_predicate(0);
  const Words a = s.integer(target + 1), b = s.integer(target + 2), c = s.integer(target + 3);
  const uint32_t table = s.operand(target + 4).value;
  const Words result = by_lane([&](int l) { return look_up(table, a[l], b[l], c[l]); });
  if (target)
    s.set_predicate(0, lanes_where([&](int l) { return result[l] != 0; }) | s.predicate(6));
  s.set(target, result);
}

void predicate_logic(Step& s) {
  const Mask a = s.predicate(2), b = s.predicate(3), c = s.predicate(4);
  for (int i = 0; i < 2; ++i) s.set_predicate(i, look_up(s.operand(5 + i).value, a, b, c));
}

// Shifts the pair of operands 3 and 1. Too great a distance wraps with .W, and is clamped without.
void funnel_shift(Step& s) {
  const Words low = s.integer(1), distance = s.integer(2), high = s.integer(3);
  const uint32_t most = s.instruction.has_64 ? 64 : 32, dropped = s.has(HI) ? 32 : 0;
  const bool wraps = s.has(W), right = s.has(R), is_signed = s.has(S32) || s.has(S64);
  s.set(0, by_lane([&](int l) -> uint32_t {
          const uint64_t by = wraps ? distance[l] & (most - 1) : std::min(distance[l], most);
          const uint64_t value = uint64_t{high[l]} << 32 | low[l];
          const uint64_t fill = right && is_signed ? 0 - (value >> 63) : 0;
          const uint64_t moved = right ? (value ^ fill) >> (by & 63) : value << (by & 63);
          return ((by < 64 ? moved : 0) ^ fill) >> dropped;
        }));
}

// Each of four nibbles picks a byte of the pair, or with its top bit that byte's sign.
void permute_bytes(Step& s) {
  const Words low = s.integer(1), picks = s.integer(2), high = s.integer(3);
  s.set(0, by_lane([&](int l) {
          uint32_t result = 0;
          for (int i = 0; i < 4; ++i) {
            const uint32_t pick = picks[l] >> 4 * i;
            const uint32_t byte = (pick & 4 ? high[l] : low[l]) >> 8 * (pick & 3) & 255;
            result |= (pick & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
          }
          return result;
        }));
}

void count_bits(Step& s) {
  const Words a = s.integer(1);
  s.set(0, by_lane([&](int l) -> uint32_t { return __builtin_popcount(a[l]); }));
}

void leading_one(Step& s) {
  const Words a = s.integer(1);
  s.set(0, by_lane([&](int l) -> uint32_t {
          if (!a[l]) return ~0u;
          return s.has(SH) ? __builtin_clz(a[l]) : 31 - __builtin_clz(a[l]);
        }));
}

void reverse_bits(Step& s) {
  const Words a = s.integer(1);
  Words result{};
  for (int bit = 0; bit < 32; ++bit)
    result = by_lane([&](int l) { return result[l] << 1 | (a[l] >> bit & 1); });
  s.set(0, result);
}

uint32_t low_bits(uint32_t count) { return count < 32 ? (1u << count) - 1 : ~0u; }

void extend(Step& s) {
  const Words a = s.integer(1), width = s.integer(2);
  s.set(0, by_lane([&](int l) {
          const uint32_t kept = low_bits(s.has(W) ? width[l] & 31 : width[l]);
          const uint32_t sign = s.has(U32) ? 0 : kept ^ kept >> 1;
          return ((a[l] & kept) ^ sign) - sign;
        }));
}

void bit_mask(Step& s) {
  const Words first = s.integer(1), width = s.integer(2);
  s.set(0, by_lane([&](int l) { return first[l] < 32 ? low_bits(width[l]) << first[l] : 0; }));
}

void pack_predicates(Step& s) {
  const int shift = s.has(B1) ? 8 : s.has(B2) ? 16 : s.has(B3) ? 24 : 0;
  Words result = s.integer(2);
  for (int i = 0; i < 8; ++i) {
    if (!(s.operand(3).value >> i & 1)) continue;
    const Mask values = i < kTruePredicate ? s.warp.predicates[s.operand(1).index + i] : 0;
    const uint32_t bit = 1u << (shift + i);
    result = by_lane([&](int l) { return holds(values, l) ? result[l] | bit : result[l] & ~bit; });
  }
  s.set(0, result);
}

void unpack_predicates(Step& s) {
  const Words bits = s.word(1);
  for (int i = 0; i < kTruePredicate; ++i) {
    if (s.last() < 2 || s.operand(2).value >> i & 1)
      s.set_predicate(0, lanes_where([&](int l) { return (bits[l] >> i & 1) != 0; }), i);
  }
}

}  // namespace

const Definitions kIntegerInstructions = {
    {"MOV", Pipe::alu, move},
    {"CS2R", Pipe::alu, clear, "32"},
    {"SEL", Pipe::alu, select},
    {"VIADD", Pipe::fma, add_two},
    {"IADD3", Pipe::alu, add_three, "X"},
    {"LEA", Pipe::alu, shift_and_add, "HI X SX32"},
    {"IMAD", Pipe::imad, multiply, "MOV SHL IADD WIDE HI U32 X"},
    {"IMNMX", Pipe::alu, extreme_of_two, "U32"},
    {"VIMNMX", Pipe::alu, extreme_of_two, "U32 RELU"},
    {"VIMNMX3", Pipe::alu, extreme_of_three, "U32 RELU"},
    {"VIADDMNMX", Pipe::alu, add_and_extreme, "U32 RELU"},
    {"IABS", Pipe::alu, absolute},
    {"ISETP", Pipe::alu, compare, "COMPARISON U32 AND OR XOR EX"},
    {"LOP3.LUT", Pipe::alu, logic},
    {"PLOP3.LUT", Pipe::alu, predicate_logic},
    {"SHF", Pipe::alu, funnel_shift, "L R W U32 S32 U64 S64 HI"},
    {"PRMT", Pipe::alu, permute_bytes},
    {"POPC", Pipe::slow, count_bits},
    {"FLO.U32", Pipe::slow, leading_one, "SH"},
    {"BREV", Pipe::slow, reverse_bits},
    {"SGXT", Pipe::alu, extend, "W U32"},
    {"BMSK", Pipe::alu, bit_mask},
    {"P2R", Pipe::alu, pack_predicates, "B1 B2 B3"},
    {"UP2UR", Pipe::uniform, pack_predicates, "B1 B2 B3"},
    {"R2P", Pipe::alu, unpack_predicates},
};

}  // namespace interpreter
