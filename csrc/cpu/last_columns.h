// A model's last product has few outputs, so its last vector of columns is mostly padding. Those
// columns are quicker as dot products, with the depth in the lanes.
#pragma once

#include "core/layers.h"
#include "cpu/product.h"
#include "cpu/runtime.h"

namespace cpfast {
inline namespace CPFAST_TARGET {

class LastColumns {
 public:
  explicit LastColumns(const Stage& stage)
      : stage_(stage), first_(stage.width - kFloats), weights_(kMost * stage.depth) {
    if (stage.skip || stage.depth < kLeastDepth || stage.depth % kFloats) return;
    int count = 1;
    for (int64_t i = 0; i < stage.depth; ++i) {
      for (int col = 0; col < kFloats; ++col) {
        const float weight = stage.weight[i * stage.width + first_ + col];
        if (weight != 0) count = greater(count, col + 1);
        if (col < kMost) weights_[col * stage.depth + i] = weight;
      }
    }
    if (count <= kMost) count_ = count;
  }

  bool serve(const Stage& stage) const { return count_ > 0 && &stage == &stage_; }

  // Writes the last vector of each of the product's rows.
  void compute(const float* left, int64_t stride, float* result, int64_t rows) const {
    int64_t row = 0;
    for (; row + 8 <= rows; row += 8) block<8>(left, stride, result, row);
    for (; row < rows; ++row) block<1>(left, stride, result, row);
  }

 private:
  static constexpr int kMost = kFloats / 4;
  static constexpr int64_t kLeastDepth = 32;

  template <int rows>
  CPFAST_INLINE void block(const float* left, int64_t stride, float* result, int64_t row) const {
    const int64_t depth = stage_.depth, width = stage_.width;
    left += row * stride, result += row * width + first_;
    for (int col = 0; col < count_; ++col) {
      Floats sums[rows] = {};
      for (int64_t at = 0; at < depth; at += kFloats) {
        const Floats weight = load(weights_ + col * depth + at);
        for (int i = 0; i < rows; ++i)
          sums[i] = fused(load(left + i * stride + at), weight, sums[i]);
      }
      for (int i = 0; i < rows; ++i) {
        const float sum = total(sums[i]);
        // By a product with 0, a failed value reaches the columns whose weights are all 0.
        if (col == 0) store(result + i * width, load(stage_.bias + first_) + sum * 0);
        result[i * width + col] = sum + stage_.bias[first_ + col];
      }
    }
  }

  const Stage& stage_;
  const int64_t first_;
  const Buffer<float> weights_;  // [column, depth]
  int count_ = 0;
};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
