// The devices, their contexts, and what CUDA keeps for each thread.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace emulator {

constexpr int kMaxDevices = 16;
constexpr int kCudaVersion = 13000;

int current_device();
size_t device_memory_bytes();

// CUDA makes a device's context at the first call that needs one. On real hardware each costs
// hundreds of MiB, so a thread that strays onto another rank's device does harm.
void ensure_context();
bool has_context(int device);

// Returns the error, and keeps it for this thread's next cudaGetLastError.
cudaError_t fail(cudaError_t error);

}  // namespace emulator
