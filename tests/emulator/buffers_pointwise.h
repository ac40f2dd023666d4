// The memory that the operations for dropout, pointwise chains and norms may touch.
#pragma once

#include "buffers.h"
#include "core/layers.h"

namespace cpfast::emulated {

inline void declare(const DropoutArgs& args) {
  const int64_t bytes = args.rows * args.points * args.channels * sizeof(float);
  input(args.values, bytes);
  input(args.keys, args.rows * sizeof(int64_t));
  output(args.result, bytes);
}

inline void declare(const PointwiseArgs& args) {
  const int64_t channel = args.rows * args.points * sizeof(float);
  const int64_t bytes = channel * args.stages[args.stage_count - 1].width;
  args.result == args.value ? updated(args.result, bytes) : output(args.result, bytes);
  if (args.result != args.input) input(args.input, channel * args.width);
  if (args.result != args.value) input(args.value, channel * args.width);
  input(args.keys, args.rows * sizeof(int64_t));
  for (const Stage* stage = args.stages; stage < args.stages + args.stage_count; ++stage) {
    const int64_t vector = (stage->by_row ? args.rows : 1) * stage->width * sizeof(float);
    input(stage->weight, greater<int64_t>(stage->depth, 1) * vector);
    input(stage->bias, vector);
  }
}

inline void declare(const GroupNormArgs& args) {
  const int64_t vector = args.width * sizeof(float);
  input(args.value, args.rows * args.points * vector);
  for (const float* each : {args.offset, args.weight, args.bias}) input(each, vector);
  output(args.sums, args.rows * args.parts * 2 * args.width * sizeof(double));
  output(args.result, 2 * args.rows * vector);
}

}  // namespace cpfast::emulated
