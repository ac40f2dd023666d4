// The memory that the operations for the spectral convolution may touch.
#pragma once

#include "buffers.h"
#include "core/layers.h"

namespace cpfast::emulated {

inline void declare(const MixModesArgs& args) {
  input(args.sites, 4 * MixModesArgs::kTables * args.site_count);
  input(args.weights, 8 * round_up(args.channels, 8) * round_up(args.width, 8) * args.modes);
  input(args.input, 8 * args.rows * args.input_width * args.places);
  updated(args.result, 8 * args.rows * args.width * args.places);
}

inline void declare(const TruncatedDftArgs& args) {
  const int64_t modes = args.diagonal ? args.kept_down : args.kept_down * args.kept_across;
  const int64_t plane_bytes = 4 * args.rows * args.planes * args.points;
  const int64_t spectrum_bytes = 8 * args.rows * args.planes * modes;
  input(args.down, 8 * round_up(args.kept_down, 16) * round_up(ceil_div(args.height, 2), 16));
  input(args.across, 8 * round_up(args.kept_across, 4) * (round_up(args.length, 32) + 4));
  input(args.input, args.inverse ? spectrum_bytes : plane_bytes);
  output(args.result, args.inverse ? plane_bytes : spectrum_bytes);
}

inline void declare(const LineDftArgs& args) {
  const int64_t entry = 4 * args.rows * args.width * args.outer * args.inner;
  const int64_t bytes = entry * (args.inverse ? args.size : args.terms);
  input(args.matrix, 4 * round_up(args.size, 32) * round_up(args.terms, 32));
  input(args.input, entry * (args.inverse ? args.terms : args.size));
  args.add ? updated(args.result, bytes) : output(args.result, bytes);
}

}  // namespace cpfast::emulated
