// What the three sweeps are given.
#pragma once

#include "pair_attention/cuda/tokens.cuh"
#include "pair_attention/sm80/config.h"

namespace sidelong::pair::sm80 {

struct alignas(16) QueryTerms {
  float addend;  // to the base-2 logarithm of a weight
  float minus_delta;
  float shift;  // Arithmetic::kSplit takes this from a logit first
};

// Most kernels start each dot product from the bias and the mask, over the scale, and reach a weight from it in one
// step. That saves a third of a score's instructions. Arithmetic::kSplit rounds as plain float32 code does instead.
struct Encoder {
  bool split;
  float inverse_scale;

  SIDELONG_DEVICE float key(float mask) const { return split ? mask : mask * inverse_scale; }
  SIDELONG_DEVICE QueryTerms query(float2 stats, float delta) const {
    return {-kLog2e * (split ? stats.y : stats.x + stats.y), -delta, stats.x};
  }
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

// How the threads of a block copy one tensor's tile for each step, some lines in each pass.
struct Copy {
  int chunks_shift;  // a line of the tile has 2^this chunks of 16 bytes
  int lines;
  int pitch;   // in shared memory
  int passes;  // 0 for a tensor that is absent
  int pass_lines;
  int pass_pitch;
  std::int64_t line_bytes;  // in the tensor, as are the rest
  std::int64_t pass_bytes;
  std::int64_t step_bytes;
  std::int64_t row_bytes;
};

// The tensors are aligned, and gradients.out already has the gate applied.
struct Parameters {
  Problem problem;
  Gradients gradients;
  Offsets offsets;
  TermsArray<float> key_terms;
  TermsArray<QueryTerms> query_terms;
  Block block;
  Schedule schedule;
  Copy streamed[2];
  Copy bias;
  Encoder encoder;
  float scale_log2e;

  // Queries: [planes][steps][warps that own tokens][16 scores][32 lanes], zeroed. Null where the gradient of the bias
  // is not wanted, or where a plane has one sharer, which writes it.
  float* bias_sums;
  std::int64_t slab_floats;  // 0 if the slabs all add into one copy
  float* mask_sums;          // keys: [batch][rows][heads][keys]; may be null
};

// A lane's score i of a step, counted from its warp's and the step's first tokens.
SIDELONG_DEVICE int owned_token_of(int lane, int i) { return cuda::token_of(lane, cuda::side_of(i)); }
SIDELONG_DEVICE int streamed_token_of(int lane, int i) { return cuda::column_of(lane, i); }

// Instantiated in one file for each arithmetic and padded head size.
template <Arithmetic A, int Dim>
void launch_sweep(Sweep sweep, const Parameters& parameters, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm80
