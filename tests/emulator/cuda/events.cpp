// Events: points in a stream's order that the host, or another stream, can wait for.
#include <chrono>

#include "cuda/devices.h"
#include "cuda/graphs.h"
#include "cuda/streams.h"

using namespace emulator;

namespace {

using Clock = std::chrono::steady_clock;

// One recording of an event. A wait is for the recording that was the latest when the wait was
// made, so recording the event again, or destroying it, changes nothing for those who wait.
struct Recording {
  bool is_reached = false;
  Clock::time_point reached_at;
  std::shared_ptr<Capture> capture;  // if it was recorded into a graph
};

}  // namespace

// What a cudaEvent_t points to.
struct CUevent_st {
  int device;
  bool is_timed;
  std::shared_ptr<Recording> latest;  // an event that was never recorded counts as reached
};

extern "C" {

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  ensure_context();
  bool is_timed = !(flags & cudaEventDisableTiming);
  *event = new CUevent_st{current_device(), is_timed, nullptr};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  stream = resolve(stream);
  if (event->device != stream->device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  auto recording = std::make_shared<Recording>();
  Lock lock = lock_streams();
  event->latest = recording;
  recording->capture = stream->capture;
  lock.unlock();

  // In a graph, an event is only an edge between nodes. No replay records it.
  if (!recording->capture) {
    submit(stream, [recording] {
      Lock lock = lock_streams();
      recording->reached_at = Clock::now();
      recording->is_reached = true;
    });
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  Lock lock = lock_streams();
  if (!event->latest) {
    return cudaSuccess;
  }
  if (event->latest->capture) {
    return fail(cudaErrorCapturedEvent);
  }
  return event->latest->is_reached ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (cudaError_t error = forbid_during_capture(__func__)) {
    return error;
  }
  Lock lock = lock_streams();
  if (auto recording = event->latest) {
    wait_until(lock, [&] { return recording->is_reached; });
  }
  return cudaSuccess;
}

// Both events must be timed, of one device, and reached. The call never waits.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  Lock lock = lock_streams();
  bool are_recorded = start->latest && end->latest;
  bool are_timed = start->is_timed && end->is_timed;
  if (!are_recorded || !are_timed || start->device != end->device) {
    return fail(cudaErrorInvalidResourceHandle);
  }
  if (!start->latest->is_reached || !end->latest->is_reached) {
    return fail(cudaErrorNotReady);
  }
  auto elapsed = end->latest->reached_at - start->latest->reached_at;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}

// Holds up the stream, and not the host.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  stream = resolve(stream);
  Lock lock = lock_streams();
  auto recording = event->latest;
  if (!recording) {
    return cudaSuccess;
  }
  // A stream joins a capture by waiting for one of its events.
  if (recording->capture) {
    if (!recording->capture->has_ended) {
      stream->capture = recording->capture;
    }
    return cudaSuccess;
  }
  // A graph cannot depend on work outside it.
  if (stream->capture) {
    stream->capture->is_spoiled = true;
    return fail(cudaErrorStreamCaptureIsolation);
  }
  if (recording->is_reached) {
    return cudaSuccess;
  }
  lock.unlock();
  submit(stream, [recording] {
    Lock lock = lock_streams();
    wait_until(lock, [&] { return recording->is_reached; });
  });
  return cudaSuccess;
}

}  // extern "C"
