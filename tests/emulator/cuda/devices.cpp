#include "cuda/devices.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <utility>

#include "support.h"

namespace emulator {
namespace {

constexpr int kHopper = 9;  // the major compute capability of an H100

std::atomic<bool> contexts[kMaxDevices];

// Each new thread starts on device 0, whichever device the thread that started it was on.
thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

int device_count() {
  return std::min<int>(setting("EMULATED_GPUS", 1), kMaxDevices);
}

}  // namespace

int current_device() {
  return selected_device;
}

size_t device_memory_bytes() {
  size_t mebibytes = setting("EMULATED_GPU_MIB", 81920);
  return mebibytes << 20;
}

void ensure_context() {
  contexts[selected_device] = true;
}

bool has_context(int device) {
  return contexts[device];
}

cudaError_t fail(cudaError_t error) {
  last_error = error;
  return error;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Stands in for NVML's count, which a process can take without starting CUDA.
int emulated_gpu_count() {
  return device_count();
}

// CUDA does not survive a fork: the child of a process that has started it finds no device.
cudaError_t cudaGetDeviceCount(int* count) {
  static const pid_t starter = getpid();
  *count = starter == getpid() ? device_count() : 0;
  return *count > 0 ? cudaSuccess : fail(cudaErrorInitializationError);
}

cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return cudaSuccess;
}

// Since CUDA 12, selecting a device makes its context.
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) {
    return fail(cudaErrorInvalidDevice);
  }
  selected_device = device;
  ensure_context();
  return cudaSuccess;
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
  *can_access = false;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  *value = attribute == cudaDevAttrComputeCapabilityMajor ? kHopper : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  snprintf(id, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  snprintf(properties->name, sizeof properties->name, "Emulated GPU");
  properties->major = kHopper;
  properties->totalGlobalMem = device_memory_bytes();
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 49152;
  std::ranges::fill(properties->maxGridSize, 65535);
  std::ranges::fill(properties->maxThreadsDim, 1024);
  return cudaSuccess;
}

}  // extern "C"
