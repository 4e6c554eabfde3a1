#include "cuda/staging.h"

#include "cuda/rows/row_views.cuh"
#include "cuda/runtime.cuh"

namespace sidelong::cuda {
namespace {

constexpr int kLast = Strided<5>::kRank - 1;

// A thread moves one octet of `aligned`, whose elements have Size bytes.
template <int Size, bool In>
__global__ void copy_kernel(const Strided<5> original, const Strided<5> aligned) {
  const std::int64_t channels = original.shape[kLast];
  const std::int64_t octets = aligned.shape[kLast] / kOctet;
  const std::int64_t stride = original.stride[kLast];
  for (std::int64_t i = grid_thread(); i < aligned.count() / kOctet; i += grid_threads()) {
    const std::int64_t first = i % octets * kOctet;
    const auto count = static_cast<int>(channels - first);
    auto* elements =
        static_cast<Bits<Size>*>(original.data) + original.offset_of_element(i / octets * channels + first);
    auto* octet = static_cast<Bits<Size>*>(aligned.data) + i * kOctet;
    std::uint32_t words[2 * Size];
    if constexpr (In) {
      load_words<Size, Access::kAny>(words, elements, stride, count);
      store_words<Size, Access::kAligned>(words, octet, 1, kOctet);
    } else {
      load_words<Size, Access::kAligned>(words, octet, 1, kOctet);
      store_words<Size, Access::kAny>(words, elements, stride, count);
    }
  }
}

template <bool In>
void copy(const Staged& tensor, const Queue& queue) {
  launch(tensor.original.type == DataType::kFloat32 ? copy_kernel<4, In> : copy_kernel<2, In>,
         elementwise_grid(tensor.aligned.count() / kOctet, queue), queue, tensor.original, tensor.aligned);
}

}  // namespace

void copy_in(const Staged& tensor, const Queue& queue) { copy<true>(tensor, queue); }
void copy_out(const Staged& tensor, const Queue& queue) { copy<false>(tensor, queue); }

}  // namespace sidelong::cuda
