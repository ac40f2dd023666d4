#pragma once

#include "cuda/mma.cuh"

namespace cpfast::cuda {

// A fragment of values that came in another order, from wide loads or from a product. An operand's
// registers must be adjacent, and nvcc would move the values there again for each use. Adding 0
// makes copies, which stay there.
template <class... Floats>
__device__ __forceinline__ Fragment<sizeof...(Floats)> regrouped(Floats... values) {
  return fragment((values + 0.0f)...);
}

}  // namespace cpfast::cuda
