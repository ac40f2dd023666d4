// The arguments of the operations that run a model's layers. The rules of core/args.h hold here.
//
// Values are contiguous float32 with channels last: [rows, points, width]. A row is one rollout.
// CUDA's pointwise kernel has channels first, [rows, width, points], which is what cuFFT reads.
#pragma once

#include <cstdint>

namespace cpfast {

enum class Activation : int { none, gelu, relu, silu, tanh };

// One use of dropout; see core/masks.h. Masks have the same bits on every back end.
struct Dropout {
  int64_t draw;  // tells this use from every other in a rollout
  double rate;   // 0 for no dropout
};

// result = dropout(activation(values)). A value's place in its row's mask is
// channel * points + point, which must be below 2^32.
struct DropoutArgs {
  int64_t rows;
  int64_t points;
  int64_t channels;
  const float* values;
  const int64_t* keys;  // [rows]
  Activation activation;
  Dropout dropout;
  float* result;
};

// A layer maps the running value to dropout(activation(value * weight + bias)), and a skip maps it
// to dropout(activation(value + input * weight + bias)).
struct Stage {
  bool skip;
  int64_t depth;        // the rows of `weight`, or 0 if it is a diagonal, stored as one row
  int64_t width;        // a multiple of the vector width, which is 4 on CUDA
  const float* weight;  // [depth, width]
  const float* bias;    // [width]
  Activation activation;
  Dropout dropout;
  // The rest is for a diagonal that is no skip.
  bool by_row = false;  // whether each row has a weight and a bias of its own: [rows, width]
  int64_t normed = 0;   // the channels over which a layer norm first standardises the value
  float epsilon = 0;    // which that norm adds to the variance
};

// Takes each point through the stages.
struct PointwiseArgs {
  int64_t rows;
  int64_t points;
  int64_t width;  // of `input` and `value`
  const float* input;
  const float* value;   // the running value's start
  const int64_t* keys;  // [rows]; may be null without dropout
  int64_t stage_count;
  const Stage* stages;
  // It may be `value`, if the first stage is a skip or a diagonal and the last has its width.
  float* result;
};

// Finds the `by_row` stage that makes a group norm of value + offset. Its padding is 0.
struct GroupNormArgs {
  int64_t rows;
  int64_t points;
  int64_t width;
  int64_t channels;
  int64_t groups;  // of adjacent channels
  int64_t parts;  // a row's points are summed in so many equal runs, of which the last may be short
  double epsilon;
  const float* value;
  const float *offset, *weight, *bias;  // [width]
  double* sums;                         // workspace: [rows, parts, values and squares, width]
  float* result;                        // [weight and bias, rows, width]
};

// Of the `size` frequencies along an axis, `kept` are read from `from` on and written from `to` on,
// both modulo `size`. On the last axis, which is the real one, both are 0.
struct Modes {
  int64_t size;
  int64_t kept;
  int64_t from;
  int64_t to;
};

// Transforms over space, multiplies each kept mode by its own complex matrix, and transforms back,
// with no normalisation. A field with fewer than three axes has leading ones of size 1. CPU only.
struct SpectralArgs {
  int64_t rows;
  Modes axes[3];
  int64_t channels;
  int64_t width;  // a multiple of the vector width
  const float* input;
  const float* weights;  // [modes, channels, real and imaginary, width]
  float* spectrum;       // workspace: [rows, size 0, size 1, kept 2, real and imaginary, width]
  float* result;
  // If so, the result is the sum of a convolution along each axis that keeps any modes. Each of
  // those is real, `weights` has their modes one axis after another, and `spectrum` is not used.
  bool factorised = false;
};

// The remaining operations are CUDA's. Their complex numbers are pairs of floats. A complex matrix
// that is "tiled [i, j]" is stored as [j / 8, i, 8], and padded with zeros.

// The product between two Fourier transforms. Each site of the result is one mode's product plus
// the conjugate of another's, which can keep a spectrum Hermitian. Other places are not written.
struct MixModesArgs {
  // The rows of `sites`. A term has two: the place that it reads, and its mode. -1 is for none.
  enum Table : int { kWritten = 0, kOwn = 1, kConjugated = 3, kTables = 5 };

  int64_t rows;
  int channels;  // the first of `input_width`, which alone are read
  int input_width;
  int width;
  int places;  // of one channel's spectrum
  int modes;
  int site_count;
  int paired_count;      // the first sites, which alone may have a conjugated term
  const int32_t* sites;  // [kTables, site_count]
  const float* weights;  // for each mode, tiled [width, channels], both padded to 8
  const float* input;    // [rows, input_width, places]
  float* result;         // [rows, width, places]
};

// Takes each real plane to the spectrum
//   spectrum[i, j] = sum of plane[line, column] * down[i, line] * across[j, column],
// or, if `inverse`, each spectrum to the plane
//   plane[line, column] = real part of the sum of spectrum[i, j] * conj(down[i, line] *
//   across[j, column]).
// Only the lines up to the middle are in `down`; their mirror images have the conjugates. The
// forward transform counts a middle line twice.
struct TruncatedDftArgs {
  // A spectrum must fit in these, when it is padded to 16 by 4 modes.
  static constexpr int kSpectrumBytes = 64 << 10;

  int64_t rows;
  int64_t planes;  // of each row
  bool inverse;
  int points;  // of a plane, whose last line may be short; fewer than 2^30
  int height;
  int length;     // of a line
  int kept_down;  // at most 128
  int kept_across;
  bool diagonal;        // whether a spectrum holds only the modes with i = j
  const float* down;    // tiled [i, line], or [line, i] if `inverse`, both padded to 16
  const float* across;  // [j padded to 4, real and imaginary, column padded to 32, and by 4 more]
  const float* input;
  float* result;
};

// Multiplies each line along one axis of a field by a real matrix, which gives the line's spectrum.
// Or, if `inverse`, multiplies each spectrum by one, which gives the line.
//   the field    [rows, width, outer, size, inner]
//   the spectra  [rows, outer, inner, width, terms]
struct LineDftArgs {
  int64_t rows;
  int width, outer, size, inner, terms;
  bool inverse;
  bool add;  // to what `result` holds
  // Padded to 32 each way, and cut in the blocks of cuda/slices.cuh:
  // [columns / 32, rows / 16, 4 blocks, 32 lanes, 4].
  const float* matrix;
  const float* input;
  float* result;
};

}  // namespace cpfast
