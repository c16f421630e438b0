// Collectives. In each, every rank gets every rank's input, and makes its own result of them.
#include <cstdio>
#include <cstring>

#include "nccl/arithmetic.h"
#include "nccl/communicators.h"
#include "support.h"

using namespace emulator;

namespace {

using Inputs = std::vector<Bytes>;  // by rank

// NCCL connects a communicator's rings and trees at its first collective, on the host.
void connect_once(ncclComm_t comm) {
  if (!comm->has_connected_collectives) {
    comm->has_connected_collectives = true;
    comm->mesh.all_gather(kBootstrap, "c");
  }
}

// Where ranks disagree on a collective, NCCL hangs or corrupts data. Here the process ends.
void check_that_ranks_agree(ncclComm_t comm, const char* name, size_t size) {
  Bytes own(64, '\0');
  snprintf(own.data(), own.size(), "%s of %zu bytes", name, size);
  for (const Bytes& theirs : comm->mesh.all_gather(kCollective, own)) {
    if (theirs != own && !comm->mesh.is_aborted) {
      die("mismatched collectives: %s meets %s", own.c_str(), theirs.c_str());
    }
  }
}

// The input is read when the stream gets there, not now. A rank that has none passes nullptr.
ncclResult_t launch_collective(const char* name, ncclComm_t comm, cudaStream_t stream,
                               const void* input, size_t size,
                               std::function<void(const Inputs&)> write_output) {
  comm->log(name);
  connect_once(comm);
  double latency_s = setting("EMULATED_NCCL_LATENCY_S", 0);
  comm->launch(stream, [=] {
    check_that_ranks_agree(comm, name, size);
    Bytes own = input ? Bytes(static_cast<const char*>(input), size) : Bytes(size, '\0');
    Inputs inputs = comm->mesh.all_gather(kCollective, std::move(own));
    sleep_s(latency_s);
    write_output(inputs);
  });
  return ncclSuccess;
}

Reduction reduction_of(ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op) {
  if (op < ncclNumOps) {
    return {type, op};
  }
  return {type, op, comm->premul_factors[op - ncclNumOps]};
}

}  // namespace

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t comm) {
  *op = static_cast<ncclRedOp_t>(ncclNumOps + comm->premul_factors.size());
  comm->premul_factors.push_back(read_scalar(scalar, type));
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) {
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Reduction reduction = reduction_of(comm, type, op);
  size_t size = count * element_size(type);
  return launch_collective("AllReduce", comm, stream, input, size, [=](const Inputs& inputs) {
    reduction.apply(inputs, 0, count, output);
  });
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  Reduction reduction = reduction_of(comm, type, op);
  size_t size = count * element_size(type);
  return launch_collective("Reduce", comm, stream, input, size, [=](const Inputs& inputs) {
    if (comm->rank == root) {
      reduction.apply(inputs, 0, count, output);
    }
  });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Reduction reduction = reduction_of(comm, type, op);
  size_t size = count * element_size(type) * comm->size;
  return launch_collective("ReduceScatter", comm, stream, input, size, [=](const Inputs& inputs) {
    reduction.apply(inputs, count * comm->rank, count, output);
  });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * element_size(type);
  return launch_collective("AllGather", comm, stream, input, size, [=](const Inputs& inputs) {
    for (int rank = 0; rank < comm->size; rank++) {
      memcpy(static_cast<char*>(output) + rank * size, inputs[rank].data(), size);
    }
  });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * element_size(type);
  const void* own = comm->rank == root ? input : nullptr;
  return launch_collective("Broadcast", comm, stream, own, size, [=](const Inputs& inputs) {
    memcpy(output, inputs[root].data(), size);
  });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  size_t part = count * element_size(type);
  size_t size = part * comm->size;
  return launch_collective("AlltoAll", comm, stream, input, size, [=](const Inputs& inputs) {
    for (int rank = 0; rank < comm->size; rank++) {
      const char* for_this_rank = inputs[rank].data() + comm->rank * part;
      memcpy(static_cast<char*>(output) + rank * part, for_this_rank, part);
    }
  });
}

}  // extern "C"
