// Floating-point arithmetic and conversions. Only the special functions may differ from a card's:
// they are rounded exactly here, where a card may be off by two units in the last place.
#include <fenv.h>
#include <math.h>

#include <algorithm>

#include "core/elements.h"
#include "machine.h"

namespace interpreter {
namespace {

using Floats = Lanes<float>;
using Doubles = Lanes<double>;

// The one NaN that float32 arithmetic gives.
constexpr uint32_t kNaN = 0x7FFFFFFF;

float canonical(float value) { return value == value ? value : bit_cast<float>(kNaN); }
float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0, value) : value; }

Floats flushed_if_asked(const Step& s, const Floats& values) {
  return s.has(FTZ) ? by_lane([&](int l) { return flushed(values[l]); }) : values;
}

Floats input(const Step& s, int i) { return flushed_if_asked(s, s.float32(i)); }

// `by_lane`, in the instruction's rounding mode.
template <class Function>
auto rounded(const Step& s, Function value_of) {
  if (!s.has(RZ) && !s.has(RM) && !s.has(RP)) return by_lane(value_of);
  fesetround(s.has(RZ) ? FE_TOWARDZERO : s.has(RM) ? FE_DOWNWARD : FE_UPWARD);
  // The compiler must not move the arithmetic out from between the two calls.
  asm volatile("" : : "r"(&value_of) : "memory");
  auto result = by_lane(value_of);
  asm volatile("" : : "r"(&result) : "memory");
  fesetround(FE_TONEAREST);
  return result;
}

void set_result(Step& s, const Floats& exact) {
  const Floats x = flushed_if_asked(s, exact);
  if (!s.has(SAT)) return s.set(0, by_lane([&](int l) { return canonical(x[l]); }));
  s.set(0, by_lane([&](int l) { return x[l] > 0 ? std::min(x[l], 1.f) : 0; }));
}

void add(Step& s) {
  const Floats a = input(s, 1), b = input(s, 2);
  set_result(s, rounded(s, [&](int l) { return a[l] + b[l]; }));
}

void multiply(Step& s) {
  const Floats a = input(s, 1), b = input(s, 2);
  const float up = s.has(M2) ? 2 : s.has(M4) ? 4 : s.has(M8) ? 8 : 1;
  const float down = s.has(D2) ? 2 : s.has(D4) ? 4 : s.has(D8) ? 8 : 1;
  set_result(s, rounded(s, [&, scale = up / down](int l) { return a[l] * scale * b[l]; }));
}

void multiply_add(Step& s) {
  const Floats a = input(s, 1), b = input(s, 2), c = input(s, 3);
  set_result(s, rounded(s, [&](int l) { return fmaf(a[l], b[l], c[l]); }));
}

void add_doubles(Step& s) {
  const Doubles a = s.float64(1), b = s.float64(2);
  s.set(0, rounded(s, [&](int l) { return a[l] + b[l]; }));
}

void multiply_doubles(Step& s) {
  const Doubles a = s.float64(1), b = s.float64(2);
  s.set(0, rounded(s, [&](int l) { return a[l] * b[l]; }));
}

void multiply_add_doubles(Step& s) {
  const Doubles a = s.float64(1), b = s.float64(2), c = s.float64(3);
  s.set(0, rounded(s, [&](int l) { return fma(a[l], b[l], c[l]); }));
}

void select(Step& s) {
  const Floats a = s.float32(1), b = s.float32(2);
  const Mask first = s.predicate(3);
  s.set(0, by_lane([&](int l) { return holds(first, l) ? a[l] : b[l]; }));
}

// The lesser where the predicate is true, with -0 below +0. A NaN loses, unless .NAN is given.
void extreme(Step& s) {
  const Words a = bit_cast<Words>(input(s, 1)), b = bit_cast<Words>(input(s, 2));
  const Mask least = s.predicate(3);
  const bool nan_wins = s.instruction.comparison == kUnordered;
  const auto key = [](uint32_t bits) -> int32_t { return bits ^ (0 - (bits >> 31)) >> 1; };
  const auto is_nan = [](uint32_t bits) { return int32_t(bits & 0x7FFFFFFF) > 0x7F800000; };
  s.set(0, by_lane([&](int l) {
          const uint32_t x = is_nan(a[l]) ? b[l] : a[l], y = is_nan(b[l]) ? a[l] : b[l];
          const uint32_t result = (key(x) < key(y)) == holds(least, l) ? x : y;
          return is_nan(result) ? kNaN : result;
        }));
  if (!nan_wins) return;
  s.set(0, by_lane([&](int l) { return is_nan(a[l]) || is_nan(b[l]) ? kNaN : s.part(0, 0)[l]; }));
}

void set_predicates(Step& s, Mask first, Mask second) {
  first = s.joined(first, 4);
  second = s.joined(second, 4);
  s.set_predicate(0, first);
  s.set_predicate(1, second);
}

void compare(Step& s) {
  const Mask result = s.compare(input(s, 2), input(s, 3));
  set_predicates(s, result, ~result);
}

void compare_to_float(Step& s) {
  const Mask result = s.joined(s.compare(input(s, 1), input(s, 2)), 3);
  s.set(0, by_lane([&](int l) { return holds(result, l) ? 1.f : 0.f; }));
}

// With .MIN or .MAX, the results are whether to take the first, and whether both are NaN.
void compare_doubles(Step& s) {
  const Doubles a = s.float64(2), b = s.float64(3);
  if (!s.has(MIN) && !s.has(MAX)) {
    const Mask result = s.compare(a, b);
    return set_predicates(s, result, ~result);
  }
  const bool least = s.has(MIN);
  const Mask first = lanes_where([&](int l) {
    if (a[l] == b[l]) return bool(signbit(a[l])) == least;
    return isnan(b[l]) || (least ? a[l] < b[l] : a[l] > b[l]);
  });
  set_predicates(s, first, lanes_where([&](int l) { return isnan(a[l]) && isnan(b[l]); }));
}

float reciprocal(float x) { return 1 / x; }
float reciprocal_root(float x) { return 1 / sqrtf(x); }

template <float (*function)(float)>
void special(Step& s) {
  const Floats a = s.float32(1);
  s.set(0, by_lane([&](int l) { return canonical(flushed(function(flushed(a[l])))); }));
}

// From the upper word of a double to that of its reciprocal, or of the reciprocal of its root.
template <bool kRoot>
void special_upper_word(Step& s) {
  const Words a = bit_cast<Words>(s.float32(1));
  const auto flush = [](uint32_t word) { return word & 0x7FF00000 ? word : word & 0x80000000; };
  s.set(0, by_lane([&](int l) {
          const double x = bit_cast<double>(uint64_t{flush(a[l])} << 32);
          return flush(bit_cast<uint64_t>(1 / (kRoot ? sqrt(x) : x)) >> 32);
        }));
}

// Whether a quotient needs the slow path. That one is always right, so any doubt takes it.
void check_division(Step& s) {
  const Words a = s.word(1), b = s.word(2);
  s.set_predicate(0, lanes_where([&](int l) {
                    const int top = (a[l] >> 23 & 255) - 127, bottom = (b[l] >> 23 & 255) - 127;
                    return top <= -103 || top >= 128 || bottom <= -126 || bottom >= 125 ||
                           top - bottom <= -125 || top - bottom >= 127;
                  }));
}

Doubles widened(const Floats& a) {
  return by_lane([&](int l) -> double { return a[l]; });
}

void widen(Step& s) { s.set(0, widened(s.float32(1))); }

void narrow(Step& s) {
  const Doubles a = s.float64(1);
  s.set(0, rounded(s, [&](int l) -> float { return a[l]; }));
}

template <class Integer>
void set_converted(Step& s, const Pairs& bits) {
  const auto a = by_lane([&](int l) -> Integer { return bits[l]; });
  if (s.has(F64)) return s.set(0, rounded(s, [&](int l) -> double { return a[l]; }));
  s.set(0, rounded(s, [&](int l) -> float { return a[l]; }));
}

void from_integer(Step& s) {
  if (s.has(U64)) return set_converted<uint64_t>(s, s.pair(1));
  if (s.has(S64)) return set_converted<int64_t>(s, s.pair(1));
  const Words a = s.integer(1);
  const int unused = 64 - (s.has(U8) || s.has(S8) ? 8 : s.has(U16) || s.has(S16) ? 16 : 32);
  const bool is_signed = !s.has(U8) && !s.has(U16) && !s.has(U32);
  set_converted<int64_t>(s, by_lane([&](int l) -> uint64_t {
                           const uint64_t top = uint64_t{a[l]} << unused;
                           return is_signed ? int64_t(top) >> unused : top >> unused;
                         }));
}

Doubles whole_numbers(const Step& s) {
  const Doubles a = s.has(F64) ? s.float64(1) : widened(input(s, 1));
  if (s.has(TRUNC)) return by_lane([&](int l) { return trunc(a[l]); });
  if (s.has(FLOOR)) return by_lane([&](int l) { return floor(a[l]); });
  if (s.has(CEIL)) return by_lane([&](int l) { return ceil(a[l]); });
  return by_lane([&](int l) { return nearbyint(a[l]); });
}

void round_to_whole(Step& s) {
  const Doubles a = whole_numbers(s);
  if (s.has(F64)) return s.set(0, a);
  s.set(0, by_lane([&](int l) -> float { return a[l]; }));
}

// It saturates. A NaN gives 0 from 32 bits to 32 bits, and otherwise the top bit alone.
void to_integer(Step& s) {
  const Doubles a = whole_numbers(s);
  const bool wide = s.has(U64) || s.has(S64), is_signed = !s.has(U64) && !s.has(U32);
  const uint64_t top = uint64_t{1} << (wide ? 63 : 31), most = is_signed ? top - 1 : 2 * top - 1;
  const double least = is_signed ? -1. * top : 0, beyond = is_signed ? 1. * top : 2. * top;
  const Pairs result = by_lane([&](int l) -> uint64_t {
    if (isnan(a[l])) return s.instruction.has_64 ? top : 0;
    if (a[l] >= beyond) return most;
    const double x = std::max(a[l], least);
    return is_signed ? uint64_t(int64_t(x)) : uint64_t(x);
  });
  if (wide) return s.set(0, result);
  s.set(0, by_lane([&](int l) -> uint32_t { return result[l]; }));
}

// The compiler uses half-precision arithmetic for two things only: -0 + x widens x,
void widen_half(Step& s) {
  if (s.operand(1).index != kZeroRegister) fail("no arithmetic in half precision");
  const Words a = s.word(2);
  const uint32_t kept = s.operand(2).absolute ? 0x7FFF : 0xFFFF, flip = s.operand(2).negated << 15;
  s.set(0, by_lane([&](int l) { return canonical(cpfast::from_float16((a[l] & kept) ^ flip)); }));
}

// and -0 * 0 + x moves an immediate while the other pipes are busy.
void move_halves(Step& s) {
  if (s.operand(1).index != kZeroRegister || s.operand(2).index != kZeroRegister || s.last() != 4)
    fail("no arithmetic in half precision");
  s.set(0, s.word(3));
}

// The fragments are laid out as csrc/cuda/mma.cuh says. A tensor core reads 19 bits of a float.
void tensor_product(Step& s) {
  if (s.active != kAllLanes) fail("a tensor core needs the whole warp");
  if (s.operand(3).negated) fail("a tensor core cannot negate its sum");
  const auto tf32 = [&](int i, int part) {
    const Words& bits = s.part(i, part);
    const uint32_t sign = s.operand(i).negated ? 0x80000000 : 0;
    return by_lane([&](int l) { return bit_cast<float>((bits[l] & 0xFFFFE000) ^ sign); });
  };
  const Floats left[] = {tf32(1, 0), tf32(1, 1), tf32(1, 2), tf32(1, 3)};
  const Floats right[] = {tf32(2, 0), tf32(2, 1)};
  // sums[row][column] is in part row / 8 * 2 + column % 2, of lane row % 8 * 4 + column / 2.
  float sums[16][8], columns[8][8];
  for (int part = 0; part < 4; ++part) {
    const Floats start = bit_cast<Floats>(s.part(3, part));
    for (int l = 0; l < kLanes; ++l) sums[part / 2 * 8 + l / 4][l % 4 * 2 + part % 2] = start[l];
  }
  for (int k = 0; k < 8; ++k) {
    for (int column = 0; column < 8; ++column)
      columns[k][column] = right[k / 4][column * 4 + k % 4];
  }
  for (int k = 0; k < 8; ++k) {
    for (int row = 0; row < 16; ++row) {
      const float factor = left[k / 4 * 2 + row / 8][row % 8 * 4 + k % 4];
      for (int column = 0; column < 8; ++column) sums[row][column] += factor * columns[k][column];
    }
  }
  for (int part = 0; part < 4; ++part) {
    const Floats sum =
        by_lane([&](int l) { return sums[part / 2 * 8 + l / 4][l % 4 * 2 + part % 2]; });
    s.set(0, bit_cast<Words>(sum), part);
  }
}

}  // namespace

const Definitions kFloatInstructions = {
    {"FADD", Pipe::fma, add, "FTZ SAT RZ RM RP"},
    {"FMUL", Pipe::fma, multiply, "FTZ SAT RZ RM RP D2 D4 D8 M2 M4 M8"},
    {"FFMA", Pipe::fma, multiply_add, "FTZ SAT RZ RM RP"},
    {"DADD", Pipe::f64, add_doubles, "RZ RM RP"},
    {"DMUL", Pipe::f64, multiply_doubles, "RZ RM RP"},
    {"DFMA", Pipe::f64, multiply_add_doubles, "RZ RM RP"},
    {"FSEL", Pipe::alu, select},
    {"FMNMX", Pipe::alu, extreme, "FTZ NAN"},
    {"FSETP", Pipe::alu, compare, "COMPARISON FTZ AND OR XOR"},
    {"FSET.BF", Pipe::alu, compare_to_float, "COMPARISON FTZ AND OR XOR"},
    {"DSETP", Pipe::f64, compare_doubles, "COMPARISON MIN MAX AND OR XOR"},
    {"MUFU.RCP", Pipe::slow, special<reciprocal>},
    {"MUFU.RSQ", Pipe::slow, special<reciprocal_root>},
    {"MUFU.SQRT", Pipe::slow, special<sqrtf>},
    {"MUFU.EX2", Pipe::slow, special<exp2f>},
    {"MUFU.LG2", Pipe::slow, special<log2f>},
    {"MUFU.RCP64H", Pipe::slow, special_upper_word<false>},
    {"MUFU.RSQ64H", Pipe::slow, special_upper_word<true>},
    {"FCHK", Pipe::slow, check_division},
    {"F2F.F64.F32", Pipe::slow, widen},
    {"F2F.F32.F64", Pipe::slow, narrow, "RZ RM RP"},
    {"I2F", Pipe::slow, from_integer, "F64 U8 S8 U16 S16 U32 U64 S64 RZ RM RP"},
    {"I2FP.F32", Pipe::alu, from_integer, "U32 S32 RZ"},
    {"FRND", Pipe::slow, round_to_whole, "FTZ F64 TRUNC FLOOR CEIL"},
    {"F2I", Pipe::slow, to_integer, "FTZ F64 U32 U64 S64 TRUNC FLOOR CEIL NTZ"},
    {"HADD2.F32", Pipe::fma, widen_half},
    {"HFMA2.MMA", Pipe::fma, move_halves},
    {"HMMA.1688.F32.TF32", Pipe::tensor, tensor_product},
};

}  // namespace interpreter
