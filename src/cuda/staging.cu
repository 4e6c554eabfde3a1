#include "cuda/staging.cuh"

#include "cuda/numeric.cuh"
#include "cuda/runtime.cuh"

namespace sidelong::cuda {
namespace {

constexpr int kVector = 8;  // 16-bit elements in 16 bytes
constexpr int kLast = Strided::kRank - 1;

bool is_aligned(const Strided& tensor) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 39;  // of a tensor map
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % 16 != 0) return false;
  for (int axis = 0; axis < kLast; ++axis) {
    const std::int64_t stride = tensor.stride[axis];
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= kStrideLimit || stride % kVector != 0)) return false;
  }
  return tensor.stride[kLast] == 1 && tensor.shape[kLast] % kVector == 0;
}

// A thread moves one vector of `aligned`.
template <bool In>
__global__ void copy_kernel(const Strided original, const Strided aligned) {
  const std::int64_t channels = original.shape[kLast];
  const std::int64_t vectors = aligned.shape[kLast] / kVector;
  for (std::int64_t i = grid_thread(); i < aligned.count() / kVector; i += grid_threads()) {
    const std::int64_t first = i % vectors * kVector;
    auto* elements =
        static_cast<std::uint16_t*>(original.data) + original.offset_of_element(i / vectors * channels + first);
    alignas(16) std::uint16_t vector[kVector] = {};
    if (!In) *reinterpret_cast<uint4*>(vector) = static_cast<const uint4*>(aligned.data)[i];
#pragma unroll
    for (int c = 0; c < kVector; ++c) {
      if (first + c >= channels) continue;
      if (In) {
        vector[c] = elements[c * original.stride[kLast]];
      } else {
        elements[c * original.stride[kLast]] = vector[c];
      }
    }
    if (In) static_cast<uint4*>(aligned.data)[i] = *reinterpret_cast<const uint4*>(vector);
  }
}

}  // namespace

Strided aligned_like(const Strided& tensor, Arena& arena) {
  Strided aligned = tensor;
  aligned.shape[kLast] = round_up(tensor.shape[kLast], kVector);
  std::int64_t count = 1;
  for (int axis = kLast; axis >= 0; --axis) {
    aligned.stride[axis] = count;
    count *= aligned.shape[axis];
  }
  aligned.data = arena.take<std::uint16_t>(count);
  return aligned;
}

Staged::Staged(const Strided& tensor, Arena& arena)
    : original_(tensor), view_(tensor), copied_(tensor && !is_aligned(tensor)) {
  if (copied_) view_ = aligned_like(tensor, arena);
}

void Staged::copy_in(const Queue& queue) const {
  if (!copied_) return;
  launch(copy_kernel<true>, elementwise_grid(view_.count() / kVector, queue), queue, original_, view_);
}

void Staged::copy_out(const Queue& queue) const {
  if (!copied_) return;
  launch(copy_kernel<false>, elementwise_grid(view_.count() / kVector, queue), queue, original_, view_);
}

}  // namespace sidelong::cuda
