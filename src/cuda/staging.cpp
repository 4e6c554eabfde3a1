#include "cuda/staging.h"

#include "cuda/rows/alignment.h"

namespace sidelong::cuda {
namespace {

constexpr int kLast = Strided<5>::kRank - 1;

bool is_aligned(const Strided<5>& tensor) {
  constexpr std::int64_t kStrideLimit = std::int64_t{1} << 40;  // of a tensor map, in bytes
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % 16 != 0) return false;
  for (int axis = 0; axis < kLast; ++axis) {
    const std::int64_t stride = tensor.stride[axis] * size_of(tensor.type);
    if (tensor.shape[axis] > 1 && (stride <= 0 || stride >= kStrideLimit || stride % 16 != 0)) return false;
  }
  return tensor.stride[kLast] == 1 && tensor.shape[kLast] % kOctet == 0;
}

}  // namespace

Strided<5> aligned_like(const Strided<5>& tensor, WorkspaceLayout& workspace) {
  Strided<5> aligned = tensor;
  aligned.shape[kLast] = round_up(tensor.shape[kLast], kOctet);
  std::int64_t count = 1;
  for (int axis = kLast; axis >= 0; --axis) {
    aligned.stride[axis] = count;
    count *= aligned.shape[axis];
  }
  aligned.data = workspace.reserve<std::byte>(count * size_of(tensor.type));
  return aligned;
}

void stage(Strided<5>& tensor, std::vector<Staged>& copies, WorkspaceLayout& workspace) {
  if (!tensor || is_aligned(tensor)) return;
  copies.push_back({tensor, aligned_like(tensor, workspace)});
  tensor = copies.back().aligned;
}

}  // namespace sidelong::cuda
