// Stands in for libcudart, so that the package's own objects link and launch unchanged. The calls
// at the end are for __init__.py.
#include <mutex>
#include <stdexcept>
#include <utility>

#include "device.h"

namespace {

using interpreter::Device;

// As in CUDA's driver_types.h.
struct Dim3 {
  unsigned x, y, z;
};
struct LaunchConfig {
  Dim3 grid, block;
  size_t shared_bytes;
};
enum { kSuccess = 0, kFailure = 719 };
enum { kMultiprocessorCount = 16, kMaxSharedMemoryPerBlockOptin = 97 };
enum { kMaxDynamicSharedMemorySize = 8 };

thread_local Device* current;
thread_local std::string message;
std::mutex one_at_a_time;

// By the address that the host knows a kernel by. They are registered while the module loads.
std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

template <class Action>
int attempt(Action action) try {
  const std::lock_guard lock(one_at_a_time);
  action();
  return kSuccess;
} catch (const std::exception& error) {
  message = error.what();
  return kFailure;
}

}  // namespace

// These stay hidden, so that they never meet the runtime that torch loads.
extern "C" {

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterFunction(void**, const void* kernel, char*, const char* name, int, void*, void*,
                            void*, void*, int*) {
  kernel_names()[kernel] = name;
}

// nvcc's stubs for <<<...>>> name these, in CUDA 12 or 13, but nothing launches that way.
int __cudaPopCallConfiguration() { return kFailure; }
int __cudaGetKernel() { return kFailure; }
int __cudaLaunchKernel() { return kFailure; }
int cudaLaunchKernel() { return kFailure; }

int cudaLaunchKernelExC(const LaunchConfig* config, const void* kernel, void** arguments) {
  return attempt([&] {
    const auto [grid, block, shared_bytes] = *config;
    if (grid.y * grid.z * block.y * block.z != 1) interpreter::fail("only x may be over 1");
    current->launch(kernel_names().at(kernel), grid.x, block.x, shared_bytes, arguments);
  });
}

int cudaFuncSetAttribute(const void* kernel, int attribute, int value) {
  return attempt([&] {
    if (attribute != kMaxDynamicSharedMemorySize) interpreter::fail("unknown attribute");
    current->shared_limits[kernel_names().at(kernel)] = value;
  });
}

int cudaDeviceGetAttribute(int* value, int attribute, int) {
  return attempt([&] {
    if (attribute != kMultiprocessorCount && attribute != kMaxSharedMemoryPerBlockOptin)
      interpreter::fail("unknown attribute");
    const interpreter::Card& card = current->settings.card;
    *value = attribute == kMultiprocessorCount ? card.multiprocessors : card.shared_bytes;
  });
}

int cudaGetDevice(int* index) { return *index = 0; }
int cudaSetDevice(int) { return kSuccess; }
int cudaDriverGetVersion(int* version) { return *version = 0; }
int cudaFuncGetAttributes(void*, const void*) { return kSuccess; }
const char* cudaGetErrorString(int) { return message.c_str(); }
const char* cudaGetErrorName(int) { return "cudaErrorLaunchFailure"; }

#pragma GCC visibility push(default)

Device* interpreter_create() { return new Device{}; }
void interpreter_destroy(Device* device) { delete device; }

// Makes the device current for this thread.
void interpreter_use(Device* device, const interpreter::Settings* settings) {
  attempt([&] { (current = device)->settings = *settings; });
}

void interpreter_load(Device* device, const char* name, const char* listing) {
  device->listings[name] = listing;
}

void interpreter_seed(Device* device, uint64_t seed) { device->generator.seed(seed); }

void interpreter_cache(Device* device, const interpreter::Span* spans, int count) {
  device->cached.assign(spans, spans + count);
}

// The launches since the last report.
const char* interpreter_report(Device* device) {
  return (message = std::exchange(device->report, "")).c_str();
}

// What keeps the listing from being decoded, or null.
const char* interpreter_check(const char* listing) {
  return attempt([&] { interpreter::decode(listing); }) == kSuccess ? nullptr : message.c_str();
}

#pragma GCC visibility pop
}
