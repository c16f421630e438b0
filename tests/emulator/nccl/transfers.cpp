// Sends and receives, with the rules that decide whether a pipeline hangs:
//  - the first transfer to or from a peer holds the host until that peer has come;
//  - a group's transfers on one communicator are one operation, and all advance together;
//  - a send occupies its stream until its receive has started, as one too large for NCCL's
//    buffers does.
#include <algorithm>
#include <cstring>
#include <map>
#include <thread>

#include "nccl/arithmetic.h"
#include "nccl/communicators.h"
#include "support.h"

using namespace emulator;

namespace {

struct Transfer {
  ncclComm_t comm;
  cudaStream_t stream;
  int peer;
  Direction direction;
  char* data;
  size_t size;
};

using Transfers = std::vector<Transfer>;

// Transfers of one peer and direction are matched in order. NCCL has no tags.
using Queues = std::map<std::pair<int, Direction>, Transfers>;

// The settings as they were at the launch.
struct Network {
  bool buffers_sends = is_set("EMULATED_NCCL_BUFFERED");
  int slow_peer = setting("EMULATED_SLOW_PEER", -2);
  double slow_send_s = setting("EMULATED_SLOW_SEND_S", 0);
};

thread_local int group_depth = 0;
thread_local Transfers grouped;

void connect_new_peers(ncclComm_t comm, const Transfers& batch) {
  char said = 0;
  char heard = 0;
  std::vector<Message> handshakes;
  for (const Transfer& transfer : batch) {
    bool is_new = comm->connected_peers.insert({transfer.peer, transfer.direction}).second;
    if (is_new && transfer.peer != comm->rank) {
      handshakes.push_back({kHandshake, transfer.peer, kSend, &said, 1});
      handshakes.push_back({kHandshake, transfer.peer, kReceive, &heard, 1});
    }
  }
  comm->mesh.exchange(handshakes);
}

void carry(const Transfer& transfer, const Network& network) {
  Mesh& mesh = transfer.comm->mesh;
  bool is_send = transfer.direction == kSend;
  if (!network.buffers_sends) {
    char clear = 0;
    mesh.exchange({{kClearToSend, transfer.peer, is_send ? kReceive : kSend, &clear, 1}});
  }
  if (is_send && transfer.comm->global_ranks[transfer.peer] == network.slow_peer) {
    sleep_s(network.slow_send_s);
  }
  mesh.exchange({{kTransfer, transfer.peer, transfer.direction, transfer.data, transfer.size}});
}

void copy_to_self(const Transfers& sends, const Transfers& receives) {
  if (sends.size() != receives.size()) {
    die("a rank's sends to itself do not match its receives");
  }
  for (size_t index = 0; index < sends.size(); index++) {
    memmove(receives[index].data, sends[index].data, sends[index].size);
  }
}

void run_batch(ncclComm_t comm, const Transfers& batch, const Network& network) {
  Queues queues;
  for (const Transfer& transfer : batch) {
    queues[{transfer.peer, transfer.direction}].push_back(transfer);
  }
  copy_to_self(queues[{comm->rank, kSend}], queues[{comm->rank, kReceive}]);
  queues.erase({comm->rank, kSend});
  queues.erase({comm->rank, kReceive});

  std::vector<std::jthread> carriers;  // joined on return
  for (const auto& entry : queues) {
    carriers.emplace_back([&] {
      for (const Transfer& transfer : entry.second) {
        carry(transfer, network);
      }
    });
  }
}

// Launches one batch for each communicator, in the order in which the group first used them.
void launch_group() {
  while (!grouped.empty()) {
    ncclComm_t comm = grouped.front().comm;
    auto is_in_batch = [&](const Transfer& transfer) { return transfer.comm == comm; };
    Transfers batch;
    std::ranges::copy_if(grouped, std::back_inserter(batch), is_in_batch);
    std::erase_if(grouped, is_in_batch);

    connect_new_peers(comm, batch);
    comm->log("transfers");
    Network network;
    comm->launch(batch.front().stream, [=] { run_batch(comm, batch, network); });
  }
}

// A transfer outside any group is a group of one.
ncclResult_t post(Transfer transfer) {
  ncclGroupStart();
  grouped.push_back(transfer);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  group_depth--;
  if (group_depth == 0) {
    launch_group();
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  char* data = static_cast<char*>(const_cast<void*>(buffer));
  return post({comm, stream, peer, kSend, data, count * element_size(type)});
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  char* data = static_cast<char*>(buffer);
  return post({comm, stream, peer, kReceive, data, count * element_size(type)});
}

}  // extern "C"
