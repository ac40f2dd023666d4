// What the bindings ask of the CUDA runtime. Only the first two functions need a driver.
#pragma once

#include <string>

namespace cpfast::cuda {

struct Card {
  int multiprocessors;
  int shared_bytes;  // the most that a block may ask for
};

// Makes the device current for this thread.
void use_device(int index);
Card current_card();

// The name of the CUDA error that keeps the kernels from loading on the device, or empty.
std::string obstacle(int index);

// As CMake spells them, such as "80-real 90".
const char* architectures();

// 1000 * major + 10 * minor. The driver's is 0 if there is none.
int runtime_version();
int driver_version();

}  // namespace cpfast::cuda
