#include "pair_attention/choose.h"

#include <algorithm>
#include <string>

#include "common/check.h"
#include "pair_attention/arguments.h"
#include "pair_attention/sm90/config.h"

namespace sidelong::pair {

Kernel choose_kernel(const Problem& problem, const Hardware& hardware, std::string_view forced) {
  Kernel kernel = select_kernel(kOperation, hardware, forced);
  if (!is_gpu(kernel)) return kernel;

  if (const int largest = kPaddedDims.back(); problem.dim > largest) {
    reject(kOperation, "q", "have a dim of at most " + std::to_string(largest) + " on a GPU, for SIDELONG_GPU_DIMS",
           std::to_string(problem.dim));
  }
  if (kernel == Kernel::kSm90 && (problem.q.type == DataType::kFloat32 || padded_dim(problem.dim) > sm90::kMaxDim)) {
    if (!forced.empty()) {
      reject(kOperation, "q", "be float16 or bfloat16 with a dim of at most 64 when sm90 is forced",
             to_string(problem.q.type) + " with " + std::to_string(problem.dim));
    }
    kernel = Kernel::kSm80;
  }
  // Hopper's blocks take several rows that share a bias, which they repack. sm80 reads it in place.
  if (forced.empty() && problem.rows == 1 && (problem.batch == 1 || problem.bias_batch() > 1)) kernel = Kernel::kSm80;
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
