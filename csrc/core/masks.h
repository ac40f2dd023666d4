// Dropout masks as a pure function of a rollout's key, the draw and a value's place. With no state
// to advance, they are the same for every batch, thread count and back end.
#pragma once

#include "core/lanes.h"
#include "core/layers.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

// The output function of SplitMix64.
CPFAST_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

// What the masks of all rows share. The host works it out for a GPU, on which doubles may be slow.
struct MaskRule {
  uint64_t offset = 0;
  uint32_t threshold = 0;
  float scale = 1;

  MaskRule() = default;
  CPFAST_INLINE MaskRule(const Dropout& dropout)
      : offset(dropout.draw * 0x9E3779B97F4A7C15u),
        threshold(static_cast<uint32_t>(dropout.rate * 0x1p24)),
        scale(dropout.rate < 1 ? static_cast<float>(1 / (1 - dropout.rate)) : 0) {}

  // A rate with a threshold above 0 has a scale other than 1.
  CPFAST_INLINE bool changes_nothing() const { return scale == 1; }
};

class Mask {
 public:
  CPFAST_INLINE Mask(int64_t key, const MaskRule& rule)
      : state_(scramble(static_cast<uint64_t>(key) + rule.offset)),
        threshold_(rule.threshold),
        scale_(rule.scale) {}

  // 0 or 1 / (1 - rate), for one uint32_t place or a vector of them. As in torch it multiplies
  // the value, so a NaN is never dropped.
  template <class Float, class Unsigned>
  CPFAST_INLINE Float factor(Unsigned place) const {
    // The rounds of the triple32 hash. The key's halves enter apart, so that no mask is a shifted
    // copy of another.
    Unsigned x = place + static_cast<uint32_t>(state_);
    x = (x ^ (x >> 17)) * 0xED5AD4BBu;
    x = (x ^ (x >> 11) ^ static_cast<uint32_t>(state_ >> 32)) * 0xAC4C1B51u;
    x = (x ^ (x >> 15)) * 0x31848BABu;
    return (x >> 8) < threshold_ ? Float{} : Float{} + scale_;
  }

 private:
  uint64_t state_;
  uint32_t threshold_;
  float scale_;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
