// The few calls that torch makes to CUDA's driver, below the runtime.
#include <cuda.h>
#include <dlfcn.h>

#include "cuda/devices.h"

using namespace emulator;

// What a CUcontext points to. torch asks only whether there is one.
struct CUctx_st {};

namespace {

CUresult not_supported() {
  return CUDA_ERROR_NOT_SUPPORTED;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned /*flags*/) {
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

// No optional feature is present, such as multicast or virtual memory.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) {
  *value = 0;
  return CUDA_SUCCESS;
}

// This is behind torch._C._cuda_hasPrimaryContext, by which a test can find a stray context.
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static CUctx_st only;
  *context = &only;
  return CUDA_SUCCESS;
}

// torch looks up all its driver calls at once, so one that is missing fails only when it is called.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(not_supported);
  if (status) {
    *status = cudaDriverEntryPointSuccess;
  }
  return cudaSuccess;
}

}  // extern "C"
