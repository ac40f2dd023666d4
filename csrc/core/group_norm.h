// From the sums of a row's channels to the weights and biases that normalise it.
//
// The sums are doubles, so a variance keeps float's digits even under a large mean.
#pragma once

#include "core/lanes.h"
#include "core/layers.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

struct GroupSums {
  double values = 0, squares = 0;

  // Adds a channel's sums over one part, as if the offset had been added to each of its values.
  CPFAST_INLINE void add(const GroupNormArgs& args, int64_t row, int64_t part, int64_t channel) {
    const double* sums = args.sums + (row * args.parts + part) * 2 * args.width + channel;
    const double offset = args.offset[channel], points = part == 0 ? args.points : 0;
    values += sums[0] + points * offset;
    squares += sums[args.width] + (2 * sums[0] + points * offset) * offset;
  }

  // Writes the results for the channels first, first + step, ... of the group.
  CPFAST_INLINE void write(const GroupNormArgs& args, int64_t row, int64_t group, int64_t size,
                           int first, int step) const {
    const double share = 1.0 / static_cast<double>(size * args.points), mean = values * share;
    const double variance = greater(0.0, squares * share - mean * mean);  // A NaN passes.
    const double factor = 1 / __builtin_sqrt(variance + args.epsilon);
    float *const weights = args.result + row * args.width,
                 *biases = weights + args.rows * args.width;
    const int64_t end = group + 1 == args.groups ? args.width : (group + 1) * size;
    for (int64_t channel = group * size + first; channel < end; channel += step) {
      const bool padding = channel >= args.channels;
      const float weight = static_cast<float>(factor * args.weight[channel]);
      const double bias = (args.offset[channel] - mean) * weight + args.bias[channel];
      weights[channel] = padding ? 0 : weight;
      biases[channel] = padding ? 0 : static_cast<float>(bias);
    }
  }
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
