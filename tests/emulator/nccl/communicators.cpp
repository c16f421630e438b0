#include "nccl/communicators.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "cuda/devices.h"
#include "support.h"

using namespace emulator;

namespace {

// Every member's value, by rank. It holds the host until all have given theirs.
template <class Value>
std::vector<Value> gather_on_host(ncclComm_t comm, Value own) {
  Bytes encoded(reinterpret_cast<const char*>(&own), sizeof own);
  std::vector<Value> values;
  for (const Bytes& theirs : comm->mesh.all_gather(kBootstrap, encoded)) {
    memcpy(&values.emplace_back(), theirs.data(), sizeof own);
  }
  return values;
}

// How long a NIC goes on sending a packet that is not acknowledged.
double rdma_retries_s() {
  return 4.096e-6 * std::exp2(setting("NCCL_IB_TIMEOUT", 20)) * setting("NCCL_IB_RETRY_CNT", 7);
}

}  // namespace

ncclComm::ncclComm(const std::string& name, int size, int rank)
    : name(name), size(size), rank(rank), mesh(name, size, rank) {
  log("init");
  sleep_s(setting("EMULATED_NCCL_INIT_S", 0));
  global_ranks = gather_on_host<int>(this, setting("RANK", -1));
  if (is_set("EMULATED_NCCL_DEAD_PATH")) {
    mesh.cut(rdma_retries_s());
  }
}

void ncclComm::launch(cudaStream_t stream, Task operation) {
  if (is_capturing(stream)) {
    submit(stream, operation);
    return;
  }
  if (!last_operation) {
    cudaEventCreateWithFlags(&last_operation, cudaEventDisableTiming);
  }
  cudaStreamWaitEvent(stream, last_operation, 0);
  unfinished_operations++;
  submit(stream, [this, operation] {
    operation();
    unfinished_operations--;
  });
  cudaEventRecord(last_operation, stream);
}

void ncclComm::log(const char* call) const {
  if (is_set("EMULATED_NCCL_LOG")) {
    fprintf(stderr, "emulated GPU: pid %d, device %d, rank %d of %d in %s: %s\n", getpid(),
            current_device(), rank, size, name.c_str(), call);
  }
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) {
  return "(emulated NCCL)";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

// When one rank fails here, its peers are not told. They wait for it without end.
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  if (is_set("EMULATED_NCCL_INIT_FAILS")) {
    return ncclUnhandledCudaError;
  }
  *comm = new ncclComm(id.internal, size, rank);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

// Every rank of the parent must call it, also one that joins no part. The ranks of a part are
// ordered by key, and then by their rank in the parent.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  struct Choice {
    int color;
    int key;
  };
  int split = parent->splits++;
  std::vector<Choice> choices = gather_on_host(parent, Choice{color, key});
  if (color == NCCL_SPLIT_NOCOLOR) {
    *part = nullptr;
    return ncclSuccess;
  }
  std::set<std::pair<int, int>> members;
  for (int rank = 0; rank < parent->size; rank++) {
    if (choices[rank].color == color) {
      members.insert({choices[rank].key, rank});
    }
  }
  int rank = std::distance(members.begin(), members.find({key, parent->rank}));
  std::string name = parent->name + "." + std::to_string(split) + "-" + std::to_string(color);
  *part = new ncclComm(name, members.size(), rank);
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (comm->unfinished_operations > 0) {
    sleep_s(0.001);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  comm->log("destroy");
  ncclCommFinalize(comm);
  comm->mesh.close();
  return ncclSuccess;
}

// Operations that wait for a peer give up, and leave rubbish in their outputs.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) {  // as torch passes when it aborts a second time
    return ncclSuccess;
  }
  comm->mesh.is_aborted = true;
  return ncclCommDestroy(comm);
}

// torch's watchdog polls this.
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->mesh.has_lost_a_peer ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

// Registering a buffer changes only speed.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t /*size*/, void** handle) {
  *handle = buffer;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(const ncclComm_t, void* /*handle*/) {
  return ncclSuccess;
}

}  // extern "C"
