#include "cuda/graphs.h"

#include <cstdio>
#include <set>
#include <utility>

#include "cuda/devices.h"

// What a cudaGraphExec_t points to. It outlives the graph that it was made from.
struct CUgraphExec_st {
  std::vector<emulator::Task> tasks;
};

namespace emulator {
namespace {

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

std::set<std::shared_ptr<Capture>>& captures_under_way(const Lock& /*held*/) {
  static auto* captures = new std::set<std::shared_ptr<Capture>>;
  return *captures;
}

// The rule of cudaThreadExchangeStreamCaptureMode. A relaxed thread may do anything. Otherwise a
// thread is bound by its own captures, unless they are relaxed. In the global mode, which is the
// default, it is also bound by every other thread's global captures.
bool binds_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) {
    return false;
  }
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) {
    return cudaStreamCaptureStatusNone;
  }
  return capture->is_spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace

cudaError_t forbid_during_capture(const char* call) {
  Lock lock = lock_streams();
  cudaError_t result = cudaSuccess;
  for (const auto& capture : captures_under_way(lock)) {
    if (binds_this_thread(*capture)) {
      fprintf(stderr, "emulated GPU: %s has spoiled a capture\n", call);
      capture->is_spoiled = true;
      result = fail(cudaErrorStreamCaptureUnsupported);
    }
  }
  return result;
}

}  // namespace emulator

using namespace emulator;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long next_id = 1;
  Lock lock = lock_streams();
  auto capture = std::make_shared<Capture>();
  capture->id = next_id++;
  capture->mode = mode;
  capture->thread = std::this_thread::get_id();
  resolve(stream)->capture = capture;
  captures_under_way(lock).insert(capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Lock lock = lock_streams();
  auto capture = resolve(stream)->capture;
  *graph = nullptr;
  if (!capture) {
    return fail(cudaErrorIllegalState);
  }
  for (cudaStream_t each : all_streams(lock)) {
    if (each->capture == capture) {
      each->capture = nullptr;
    }
  }
  captures_under_way(lock).erase(capture);
  capture->has_ended = true;
  if (capture->is_spoiled) {
    return fail(cudaErrorStreamCaptureInvalidated);
  }
  *graph = new CUgraph_st(capture->graph);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  ensure_context();
  Lock lock = lock_streams();
  *status = status_of(resolve(stream)->capture.get());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/,
                                     size_t* dependency_count) {
  Lock lock = lock_streams();
  Capture* capture = resolve(stream)->capture.get();
  *status = status_of(capture);
  if (capture && id) {
    *id = capture->id;
  }
  if (capture && graph) {
    *graph = &capture->graph;
  }
  if (dependency_count) {
    *dependency_count = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  *count = graph->tasks.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{graph->tasks};
  return cudaSuccess;
}

// A replay runs the device's work again, at the same addresses, and none of the host's.
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (const Task& task : executable->tasks) {
    submit(stream, task);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

// A user object ties a resource's life to a graph's. Here the resource is never released.
cudaError_t cudaUserObjectCreate(cudaUserObject_t*, void* /*resource*/, cudaHostFn_t /*release*/,
                                 unsigned /*references*/, unsigned /*flags*/) {
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t, cudaUserObject_t, unsigned /*references*/,
                                      unsigned /*flags*/) {
  return cudaSuccess;
}

}  // extern "C"
