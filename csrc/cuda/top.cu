#include "cuda/top_kernel.cuh"

namespace cpfast::cuda {

void select_top(const SelectArgs& args, const Job& job) {
  if (LeanReader::serves(args.source)) return select_lean_top(args, job);
  visit_compute(args.source.compute, [&](auto zero) {
    using C = decltype(zero);
    launch_top<C, AnyReader<C>>(args, job);
  });
}

}  // namespace cpfast::cuda
