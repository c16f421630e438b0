// Device memory and pinned memory, both of which are the host's, and copies between them.
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/streams.h"
#include "support.h"

using namespace emulator;

namespace {

constexpr int kPinnedHost = -1;  // in place of a device's number
constexpr size_t kAlignment = 4096;

struct Block {
  size_t size;
  int device;
};

struct Memory {
  std::mutex mutex;
  std::map<const char*, Block> blocks;  // by first address
  std::map<int, size_t> used_bytes;     // by device
};

// Never destroyed, since torch frees memory while the process exits.
Memory& memory() {
  static auto* instance = new Memory;
  return *instance;
}

std::optional<Block> block_holding(const void* pointer) {
  auto* address = static_cast<const char*>(pointer);
  Lock lock(memory().mutex);
  auto next = memory().blocks.upper_bound(address);
  if (next == memory().blocks.begin()) {
    return std::nullopt;
  }
  auto& [start, block] = *std::prev(next);
  return address < start + block.size ? std::optional(block) : std::nullopt;
}

bool is_pageable(const void* pointer) {
  return !block_holding(pointer);
}

cudaError_t allocate(void** pointer, size_t size, int device) {
  ensure_context();
  Lock lock(memory().mutex);
  size_t& used = memory().used_bytes[device];
  if (device != kPinnedHost && used + size > device_memory_bytes()) {
    return fail(cudaErrorMemoryAllocation);
  }
  // One byte more, so that an empty block has an address of its own.
  if (posix_memalign(pointer, kAlignment, size + 1) != 0) {
    return fail(cudaErrorMemoryAllocation);
  }
  used += size;
  memory().blocks[static_cast<char*>(*pointer)] = {size, device};
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t size) {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  return allocate(pointer, size, current_device());
}

// CUDA's manual allows pinning to wait for the device, so a setting makes it do so.
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  if (is_set("EMULATED_PINNING_WAITS")) {
    cudaDeviceSynchronize();
  }
  return allocate(pointer, size, kPinnedHost);
}

// Freeing waits for the whole device. That is why torch caches its blocks.
cudaError_t cudaFree(void* pointer) {
  ensure_context();
  if (!pointer) {
    return cudaSuccess;
  }
  cudaDeviceSynchronize();
  Lock lock(memory().mutex);
  auto entry = memory().blocks.extract(static_cast<char*>(pointer));
  if (!entry) {
    return fail(cudaErrorInvalidValue);
  }
  memory().used_bytes[entry.mapped().device] -= entry.mapped().size;
  free(pointer);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  return cudaFree(pointer);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  ensure_context();
  Lock lock(memory().mutex);
  *total_bytes = device_memory_bytes();
  *free_bytes = *total_bytes - memory().used_bytes[current_device()];
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->devicePointer = const_cast<void*>(pointer);
  attributes->hostPointer = const_cast<void*>(pointer);
  std::optional<Block> block = block_holding(pointer);
  if (!block) {
    attributes->type = cudaMemoryTypeUnregistered;
  } else if (block->device == kPinnedHost) {
    attributes->type = cudaMemoryTypeHost;
  } else {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = block->device;
  }
  return cudaSuccess;
}

// Only a copy between device memory and pinned memory is wholly asynchronous. A pageable source is
// staged before the call returns, and a pageable destination makes the call wait for the stream.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (is_pageable(from)) {
    std::string staged(static_cast<const char*>(from), size);
    submit(stream, [=] { memcpy(to, staged.data(), size); });
    return cudaSuccess;
  }
  submit(stream, [=] { memmove(to, from, size); });
  if (is_pageable(to)) {
    drain(stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, cudaStreamLegacy);
  drain(cudaStreamLegacy);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* pointer, int value, size_t size, cudaStream_t stream) {
  submit(stream, [=] { memset(pointer, value, size); });
  return cudaSuccess;
}

}  // extern "C"
