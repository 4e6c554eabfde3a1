// The Hopper family's plan of a pass.
#pragma once

#include <vector>

#include "ops/pair_attention/cuda/frame.h"
#include "ops/pair_attention/sm90/layout.h"
#include "ops/pair_attention/sm90/schedule.h"

namespace sidelong::pair::sm90 {

// The bias as [planes][streamed tiles][owned tiles][4096], each tile in the order of a warpgroup's registers.
// It keeps the caller's width, being half of the kernels' traffic from L2. A float32 tile is multiplied by
// log2(e); in a 16-bit one, a thread's word i holds its elements i and i + 16.
struct PackedBias {
  std::byte* data = nullptr;
  int tile_bytes = 0;  // 0 when there is no bias
};

struct KernelPlan {
  Kernel kernel;
  PackedBias bias{};
  Schedule schedule{};
  unsigned blocks = 0;
  int owned_tiles = 0;
  int streamed_tiles = 0;

  // dQ. For repeatable gradients the bias's gradient has several copies, called slabs, and one block alone adds to each
  // tile of each.
  int slabs = 0;                // 0 if all blocks add to one copy
  unsigned slab_blocks = 0;     // how many blocks share a copy
  std::int64_t slab_tiles = 0;  // in a copy

  bool finds_delta = false;  // dQ: it writes the queries' addends, in place of the preprocess kernel
  bool follows_dq = false;   // dK/dV: it starts once the dQ kernel has written any addends, and waits for nothing else

  bool has_wide_bias() const { return bias.tile_bytes != kTileScores * 2; }  // or none, which reads as float32 zeros
};

struct Buffers {
  Offsets offsets{};
  AddendsArray<Addends> keys{};  // in both arrays, the rows are padded to whole work tiles
  AddendsArray<Addends> queries{};
  TileRange* ranges = nullptr;         // [batch][keys.rows]
  std::uint8_t* redo_marks = nullptr;  // forward: [work tiles][rows][32]
  float* bias_sums = nullptr;          // the bias's gradient: copies of the dQ kernel's PackedBias, in float32
};

struct Plan {
  Frame frame;
  Buffers buffers{};
  std::vector<KernelPlan> kernels{};
  int bias_copies = 0;
};

Plan plan(const Pass& pass, const Hardware& hardware, WorkspaceLayout& workspace);
KernelNames kernels_of(const Plan& plan);
void locate(Plan& plan, const Scratch& scratch);
void run(const Plan& plan, const cuda::Queue& queue);

}  // namespace sidelong::pair::sm90
