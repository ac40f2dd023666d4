#include "cuda/radix.h"

namespace cpfast::cuda {

void run(const SelectPooledArgs& args, const Job& job) {
  select_radix({args, 1, {args.rank}}, job);
}

}  // namespace cpfast::cuda
