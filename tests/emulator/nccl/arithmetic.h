// NCCL's types of element, and the arithmetic of its reductions.
#pragma once

#include <vector>

#include "nccl/api.h"
#include "nccl/mesh.h"

namespace emulator {

size_t element_size(ncclDataType_t type);
double read_scalar(const void* scalar, ncclDataType_t type);

struct Reduction {
  ncclDataType_t type;
  ncclRedOp_t op;     // one of NCCL's own, or any later number for a sum that is scaled
  double factor = 1;  // of a scaled sum

  // Reduces `count` elements of every rank's input, from the element `first`. It takes the ranks in
  // order and rounds once, where NCCL's order and rounding depend on its algorithm.
  void apply(const std::vector<Bytes>& inputs, size_t first, size_t count, void* output) const;
};

}  // namespace emulator
