// The Ampere family's plan of a pass.
#pragma once

#include <vector>

#include "ops/pair_attention/cuda/frame.h"
#include "ops/pair_attention/sm80/config.h"

namespace sidelong::pair::sm80 {

struct alignas(16) QueryAddends {
  float addend;  // to the base-2 logarithm of a weight
  float minus_delta;
  float row_max;  // Arithmetic::kSplit takes this from a logit first
};

// Block b takes the block of tokens b % token_blocks, then the slab and the plane of the bias. The "sharers" of a plane
// are the groups of rows, in every head and batch that it serves, and a block takes every `slabs`-th of them.
struct Schedule {
  unsigned token_blocks;
  unsigned slabs;
  unsigned planes;
  unsigned sharers;
  unsigned row_groups;
  unsigned plane_heads;
  unsigned shared_heads;
  int steps;

  SIDELONG_HOST_DEVICE std::int64_t blocks() const { return std::int64_t{token_blocks} * slabs * planes; }
};

// How the threads of a block copy one tensor's tile for each step, some lines in each round.
struct Copy {
  int chunks_shift;  // a line of the tile has 2^this chunks of 16 bytes
  int lines;
  int pitch;   // in shared memory
  int rounds;  // 0 for a tensor that is absent
  int round_lines;
  int round_pitch;
  std::int64_t line_bytes;  // in the tensor, as are the rest
  std::int64_t round_bytes;
  std::int64_t step_bytes;
  std::int64_t row_bytes;
};

struct KernelPlan {
  Kernel kernel;
  Block block;
  Schedule schedule{};
  Copy streamed[2] = {};
  Copy bias{};
};

struct Buffers {
  Offsets offsets{};
  AddendsArray<float> key_addends{};
  AddendsArray<QueryAddends> query_addends{};

  // The bias's gradient, as copies of [planes][steps][warps that own tokens][16 scores][32 lanes], zeroed. Null where
  // it is not wanted, or where a plane has one sharer, which writes the gradient itself.
  float* bias_sums = nullptr;
  std::int64_t slab_floats = 0;  // from one copy to the next; 0 if the slabs all add into one
};

struct Plan {
  Frame frame;
  Buffers buffers{};
  std::vector<KernelPlan> kernels{};
  int bias_copies = 1;
  std::int64_t bias_tiles = 0;  // of one warp and one step, in a copy
  int one_row_warps = 0;        // if not 0, one_row.cu's kernel is the whole forward pass, in blocks of this many warps
};

Plan plan(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace);
KernelNames kernels_of(const Plan& plan);
void locate(Plan& plan, const Scratch& scratch);
void run(const Plan& plan, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
