// Random operands, each in an allocation of exactly its size so that ASan sees any overrun.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>
#include <list>
#include <random>
#include <vector>

#include "core/args.h"

namespace check {

using namespace cpfast;

// An operand as the kernels see it, and its values in row-major order.
template <class C>
struct Operand {
  Matrix matrix{};
  std::vector<C> values;
};

template <class C>
class Problem {
 public:
  Problem(unsigned seed, int64_t rows, int64_t cols) : rows(rows), cols(cols), random_(seed) {
    score = static_cast<Score>(pick(5));
    truth = operand();
    pred = operand();
    upper = operand();
    if (pick(2)) scale = operand(true);
    if (pick(2)) add_mask();
    do group = 1 + pick(cols);
    while (cols % group != 0);
  }

  int64_t pick(int64_t choices) { return random_() % choices; }

  Source source() const {
    const bool forecast = score != Score::value;
    return {rows,
            cols,
            kCompute,
            score,
            truth.matrix,
            forecast ? pred.matrix : Matrix{},
            score == Score::interval ? upper.matrix : Matrix{},
            forecast ? scale.matrix : Matrix{},
            mask};
  }

  bool observed(int64_t i) const {
    return !std::isnan(truth.values[i]) && (!mask.data || counts_[i]);
  }

  // By the rules in the documentation, not by csrc/core.
  C score_at(int64_t i) const {
    if (!observed(i)) return NAN;
    const C y = truth.values[i], p = pred.values[i], u = upper.values[i];
    if (score == Score::value) return y;
    const C s = scale.matrix.data ? scale.values[i] : 1;
    if (!std::isfinite(p) || !std::isfinite(s)) return INFINITY;
    if (score == Score::interval && !std::isfinite(u)) return INFINITY;
    const C error = score == Score::absolute ? std::abs(y - p)
                    : score == Score::above  ? y - p
                    : score == Score::below  ? p - y
                                             : std::max(p - y, y - u);
    return error == 0 ? 0 : error / s;
  }

  static constexpr DType kCompute = sizeof(C) == 4 ? DType::float32 : DType::float64;
  const int64_t rows, cols;
  int64_t group;
  Score score;
  Operand<C> truth, pred, upper, scale;
  Matrix mask{};

 private:
  Operand<C> operand(bool positive = false) {
    const DType narrow[] = {DType::float32, DType::float16, DType::bfloat16};
    const DType dtype = pick(2) ? kCompute : narrow[pick(3)];
    const int64_t size = dtype == DType::float64 ? 8 : dtype == DType::float32 ? 4 : 2;
    const int64_t step = pick(4) ? 1 : 2, pitch = cols * step + pick(2);
    auto& bytes = memory_.emplace_back(((rows - 1) * pitch + (cols - 1) * step + 1) * size);
    Operand<C> result{{bytes.data(), dtype, pitch, step}, {}};
    const int64_t distinct = pick(2) ? 5 : 1 << 30, odd = pick(2) ? 10 : 1 << 30;
    for (int64_t i = 0; i < rows * cols; ++i) {
      double value = 4.0 * pick(distinct) / distinct - 2;
      if (pick(odd) == 0) value = std::vector<double>{NAN, INFINITY, -INFINITY, 0}[pick(4)];
      char* at = bytes.data() + (i / cols * pitch + i % cols * step) * size;
      result.values.push_back(static_cast<C>(put(positive ? std::abs(value) : value, dtype, at)));
    }
    return result;
  }

  // Returns the value as it was stored.
  static double put(double value, DType dtype, char* at) {
    const auto store = [at](auto rounded) {
      std::memcpy(at, &rounded, sizeof rounded);
      return static_cast<double>(rounded);
    };
    if (dtype == DType::float64) return store(value);
    if (dtype == DType::float32) return store(static_cast<float>(value));
    if (dtype == DType::float16) {  // by hand, since not every compiler has such a type
      const int sign = std::signbit(value) << 15;
      if (!std::isfinite(value)) {
        store(static_cast<uint16_t>(sign | (std::isnan(value) ? 0x7e00 : 0x7c00)));
        return value;
      }
      const int exponent = std::ilogb(std::fmax(std::abs(value), 0x1p-14));
      const double units = std::nearbyint(std::ldexp(value, 10 - exponent));
      store(static_cast<uint16_t>(sign + ((exponent + 14) << 10) + std::abs(units)));
      return std::ldexp(units, exponent - 10);
    }
    float single = static_cast<float>(value);
    std::memset(&single, 0, 2);
    std::memcpy(at, reinterpret_cast<char*>(&single) + 2, 2);
    return single;
  }

  void add_mask() {
    for (int64_t i = 0; i < rows * cols; ++i) counts_.push_back(pick(4) != 0);
    counts_.shrink_to_fit();
    mask = {counts_.data(), DType::boolean, cols, 1};
  }

  std::mt19937_64 random_;
  std::list<std::vector<char>> memory_;
  std::vector<char> counts_;
};

}  // namespace check
