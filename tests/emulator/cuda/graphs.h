// CUDA graphs. A graph is a single line of tasks, replayed in the order of their capture.
#pragma once

#include <thread>
#include <vector>

#include "cuda/streams.h"

// What a cudaGraph_t points to.
struct CUgraph_st {
  std::vector<emulator::Task> tasks;
};

namespace emulator {

// A capture that is under way, shared by all the streams that have joined it.
struct Capture {
  CUgraph_st graph;
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoiled = false;
  bool has_ended = false;
};

// For the calls that CUDA deems unsafe during a capture, such as allocating or querying an event.
// If a capture forbids the call on this thread, that capture is spoiled and the error is returned.
cudaError_t forbid_during_capture(const char* call);

}  // namespace emulator
