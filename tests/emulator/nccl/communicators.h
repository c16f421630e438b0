// NCCL's communicators, with the rules that decide whether a program hangs:
//  - making, splitting and first using one hold the host until all its members have come;
//  - its operations run in the order given, whichever streams they are on;
//  - an operation occupies its stream until the peers have done their part.
#pragma once

#include <atomic>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "cuda/streams.h"
#include "nccl/api.h"
#include "nccl/mesh.h"

// What an ncclComm_t points to. It is never freed, since a graph may hold its operations.
struct ncclComm {
  ncclComm(const std::string& name, int size, int rank);

  // Queues an operation on the stream, behind this communicator's earlier ones.
  void launch(cudaStream_t stream, emulator::Task operation);
  void log(const char* call) const;

  const std::string name;
  const int size;
  const int rank;
  emulator::Mesh mesh;
  std::vector<int> global_ranks;  // each member's RANK variable, or -1

  int splits = 0;
  bool has_connected_collectives = false;
  std::set<std::pair<int, emulator::Direction>> connected_peers;
  std::vector<double> premul_factors;  // of the operators from ncclRedOpCreatePreMulSum

  std::atomic<int> unfinished_operations = 0;
  cudaEvent_t last_operation = nullptr;
};
