#include "cuda/staging.cuh"

#include "cuda/runtime.cuh"
#include "cuda/slots.cuh"

namespace sidelong::cuda {
namespace {

constexpr int kLast = Strided::kRank - 1;

bool is_aligned(const Strided& tensor) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // of a tensor map, in bytes
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % 16 != 0) return false;
  for (int axis = 0; axis < kLast; ++axis) {
    const std::int64_t stride = tensor.stride[axis] * size_of(tensor.type);
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= kStrideLimit || stride % 16 != 0)) return false;
  }
  return tensor.stride[kLast] == 1 && tensor.shape[kLast] % kSlot == 0;
}

// A thread moves one slot of `aligned`, whose elements have Size bytes.
template <int Size, bool In>
__global__ void copy_kernel(const Strided original, const Strided aligned) {
  const std::int64_t channels = original.shape[kLast];
  const std::int64_t slots = aligned.shape[kLast] / kSlot;
  const std::int64_t stride = original.stride[kLast];
  for (std::int64_t i = grid_thread(); i < aligned.count() / kSlot; i += grid_threads()) {
    const std::int64_t first = i % slots * kSlot;
    const auto count = static_cast<int>(channels - first);
    auto* elements = static_cast<Bits<Size>*>(original.data) + original.offset_of_element(i / slots * channels + first);
    auto* slot = static_cast<Bits<Size>*>(aligned.data) + i * kSlot;
    std::uint32_t words[2 * Size];
    if constexpr (In) {
      load_words<Size, Access::kAny>(words, elements, stride, count);
      store_words<Size, Access::kAligned>(words, slot, 1, kSlot);
    } else {
      load_words<Size, Access::kAligned>(words, slot, 1, kSlot);
      store_words<Size, Access::kAny>(words, elements, stride, count);
    }
  }
}

template <bool In>
void copy(const Strided& original, const Strided& aligned, const Queue& queue) {
  launch(original.type == DataType::kFloat32 ? copy_kernel<4, In> : copy_kernel<2, In>,
         elementwise_grid(aligned.count() / kSlot, queue), queue, original, aligned);
}

}  // namespace

Strided aligned_like(const Strided& tensor, Arena& arena) {
  Strided aligned = tensor;
  aligned.shape[kLast] = round_up(tensor.shape[kLast], kSlot);
  std::int64_t count = 1;
  for (int axis = kLast; axis >= 0; --axis) {
    aligned.stride[axis] = count;
    count *= aligned.shape[axis];
  }
  aligned.data = arena.take<std::byte>(count * size_of(tensor.type));
  return aligned;
}

Staged::Staged(const Strided& tensor, Arena& arena)
    : original_(tensor), view_(tensor), copied_(tensor && !is_aligned(tensor)) {
  if (copied_) view_ = aligned_like(tensor, arena);
}

void Staged::copy_in(const Queue& queue) const {
  if (copied_) copy<true>(original_, view_, queue);
}

void Staged::copy_out(const Queue& queue) const {
  if (copied_) copy<false>(original_, view_, queue);
}

}  // namespace sidelong::cuda
