// Streams. Each is a thread that runs tasks in order, while the host runs ahead of it.
#pragma once

#include <cuda_runtime_api.h>

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

namespace emulator {

// One piece of work on the device: a kernel, a copy, an event or a collective.
using Task = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;
struct Capture;

}  // namespace emulator

// What a cudaStream_t points to.
struct CUstream_st {
  int device = 0;
  std::deque<emulator::Task> queue;
  std::condition_variable has_work;
  bool has_thread = false;
  uint64_t submitted = 0;
  uint64_t completed = 0;
  std::shared_ptr<emulator::Capture> capture;  // set while its tasks go into a graph
};

namespace emulator {

// One lock guards all streams, events and captures. No task runs under it.
Lock lock_streams();

// Waits for a condition that only the end of a task can bring about.
void wait_until(Lock& lock, const std::function<bool()>& condition);

// The stream itself, or the current device's default stream for the handles that stand for it.
cudaStream_t resolve(cudaStream_t stream);
std::vector<cudaStream_t> all_streams(const Lock& held);

// Queues a task and returns, unless the queue is full. During a capture the task joins the graph.
void submit(cudaStream_t stream, Task task);

// Waits for the tasks that have been submitted so far.
void drain(cudaStream_t stream);

bool is_capturing(cudaStream_t stream);

}  // namespace emulator
