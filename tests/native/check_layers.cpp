// The kernels of core/layers.h against scalar loops in double. Every array has exactly its size, so
// that ASan sees any overrun.
#include <complex>
#include <list>
#include <random>
#include <string>
#include <vector>

#include "core/masks.h"
#include "expect.h"

namespace check {
namespace {

using namespace cpfast;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Complexes = std::vector<std::complex<double>>;

double activated(Activation activation, double x) {
  if (activation == Activation::gelu) return x * std::erfc(-x / std::sqrt(2)) / 2;
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  if (activation == Activation::tanh) return std::tanh(x);
  return activation == Activation::relu && x < 0 ? 0 : x;
}

double mask_at(int64_t key, const Dropout& dropout, int64_t place) {
  return Mask(key, dropout).factor<float>(static_cast<uint32_t>(place));
}

// The mean of `values`, and what their distances from it are divided by.
std::pair<double, double> mean_and_spread(const Doubles& values, double epsilon) {
  double mean = 0, variance = 0;
  for (const double x : values) mean += x / values.size();
  for (const double x : values) variance += (x - mean) * (x - mean) / values.size();
  return {mean, std::sqrt(variance + epsilon)};
}

Doubles through(Stage stage, int64_t row, const Doubles& input, const Doubles& value) {
  Doubles source = stage.skip ? input : value;
  if (stage.by_row) stage.weight += row * stage.width, stage.bias += row * stage.width;
  if (stage.normed) {
    const auto [mean, spread] =
        mean_and_spread({value.begin(), value.begin() + stage.normed}, stage.epsilon);
    for (double& x : source) x = (x - mean) / spread;
  }
  Doubles result(stage.width);
  for (int64_t j = 0; j < stage.width; ++j) {
    double sum = stage.bias[j] + (stage.skip ? value[j] : 0);
    if (stage.depth == 0) sum += source[j] * stage.weight[j];
    for (int64_t i = 0; i < stage.depth; ++i) sum += source[i] * stage.weight[i * stage.width + j];
    result[j] = activated(stage.activation, sum);
  }
  return result;
}

// A kept mode's wave over all points, at the frequencies that are read or those that are written.
Complexes wave_of(const Modes (&axes)[3], int64_t mode, int64_t Modes::* first) {
  Complexes wave{1};
  for (int i = 2; i >= 0; mode /= axes[i--].kept) {
    const double turns = static_cast<double>(axes[i].*first + mode % axes[i].kept) / axes[i].size;
    Complexes longer;
    for (int64_t at = 0; at < axes[i].size; ++at) {
      const auto phase = std::polar(1.0, 2 * M_PI * turns * at);
      for (const auto& inner : wave) longer.push_back(phase * inner);
    }
    wave = longer;
  }
  return wave;
}

// Adds one mode's part of the convolution to `sums`, which is laid out like the result.
void add_mode(const SpectralArgs& args, int64_t mode, Doubles& sums) {
  const Complexes read = wave_of(args.axes, mode, &Modes::from);
  const Complexes written = wave_of(args.axes, mode, &Modes::to);
  const int64_t points = read.size(), width = args.width, last = mode % args.axes[2].kept;
  const double mirrored = last == 0 || 2 * last == args.axes[2].size ? 1 : 2;
  for (int64_t row = 0; row < args.rows; ++row) {
    Complexes mixed(args.channels);
    for (int64_t i = 0; i < args.channels; ++i) {
      std::complex<double> sum;
      for (int64_t p = 0; p < points; ++p) {
        sum += std::conj(read[p]) * double{args.input[(row * points + p) * width + i]};
      }
      const float* weight = args.weights + (mode * args.channels + i) * 2 * width;
      for (int64_t j = 0; j < args.channels; ++j) {
        mixed[j] += sum * std::complex<double>(weight[j], weight[width + j]);
      }
    }
    for (int64_t p = 0; p < points; ++p) {
      for (int64_t j = 0; j < args.channels; ++j) {
        sums[(row * points + p) * width + j] += mirrored * (mixed[j] * written[p]).real();
      }
    }
  }
}

// Adds a factorised convolution to `sums`, with each line of each axis as a row of its own.
void add_axes(const SpectralArgs& args, Doubles& sums) {
  const int64_t total = sums.size();
  SpectralArgs lines = args;
  lines.axes[0] = lines.axes[1] = {1, 1, 0, 0};
  int64_t step = total / args.rows;
  for (const Modes& axis : args.axes) {
    step /= axis.size;
    const auto place = [&](int64_t i) {
      const int64_t line = i / args.width / axis.size, inner = step / args.width;
      return (line / inner * axis.size + i / args.width % axis.size) * step +
             line % inner * args.width + i % args.width;
    };
    Floats input(total);
    Doubles own(total);
    for (int64_t i = 0; i < total; ++i) input[i] = args.input[place(i)];
    lines.rows = total / args.width / axis.size, lines.axes[2] = axis, lines.input = input.data();
    for (int64_t mode = 0; mode < axis.kept; ++mode) add_mode(lines, mode, own);
    for (int64_t i = 0; i < total; ++i) sums[place(i)] += own[i];
    lines.weights += axis.kept * args.channels * 2 * args.width;
  }
}

class Layers {
 public:
  // One problem in eight is large enough to be shared between threads.
  Layers(const cpu::Kernels& kernels, unsigned seed)
      : kernels_(kernels), random_(seed), large_(seed % 8 == 7), keys_(1 + pick(3)) {
    for (int64_t& key : keys_) key = static_cast<int64_t>(random_());
  }

  void check_dropout() {
    const int64_t channels = pick(3) ? 1 + pick(40) : 1;
    const int64_t points = large_ ? 70001 / channels : 1 + pick(150), size = points * channels;
    const Floats values = noise(rows() * size, 4);
    Floats result(values.size(), NAN);
    const DropoutArgs args{rows(),       points,       channels,  values.data(),
                           keys_.data(), activation(), dropout(), result.data()};
    kernels_.dropout(args, kThreads);
    for (int64_t i = 0; i < rows() * size; ++i) {
      const int64_t place = i % channels * points + i % size / channels;
      const double factor = mask_at(keys_[i / size], args.dropout, place);
      expect("a masked value", result[i], activated(args.activation, values[i]) * factor, 2e-6);
    }
  }

  void check_pointwise() {
    const int64_t channels = 1 + pick(40), width = padded(channels);
    const int64_t hidden = pick(2) ? 1 + pick(40) : 32;
    const int64_t points = large_ ? 70001 / padded(hidden) / rows() : 1 + pick(80);
    std::vector<Stage> stages{stage(true, channels, width), stage(false, channels, padded(hidden)),
                              stage(false, hidden, width), stage(true, 0, width),
                              stage(false, 0, width)};
    Stage& last_stage = stages.back();
    if ((last_stage.by_row = pick(2))) {
      last_stage.weight = weights_.emplace_back(noise(rows() * width)).data();
      last_stage.bias = weights_.emplace_back(noise(rows() * width)).data();
    }
    last_stage.normed = pick(2) * channels, last_stage.epsilon = 0.1f;
    stages.resize(1 + pick(5));
    const int64_t count = stages.size(), last = stages.back().width;
    const Floats input = noise(rows() * points * width), start = noise(input.size());
    const bool in_place = last == width && pick(2);
    Floats result = in_place ? start : Floats(rows() * points * last, NAN);
    kernels_.pointwise({rows(), points, width, input.data(), (in_place ? result : start).data(),
                        keys_.data(), count, stages.data(), result.data()},
                       kThreads);
    for (int64_t p = 0; p < rows() * points; ++p) {
      const Doubles own(&input[p * width], &input[p * width] + width);
      Doubles value(&start[p * width], &start[p * width] + width);
      for (const Stage& each : stages) {
        value = through(each, p / points, own, value);
        for (int64_t j = 0; j < each.width; ++j) {
          value[j] *= mask_at(keys_[p / points], each.dropout, j * points + p % points);
        }
      }
      for (int64_t j = 0; j < last; ++j) expect("a chain", result[p * last + j], value[j], 1e-4);
    }
  }

  void check_group_norm() {
    const int64_t groups = 1 + pick(5), size = 1 + pick(7), width = padded(groups * size);
    const int64_t points = large_ ? 70001 / width : 1 + pick(150), parts = 1 + pick(4);
    const Floats value = noise(rows() * points * width);
    const Floats offset = noise(width), weight = noise(width), bias = noise(width);
    Doubles sums(rows() * parts * 2 * width, NAN);
    Floats result(2 * rows() * width, NAN);
    kernels_.group_norm({rows(), points, width, groups * size, groups, parts, 0.1, value.data(),
                         offset.data(), weight.data(), bias.data(), sums.data(), result.data()},
                        kThreads);
    for (int64_t at = 0; at < rows() * width; ++at) {
      const int64_t row = at / width, channel = at % width, first = channel / size * size;
      double factor = 0, shift = 0;
      if (channel < groups * size) {
        Doubles group;
        for (int64_t i = 0; i < points * size; ++i) {
          const int64_t own = first + i % size;
          group.push_back(double{value[(row * points + i / size) * width + own]} + offset[own]);
        }
        const auto [mean, spread] = mean_and_spread(group, 0.1);
        factor = weight[channel] / spread;
        shift = (offset[channel] - mean) * factor + bias[channel];
      }
      expect("a norm's weight", result[at], factor, 1e-6);
      expect("a norm's bias", result[rows() * width + at], shift, 1e-6);
    }
  }

  void check_spectral(bool factorised) {
    const int64_t channels = 1 + pick(20), width = padded(channels), dimensions = 1 + pick(3);
    SpectralArgs args{rows(), {}, channels, width, nullptr, nullptr, nullptr, nullptr};
    args.factorised = factorised;
    int64_t points = 1, modes = factorised ? 0 : 1;
    for (int i = 0; i < 3; ++i) {
      const int64_t most = dimensions == 1 ? 130 : dimensions == 2 ? 18 : 7;
      const int64_t size = large_ ? 26 + pick(3) : i < 3 - dimensions ? 1 : 1 + pick(most);
      const bool real = factorised || i == 2;
      int64_t kept = 1 + pick(large_ ? 2 : real ? size / 2 + 1 : size);
      if (factorised && i < 2 && pick(3) == 0) kept = 0;
      args.axes[i] = {size, kept, real ? 0 : pick(size), real ? 0 : pick(size)};
      points *= size, modes = factorised ? modes + kept : modes * kept;
    }
    // These sizes keep the result near 1. The padding of a field and of its weights is zero.
    Floats input = noise(rows() * points * width);
    Floats weights = noise(modes * channels * 2 * width, 1 / std::sqrt(points * modes * channels));
    for (Floats* array : {&input, &weights}) {
      for (size_t i = 0; i < array->size(); ++i) (*array)[i] *= int64_t(i % width) < channels;
    }
    Floats spectrum(2 * input.size() / args.axes[2].size * args.axes[2].kept, NAN);
    Floats result(input.size(), NAN);
    args.input = input.data(), args.weights = weights.data();
    args.spectrum = spectrum.data(), args.result = result.data();
    kernels_.spectral(args, kThreads);
    Doubles sums(result.size());
    for (int64_t mode = 0; !factorised && mode < modes; ++mode) add_mode(args, mode, sums);
    if (factorised) add_axes(args, sums);
    for (size_t i = 0; i < sums.size(); ++i) expect("a convolution", result[i], sums[i], 2e-5);
  }

 private:
  int64_t pick(int64_t choices) { return random_() % choices; }
  int64_t rows() const { return keys_.size(); }
  Activation activation() { return static_cast<Activation>(pick(5)); }
  Dropout dropout() { return {pick(int64_t{1} << 40), 0.25 * pick(3)}; }

  int64_t padded(int64_t channels) const {
    const std::string name = kernels_.name;
    return round_up(channels, name == "avx512" || name == "wide" ? 16 : name == "avx2" ? 8 : 4);
  }

  Floats noise(int64_t size, double most = 1) {
    Floats values(size);
    for (float& value : values) value = static_cast<float>(most * (pick(2001) - 1000) / 1000);
    return values;
  }

  Stage stage(bool skip, int64_t depth, int64_t width) {
    const int64_t lines = greater<int64_t>(depth, 1);
    float* weight = weights_.emplace_back(noise(lines * width, 1 / std::sqrt(lines))).data();
    // A model's last layer leaves most of a vector as padding.
    const int64_t columns = pick(2) ? width : width - padded(1) + 1 + pick(4);
    for (int64_t i = 0; i < lines * width; ++i) weight[i] *= i % width < columns;
    const float* bias = weights_.emplace_back(noise(width)).data();
    return {skip, depth, width, weight, bias, activation(), dropout()};
  }

  const cpu::Kernels& kernels_;
  std::mt19937_64 random_;
  const bool large_;
  std::vector<int64_t> keys_;
  std::list<Floats> weights_;
};

}  // namespace

bool layers_pass(const cpfast::cpu::Kernels& kernels, unsigned seed) {
  Layers layers(kernels, seed);
  try {
    layers.check_dropout();
    layers.check_pointwise();
    layers.check_group_norm();
    layers.check_spectral(false);
    layers.check_spectral(true);
    return true;
  } catch (const Failure&) {
    std::printf("  %s, layers of seed %u\n", kernels.name, seed);
    return false;
  }
}

}  // namespace check
