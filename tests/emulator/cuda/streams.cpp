#include "cuda/streams.h"

#include <thread>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "support.h"

namespace emulator {
namespace {

// A host that is this many launches ahead of a stream waits for room.
constexpr size_t kLaunchQueueDepth = 1024;

struct Streams {
  std::mutex mutex;
  std::condition_variable task_ended;
  CUstream_st defaults[kMaxDevices];
  std::vector<cudaStream_t> all;

  Streams() {
    for (int device = 0; device < kMaxDevices; device++) {
      defaults[device].device = device;
      all.push_back(&defaults[device]);
    }
  }
};

// Never destroyed, since the streams' threads outlive main().
Streams& streams() {
  static auto* instance = new Streams;
  return *instance;
}

void run_tasks(cudaStream_t stream) {
  pthread_setname_np(pthread_self(), "emulated-stream");  // for tests that count threads
  Lock lock = lock_streams();
  while (true) {
    stream->has_work.wait(lock, [&] { return !stream->queue.empty(); });
    Task task = std::move(stream->queue.front());
    stream->queue.pop_front();

    lock.unlock();
    task();
    task = nullptr;  // what it holds may call CUDA when freed
    lock.lock();

    stream->completed++;
    streams().task_ended.notify_all();
  }
}

}  // namespace

Lock lock_streams() {
  return Lock(streams().mutex);
}

void wait_until(Lock& lock, const std::function<bool()>& condition) {
  streams().task_ended.wait(lock, condition);
}

cudaStream_t resolve(cudaStream_t stream) {
  bool is_default = !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
  return is_default ? &streams().defaults[current_device()] : stream;
}

std::vector<cudaStream_t> all_streams(const Lock& /*held*/) {
  return streams().all;
}

void submit(cudaStream_t stream, Task task) {
  stream = resolve(stream);
  Lock lock = lock_streams();
  if (stream->capture) {
    stream->capture->graph.tasks.push_back(std::move(task));
    return;
  }
  if (!stream->has_thread) {
    stream->has_thread = true;
    std::thread(run_tasks, stream).detach();
  }
  wait_until(lock, [&] { return stream->queue.size() < kLaunchQueueDepth; });
  stream->queue.push_back(std::move(task));
  stream->submitted++;
  stream->has_work.notify_one();
}

void drain(cudaStream_t stream) {
  stream = resolve(stream);
  Lock lock = lock_streams();
  uint64_t submitted = stream->submitted;
  wait_until(lock, [&] { return stream->completed >= submitted; });
}

bool is_capturing(cudaStream_t stream) {
  Lock lock = lock_streams();
  return resolve(stream)->capture != nullptr;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// Every stream is non-blocking, as torch's are: none waits for the default stream by itself.
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  ensure_context();
  *stream = new CUstream_st;
  (*stream)->device = current_device();
  Lock lock = lock_streams();
  streams().all.push_back(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return cudaStreamCreate(stream);
}

// A destroyed stream still finishes its work, so it is simply kept.
cudaError_t cudaStreamDestroy(cudaStream_t) {
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  stream = resolve(stream);
  Lock lock = lock_streams();
  return stream->completed == stream->submitted ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  drain(stream);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  ensure_context();
  std::vector<cudaStream_t> existing = all_streams(lock_streams());
  for (cudaStream_t stream : existing) {
    if (stream->device == current_device()) {
      drain(stream);
    }
  }
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  submit(stream, [=] { function(data); });
  return cudaSuccess;
}

// Stands in for the kernel behind torch.cuda._sleep. It occupies the stream, and no core.
void emulated_gpu_sleep(cudaStream_t stream, double seconds) {
  submit(stream, [=] { sleep_s(seconds); });
}

}  // extern "C"
