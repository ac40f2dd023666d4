// A file of its own, so that these kernels compile beside the general ones.
#include "cuda/top_kernel.cuh"

namespace cpfast::cuda {

void select_lean_top(const SelectArgs& args, const Job& job) {
  launch_top<float, LeanReader>(args, job);
}

}  // namespace cpfast::cuda
