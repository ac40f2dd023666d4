#include "cpu/operations.h"

#define CPFAST_QUOTE(word) #word
#define CPFAST_NAME_OF(macro) CPFAST_QUOTE(macro)

namespace cpfast {
inline namespace CPFAST_TARGET {

extern const cpu::Kernels kernels = {CPFAST_NAME_OF(CPFAST_TARGET),
                                     scores,
                                     select,
                                     select_pooled,
                                     keep_largest,
                                     sort,
                                     look_up,
                                     crps,
                                     reduce_groups,
                                     bounds,
                                     coverage,
                                     update_moments,
                                     gaussian_sums,
                                     reduce_meshes,
                                     bin_meshes,
                                     pick_digits,
                                     ensemble_sums,
                                     dropout,
                                     pointwise,
                                     spectral,
                                     group_norm};

}  // namespace CPFAST_TARGET
}  // namespace cpfast
