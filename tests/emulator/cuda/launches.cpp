// Launches of real kernels, which nothing here can run. One that arrives has escaped
// kernels/operators.cpp. Its results would be rubbish, so the process ends and names the launcher.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "support.h"

namespace {

[[noreturn]] void refuse_launch(const void* caller) {
  Dl_info place{};
  dladdr(caller, &place);
  const char* name = place.dli_sname ? place.dli_sname : place.dli_fname;
  emulator::die("a real kernel was launched from %s", name);
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  refuse_launch(__builtin_return_address(0));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  refuse_launch(__builtin_return_address(0));
}

// The compiler turns kernel<<<...>>>() into this call, followed by the launch.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t) {
  refuse_launch(__builtin_return_address(0));
}

}  // extern "C"
