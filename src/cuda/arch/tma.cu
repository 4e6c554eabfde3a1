#include "cuda/arch/tma.cuh"

#include <stdexcept>
#include <string>

#include "cuda/runtime.cuh"

namespace sidelong::cuda {

CUtensorMap make_tensor_map(const Strided<5>& tensor, std::span<const int, 5> extents) {
  static const auto encode =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(find_driver_function("cuTensorMapEncodeTiled"));
  constexpr int kRank = Strided<5>::kRank;
  cuuint64_t sizes[kRank];
  cuuint64_t strides[kRank];
  cuuint32_t box[kRank];
  for (int i = 0; i < kRank; ++i) {
    const int axis = kRank - 1 - i;
    sizes[i] = tensor.shape[axis];
    strides[i] = tensor.shape[axis] == 1 ? 16 : tensor.stride[axis] * 2;
    box[i] = extents[axis];
  }
  const cuuint32_t steps[kRank] = {1, 1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = box[0] == 16   ? CU_TENSOR_MAP_SWIZZLE_32B
                                     : box[0] == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                    : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, tensor.data, sizes, strides + 1, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("sidelong: cuTensorMapEncodeTiled failed with code " + std::to_string(result));
  }
  return map;
}

}  // namespace sidelong::cuda
