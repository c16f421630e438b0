// The network under a communicator: Unix sockets between every two of its ranks.
#pragma once

#include <array>
#include <atomic>
#include <string>
#include <vector>

namespace emulator {

using Bytes = std::string;

// Traffic of different kinds moves on different threads, so each kind has sockets of its own.
enum Lane {
  kBootstrap,    // between hosts, as a communicator is made, split or first used
  kHandshake,    // between hosts, before the first transfer to or from a peer
  kCollective,   // between devices
  kTransfer,     // between devices, for sends and receives
  kClearToSend,  // from a receiver's device to the sender's
  kLaneCount,
};

enum Direction { kSend, kReceive };

struct Message {
  Lane lane;
  int peer;
  Direction direction;
  char* data;
  size_t size;
};

class Mesh {
 public:
  // Returns once every rank of this name has come. It has no time limit.
  Mesh(const std::string& name, int size, int rank);

  // Moves all the messages at once, but those of one socket and direction in order. If a peer has
  // gone, it waits until the mesh is aborted, as NCCL's kernels do.
  void exchange(std::vector<Message> messages);

  // Every rank's bytes, by rank. All must give the same number of them.
  std::vector<Bytes> all_gather(Lane lane, Bytes own);

  // From now on nothing passes between the devices. As on RDMA, a wait for them is reported as a
  // lost peer once it has lasted for `retries_s`.
  void cut(double retries_s);

  void close();

  std::atomic<bool> is_aborted = false;
  std::atomic<bool> has_lost_a_peer = false;

 private:
  void advance(Message& message);
  void wait_in_vain();

  int size_;
  int rank_;
  std::atomic<double> retries_s_ = 0;  // more than 0 once it is cut
  std::array<std::vector<int>, kLaneCount> sockets_;  // by lane, then by peer
};

}  // namespace emulator
