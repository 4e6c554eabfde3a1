// How a lane reaches the elements of a Field from inside a walk's loop.
#pragma once

#include "cuda/arch/addresses.cuh"
#include "cuda/arch/compiler.cuh"
#include "cuda/rows/row_views.cuh"
#include "ops/edges/steps.h"

namespace sidelong::edges {

using cuda::Access;

// A number for an edge and a head, of a type known only at run time. It is converted when used, not when loaded.
struct Scalar {
  std::uint32_t bits = 0;

  Scalar() = default;

  SIDELONG_DEVICE Scalar(const Field& from, const Link& link, int head) {
    if (!from || link.edge == kNone) return;
    const std::int64_t at = from.offset(link.edge, head);
    if (from.type == DataType::kFloat32) {
      bits = static_cast<const std::uint32_t*>(from.data)[at];
    } else if (from.type == DataType::kBool) {
      bits = static_cast<const std::uint8_t*>(from.data)[at];
    } else {
      bits = static_cast<const std::uint16_t*>(from.data)[at];
    }
  }

  SIDELONG_DEVICE float value(const Field& from) const {
    if (from.type == DataType::kFloat32) return __uint_as_float(bits);
    if (from.type == DataType::kBool) return bits != 0 ? 1.0F : 0.0F;
    return from.type == DataType::kFloat16 ? cuda::unpack<cuda::Half>(bits).x : cuda::unpack<cuda::BFloat16>(bits).x;
  }
};

// One lane's place in each row of a tensor. A walk makes it before its loop, so that an aligned tensor's address there
// is one multiplication and addition. Left alone, the compiler takes about ten instructions for each.
template <class T, Access How>
class Column {
 public:
  SIDELONG_DEVICE Column(const Field& tensor, int head, int channel = 0)
      : tensor(tensor), head_(head), channel_(channel) {
    if (How == Access::kAligned) start_ = cuda::computed_once(tensor.at<T>(0, head) + channel);
  }

  const Field& tensor;

  SIDELONG_DEVICE T* at(int row, int channels_further = 0) const {
    if (How != Access::kAligned) return tensor.at<T>(row, head_, channel_ + channels_further);
    const auto pitch = static_cast<int>(tensor.stride[0] * sizeof(T));
    return cuda::row_address(start_, row, pitch) + channels_further;
  }

  // Zero for the row kNone.
  SIDELONG_DEVICE T load(int row) const {
    const T* address = at(row);
    return row == kNone ? 0 : *address;
  }

  SIDELONG_DEVICE void store_if(bool wanted, int row, T value) const {
    T* address = at(row);
    if (wanted) *address = value;
  }

 private:
  int head_;
  int channel_;
  T* start_ = nullptr;
};

}  // namespace sidelong::edges
