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
    // The conditions must list every extension that CMakeLists.txt turns on, but for F16C, which
    // older compilers cannot ask about and every processor with AVX2 has.
    std::array<const Kernels*, 4> found{};
    auto next = found.begin();
#ifdef CPFAST_WITH_NEON
    *next++ = &neon::kernels;
#endif
#ifdef CPFAST_WITH_BASELINE
    *next++ = &baseline::kernels;
#endif
#ifdef CPFAST_WITH_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) *next++ = &avx2::kernels;
#endif
#ifdef CPFAST_WITH_AVX512
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      *next++ = &avx512::kernels;
    }
#endif
    return found;
  }();
  return table.data();
}

}  // namespace cpfast
