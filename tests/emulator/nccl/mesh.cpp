#include "nccl/mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <set>
#include <utility>

#include "support.h"

namespace emulator {
namespace {

constexpr int kNoSocket = -1;
constexpr int kAbortCheckMs = 50;
constexpr double kAbortCheckS = kAbortCheckMs / 1000.0;
constexpr double kRedialS = 0.002;

// The first thing that is said on a new connection.
struct Caller {
  int lane;
  int rank;
};

// An abstract address, which leaves no file behind.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  size_t digest = std::hash<std::string>()(name);
  snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "emulated-nccl-%zx-%d", digest, rank);
  return address;
}

int checked(int result, const char* call) {
  if (result < 0) {
    die("%s has failed in a communicator's start: %s", call, strerror(errno));
  }
  return result;
}

int new_socket() {
  return checked(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
}

int listen_at(sockaddr_un address) {
  int listener = new_socket();
  checked(bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address), "bind");
  checked(listen(listener, SOMAXCONN), "listen");
  return listener;
}

int dial(sockaddr_un address, Caller caller) {
  int connection = new_socket();
  while (connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0) {
    sleep_s(kRedialS);
  }
  send(connection, &caller, sizeof caller, MSG_NOSIGNAL);
  return connection;
}

std::pair<int, Caller> answer(int listener) {
  int connection = TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  checked(connection, "accept");
  Caller caller{};
  checked(TEMP_FAILURE_RETRY(recv(connection, &caller, sizeof caller, MSG_WAITALL)), "recv");
  return {connection, caller};
}

}  // namespace

// Each rank dials those below it, and answers those above.
Mesh::Mesh(const std::string& name, int size, int rank) : size_(size), rank_(rank) {
  sockets_.fill(std::vector<int>(size, kNoSocket));
  int listener = listen_at(address_of(name, rank));
  for (int peer = 0; peer < rank; peer++) {
    for (int lane = 0; lane < kLaneCount; lane++) {
      sockets_[lane][peer] = dial(address_of(name, peer), {lane, rank});
    }
  }
  int calls = (size - 1 - rank) * kLaneCount;
  for (int call = 0; call < calls; call++) {
    auto [connection, caller] = answer(listener);
    sockets_[caller.lane][caller.rank] = connection;
  }
  ::close(listener);
}

// Moves as much of a message as its socket will take, or has, at this moment.
void Mesh::advance(Message& message) {
  int socket = sockets_[message.lane][message.peer];
  ssize_t moved = message.direction == kSend
                      ? send(socket, message.data, message.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                      : recv(socket, message.data, message.size, MSG_DONTWAIT);
  if (moved > 0) {
    message.data += moved;
    message.size -= moved;
  } else if (moved == 0 || (errno != EAGAIN && errno != EINTR)) {
    has_lost_a_peer = true;
  }
}

void Mesh::cut(double retries_s) {
  retries_s_ = retries_s;
}

void Mesh::wait_in_vain() {
  for (double waited_s = 0; !is_aborted; waited_s += kAbortCheckS) {
    if (waited_s >= retries_s_) {
      has_lost_a_peer = true;
    }
    sleep_s(kAbortCheckS);
  }
}

void Mesh::exchange(std::vector<Message> messages) {
  if (retries_s_ > 0 && !messages.empty() && messages.front().lane >= kCollective) {
    wait_in_vain();
  }
  while (!is_aborted) {
    std::vector<pollfd> awaited;
    std::set<std::pair<int, Direction>> busy;
    for (Message& message : messages) {
      int socket = sockets_[message.lane][message.peer];
      if (message.size == 0 || busy.contains({socket, message.direction})) {
        continue;
      }
      advance(message);
      if (message.size > 0) {
        busy.insert({socket, message.direction});
        short event = message.direction == kSend ? POLLOUT : POLLIN;
        awaited.push_back({socket, event, 0});
      }
    }
    if (awaited.empty()) {
      return;
    }
    if (has_lost_a_peer) {
      sleep_s(kAbortCheckS);  // polling a closed socket would spin
    } else {
      poll(awaited.data(), awaited.size(), kAbortCheckMs);
    }
  }
}

std::vector<Bytes> Mesh::all_gather(Lane lane, Bytes own) {
  std::vector<Bytes> gathered(size_, own);
  std::vector<Message> messages;
  for (int peer = 0; peer < size_; peer++) {
    if (peer != rank_) {
      messages.push_back({lane, peer, kSend, own.data(), own.size()});
      messages.push_back({lane, peer, kReceive, gathered[peer].data(), own.size()});
    }
  }
  exchange(messages);
  return gathered;
}

void Mesh::close() {
  for (auto& lane : sockets_) {
    for (int& socket : lane) {
      if (socket != kNoSocket) {
        ::close(std::exchange(socket, kNoSocket));
      }
    }
  }
}

}  // namespace emulator
