// The terms of core/gaussian.h a vector at a time, with no call to erf, exp or log.
#pragma once

#include "core/gaussian.h"
#include "cpu/read.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

using Doubles = Vector<double>;
constexpr int kDoubles = Simd<double>::width;

// The sum of logarithms, as the logarithm of a product whose exponent is kept apart. It holds a
// segment's factors.
class LogSum {
 public:
  CPFAST_INLINE void add(Doubles factor) {
    const auto subnormal = factor < 0x1p-1022;
    const Words bits = bit_cast<Words>(subnormal ? factor * 0x1p64 : factor);
    exponents_ += bit_cast<Integers>(bits >> 52) - 1023 - (subnormal & 64);
    mantissas_ *= bit_cast<Doubles>((bits & kMantissa) | bit_cast<uint64_t>(1.0));
  }

  double total() const {
    double sum = static_cast<double>(sum_of_lanes(exponents_)) * 0.69314718055994530942;
    for (int lane = 0; lane < kDoubles; ++lane) sum += __builtin_log(mantissas_[lane]);
    return sum;
  }

 private:
  using Words = Vector<uint64_t>;
  using Integers = Vector<int64_t>;
  static constexpr uint64_t kMantissa = (uint64_t{1} << 52) - 1;
  static_assert(kSegment / kDoubles < 1023, "each mantissa may double the product");
  Doubles mantissas_ = Doubles{} + 1;
  Integers exponents_{};
};

// Replaces z by 2 (pdf(z) - z (1 - cdf(z))), for which CRPS = |error| + std (that - 1 / sqrt(pi)).
// A Chebyshev fit in 4 - 60 / (z + 12), within 1e-14. From z = 8 on, the function is below that.
template <int n>
CPFAST_INLINE void crps_excess(Doubles* z) {
  constexpr double kFit[] = {-1.6040946226628124e-05, 2.9335139729832085e-05, 0.0001963887336755089,
                             -0.00029514369090772875, -0.0011708696372745937, 0.0013658344269926273,
                             0.0045632466871962565,   -0.003779206479629691,  -0.013179973197279982,
                             0.0065561003777420065,   0.030349035697654403,   -0.00556592117607008,
                             -0.058586201031994065,   -0.006205516403833795,  0.09863952616964808,
                             0.03565413310766072,     -0.1501246013578236,    -0.08500150924669277,
                             0.2140233597067671,      0.14696509388397064,    -0.295217011193483,
                             -0.19964089031528484,    0.40005137001122015,    0.20186466754011212,
                             -0.5210087681867049,     -0.09708862182399083,   0.6039190023782774,
                             -0.15037985273471174,    -0.5190267344588075,    0.4553618028130261,
                             0.12445326310754652,     -0.4854762639255039,    0.42052116980137444,
                             -0.2031820866568269,     0.05979180948357166,    -0.010124235237214129,
                             0.0007643086340954472};
  Doubles u[n];
  for (int i = 0; i < n; ++i) {
    u[i] = 4 - 60 / (lesser(z[i], Doubles{} + 8) + 12);
    z[i] = Doubles{} + kFit[0];
  }
  for (unsigned term = 1; term < sizeof kFit / sizeof(double); ++term) {
#pragma GCC unroll 8
    for (int i = 0; i < n; ++i) z[i] = fused(z[i], u[i], kFit[term] - Doubles{});
  }
}

// The same as bin_of, from a table of where to start looking.
class Bins {
 public:
  Bins(const double* edges, int count) {
    const bool spread = count > 0 && edges[count - 1] > 0;
    scale_ = spread ? kCells / edges[count - 1] : 0;
    for (int i = 0; i < count; ++i) edges_[i] = edges[i];
    edges_[count] = infinity<OneLane<double>>();
    for (int cell = 0, below = 0; cell <= kCells; ++cell) {
      while (below < count && cell_of(greater(edges[below], 0.0)) < cell) ++below;
      starts_[cell] = below;
    }
  }

  CPFAST_INLINE int of(double z) const {
    int bin = starts_[cell_of(z)];
    bin += edges_[bin] < z;  // A cell seldom has two edges, so the loop's branch is predicted.
    while (edges_[bin] < z) ++bin;
    return bin;
  }

 private:
  static constexpr int kCells = 2048;

  CPFAST_INLINE int cell_of(double z) const {
    return static_cast<int>(lesser<double>(z * scale_, kCells));
  }

  double scale_;
  double edges_[kMaxEdges + 1];
  uint8_t starts_[kCells + 1];
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
