// Finds out which builds of the kernels this processor can run.
#include <array>

#include "cpu/kernels.h"

namespace cpfast {
namespace baseline {
extern const cpu::Kernels kernels;
}
namespace avx2 {
extern const cpu::Kernels kernels;
}
namespace avx512 {
extern const cpu::Kernels kernels;
}
namespace neon {
extern const cpu::Kernels kernels;
}

const cpu::Kernels* const* cpu::supported_kernels() {
  static const auto table = [] {
#if defined(__aarch64__)
    return std::array<const Kernels*, 2>{&neon::kernels};
#else
    std::array<const Kernels*, 4> found{&baseline::kernels};
#if defined(__x86_64__)
    // These must list every extension that CMakeLists.txt turns on, but for F16C, which older
    // compilers cannot ask about and every processor with AVX2 has.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found[1] = &avx2::kernels;
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        found[2] = &avx512::kernels;
      }
    }
#endif
    return found;
#endif
  }();
  return table.data();
}

}  // namespace cpfast
