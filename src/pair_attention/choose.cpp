#include "pair_attention/choose.h"

#include <algorithm>
#include <string>

#include "common/check.h"
#include "pair_attention/arguments.h"
#include "pair_attention/sm90/passes.h"

namespace sidelong::pair {

Kernel choose_kernel(const Problem& problem, const Hardware& hardware, std::string_view forced) {
  const Kernel kernel = select_kernel(kOperation, hardware, forced);
  if (!is_gpu(kernel)) return kernel;

  if (kernel != Kernel::kSm90) {
    reject(kOperation, "the GPU",
           "run the sm90 kernels, for compute capability 9.0 (H100, H200), as there are no others yet",
           "sm80 on " + capability_of(hardware));
  }
  if (problem.q.type == DataType::kFloat32) {
    reject(kOperation, "q", "be float16 or bfloat16 on a GPU, as there is no float32 GPU kernel yet (use autocast)",
           to_string(problem.q.type));
  }
  if (const int largest = sm90::kPaddedDims.back(); problem.dim > largest) {
    reject(kOperation, "q",
           "have a dim of at most " + std::to_string(largest) + " on a GPU, as there is no wider GPU kernel yet",
           std::to_string(problem.dim));
  }
  // Blocks are numbered in 32 bits. Their scratch memory alone would pass 500 GB at this limit.
  constexpr double kMaxTiles = 1 << 29;
  const std::int64_t tiles = ceil_div(std::max(problem.queries, problem.keys), 64);
  double count = 1;
  for (const std::int64_t size : {problem.batch, problem.rows, problem.heads, tiles})
    count *= static_cast<double>(size);
  if (count > kMaxTiles) {
    reject(kOperation, "q and k", "have at most 2^29 tiles of 64 tokens on a GPU, over all batches, rows and heads",
           to_string(problem.q.shape) + " and " + to_string(problem.k.shape));
  }
  return kernel;
}

}  // namespace sidelong::pair
