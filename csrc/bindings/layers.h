// Binds the operations of core/layers.h, for a Backend as in bindings/operations.h.
#pragma once

#include "bindings/operations.h"
#include "core/layers.h"

namespace cpfast::bindings {

using PyStage = std::tuple<bool, int64_t, int64_t, Address, Address, int, int64_t, double, bool,
                           int64_t, float>;
using PyModes = std::array<int64_t, 4>;

template <class Backend>
void bind_dropout(py::module_& module) {
  module.def("dropout",
             [](py::handle context, int64_t rows, int64_t points, int64_t channels, Address values,
                Address keys, int activation, int64_t draw, double rate, Address result) {
               const DropoutArgs args{rows,
                                      points,
                                      channels,
                                      at<float>(values),
                                      at<int64_t>(keys),
                                      static_cast<Activation>(activation),
                                      {draw, rate},
                                      at<float>(result)};
               return Backend::run(args, context);
             });
}

inline std::vector<Stage> unpack(const std::vector<PyStage>& chain) {
  std::vector<Stage> stages;
  for (const auto& [skip, depth, columns, weight, bias, activation, draw, rate, by_row, normed,
                    epsilon] : chain) {
    stages.push_back({skip,
                      depth,
                      columns,
                      at<float>(weight),
                      at<float>(bias),
                      static_cast<Activation>(activation),
                      {draw, rate},
                      by_row,
                      normed,
                      epsilon});
  }
  return stages;
}

template <class Backend>
void bind_pointwise(py::module_& module) {
  module.def("pointwise",
             [](py::handle context, int64_t rows, int64_t points, int64_t width, Address input,
                Address value, Address keys, const std::vector<PyStage>& chain, Address result) {
               const std::vector<Stage> stages = unpack(chain);
               const PointwiseArgs args{rows,
                                        points,
                                        width,
                                        at<float>(input),
                                        at<float>(value),
                                        at<int64_t>(keys),
                                        static_cast<int64_t>(stages.size()),
                                        stages.data(),
                                        at<float>(result)};
               return Backend::run(args, context);
             });
}

template <class Backend>
void bind_group_norm(py::module_& module) {
  module.def("group_norm", [](py::handle context, int64_t rows, const std::array<int64_t, 5>& sizes,
                              double epsilon, Address value, Address offset, Address weight,
                              Address bias, Address sums, Address result) {
    const auto [points, width, channels, groups, parts] = sizes;
    const GroupNormArgs args{rows,
                             points,
                             width,
                             channels,
                             groups,
                             parts,
                             epsilon,
                             at<float>(value),
                             at<float>(offset),
                             at<float>(weight),
                             at<float>(bias),
                             at<double>(sums),
                             at<float>(result)};
    return Backend::run(args, context);
  });
}

template <class Backend>
void bind_line_dft(py::module_& module) {
  module.def("line_dft", [](py::handle context, int64_t rows, const std::array<int, 5>& sizes,
                            bool inverse, bool add, Address matrix, Address input, Address result) {
    const auto [width, outer, size, inner, terms] = sizes;
    const LineDftArgs args{rows,
                           width,
                           outer,
                           size,
                           inner,
                           terms,
                           inverse,
                           add,
                           at<float>(matrix),
                           at<float>(input),
                           at<float>(result)};
    return Backend::run(args, context);
  });
}

template <class Backend>
void bind_mix_modes(py::module_& module) {
  module.def("mix_modes", [](py::handle context, int64_t rows, const std::array<int, 7>& sizes,
                             Address sites, Address weights, Address input, Address result) {
    const auto [channels, input_width, width, places, modes, site_count, paired_count] = sizes;
    const MixModesArgs args{rows,
                            channels,
                            input_width,
                            width,
                            places,
                            modes,
                            site_count,
                            paired_count,
                            at<int32_t>(sites),
                            at<float>(weights),
                            at<float>(input),
                            at<float>(result)};
    return Backend::run(args, context);
  });
}

template <class Backend>
void bind_truncated_dft(py::module_& module) {
  module.def("truncated_dft", [](py::handle context, int64_t rows, int64_t planes, bool inverse,
                                 const std::array<int, 6>& sizes, Address down, Address across,
                                 Address input, Address result) {
    const auto [points, height, length, kept_down, kept_across, diagonal] = sizes;
    const TruncatedDftArgs args{rows,
                                planes,
                                inverse,
                                points,
                                height,
                                length,
                                kept_down,
                                kept_across,
                                diagonal != 0,
                                at<float>(down),
                                at<float>(across),
                                at<float>(input),
                                at<float>(result)};
    return Backend::run(args, context);
  });
}

template <class Backend>
void bind_spectral(py::module_& module) {
  module.def("spectral", [](py::handle context, int64_t rows, const std::array<PyModes, 3>& axes,
                            int64_t channels, int64_t width, bool factorised, Address input,
                            Address weights, Address spectrum, Address result) {
    SpectralArgs args{rows,
                      {},
                      channels,
                      width,
                      at<float>(input),
                      at<float>(weights),
                      at<float>(spectrum),
                      at<float>(result),
                      factorised};
    for (int i = 0; i < 3; ++i) args.axes[i] = {axes[i][0], axes[i][1], axes[i][2], axes[i][3]};
    return Backend::run(args, context);
  });
}

}  // namespace cpfast::bindings
