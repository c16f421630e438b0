#include "nccl/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "support.h"

namespace emulator {
namespace {

// The upper half of a float, rounded to the nearest, with ties to even.
class Bfloat16 {
 public:
  explicit Bfloat16(float value) {
    auto bits = std::bit_cast<uint32_t>(value);
    uint32_t last_kept_bit = (bits >> 16) & 1;
    bits_ = (bits + 0x7fff + last_kept_bit) >> 16;
  }

  operator float() const {
    return std::bit_cast<float>(uint32_t{bits_} << 16);
  }

 private:
  uint16_t bits_;
};

// Calls visitor<Element, Accumulator>(), with the types in which `type` is stored and is summed.
template <class Visitor>
auto visit_type(ncclDataType_t type, Visitor visitor) {
  switch (type) {
    case ncclInt8:
      return visitor.template operator()<int8_t, int64_t>();
    case ncclUint8:
      return visitor.template operator()<uint8_t, int64_t>();
    case ncclInt32:
      return visitor.template operator()<int32_t, int64_t>();
    case ncclInt64:
      return visitor.template operator()<int64_t, int64_t>();
    case ncclFloat16:
      return visitor.template operator()<_Float16, float>();
    case ncclBfloat16:
      return visitor.template operator()<Bfloat16, float>();
    case ncclFloat32:
      return visitor.template operator()<float, float>();
    case ncclFloat64:
      return visitor.template operator()<double, double>();
    default:
      die("there is no reduction for NCCL's type %d", type);
  }
}

template <class Number>
Number combine(ncclRedOp_t op, Number left, Number right) {
  switch (op) {
    case ncclProd:
      return left * right;
    case ncclMax:
      return std::max(left, right);
    case ncclMin:
      return std::min(left, right);
    default:
      return left + right;
  }
}

}  // namespace

size_t element_size(ncclDataType_t type) {
  switch (type) {
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 1;
  }
}

double read_scalar(const void* scalar, ncclDataType_t type) {
  return visit_type(type, [&]<class Element, class Accumulator>() -> double {
    return static_cast<Accumulator>(*static_cast<const Element*>(scalar));
  });
}

void Reduction::apply(const std::vector<Bytes>& inputs, size_t first, size_t count,
                      void* output) const {
  visit_type(type, [&]<class Element, class Accumulator>() {
    auto input = [&](size_t rank, size_t index) -> Accumulator {
      return reinterpret_cast<const Element*>(inputs[rank].data())[first + index];
    };
    for (size_t index = 0; index < count; index++) {
      Accumulator result = input(0, index);
      for (size_t rank = 1; rank < inputs.size(); rank++) {
        result = combine(op, result, input(rank, index));
      }
      if (op == ncclAvg) {
        result /= static_cast<Accumulator>(inputs.size());
      } else if (op >= ncclNumOps) {
        result *= factor;
      }
      static_cast<Element*>(output)[index] = static_cast<Element>(result);
    }
  });
}

}  // namespace emulator
