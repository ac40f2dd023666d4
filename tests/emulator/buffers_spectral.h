// The memory that the operations for the spectral convolution may touch.
#pragma once

#include "buffers.h"
#include "core/layers.h"

namespace cpfast::emulated {

inline void declare(const MixModesArgs& args) {
  const int64_t bytes = 8 * args.rows * args.width * args.places;
  input(args.sites, 3 * 4 * args.site_count);
  input(args.reads, 4 * args.modes);
  input(args.input, bytes);
  input(args.weights, 8 * args.channels * args.width * args.modes);
  updated(args.result, bytes);
}

}  // namespace cpfast::emulated
