// The small launches before and after a split one.
#pragma once

#include "core/lanes.h"

namespace cpfast::cuda {

// Zeroes `count` 64-bit words.
void clear(void* words, int64_t count, void* stream);

// Sums [parts, size] into [size], in an order that depends on `parts` alone.
void sum_parts(const double* partial, int64_t parts, int64_t size, double* sums, void* stream);
void sum_parts(const int32_t* partial, int64_t parts, int64_t size, int32_t* sums, void* stream);

// A Reduction of values among which NaN stands for none.
struct ReduceObserved {
  Reduction reduction;

  CPFAST_INLINE double operator()(double a, double b) const {
    if (a != a || b != b) return a != a ? b : a;
    return reduction == Reduction::maximum ? greater(a, b) : a + b;
  }
};

// The same as sum_parts, by `reduce`.
void reduce_parts(const double* partial, int64_t parts, int64_t size, ReduceObserved reduce,
                  double* values, void* stream);

}  // namespace cpfast::cuda
