// How the fused kernels get their weights: as a stream of blocks, in the order in which a tile of pairs meets them.
//
// A unit is 32 channels, and a group is two units. A block maps one group of inputs to two units of outputs, which need
// not be adjacent: a value's unit and its gate's then come out of one product. Each call packs its blocks exactly as
// they will lie in shared memory, so that loading one is a plain copy.
#pragma once

#include <vector>

#include "ops/pair_layers/problem.h"

namespace sidelong::layers {

inline constexpr int kUnit = 32;
inline constexpr int kGroup = 2 * kUnit;
inline constexpr int kBlockBytes = kGroup * kGroup * 2;
inline constexpr int kMostBlocks = 512;  // of a pass, so that their list fits among a kernel's parameters

// Where a block comes from, in units.
struct BlockSource {
  bool from_output_stack : 1;
  bool is_transposed : 1;  // the inputs are the stack's rows, as in a backward pass
  std::uint8_t outputs[2];
  std::uint8_t first_input;
};

struct Blocks {
  std::byte* data = nullptr;
  int count = 0;

  Blocks part(int first, int blocks) const { return {data + first * kBlockBytes, blocks}; }
};

// The blocks of a pass: those of the kernel that reads the input stack first, then those of the tail, if there is one.
struct BlockOrder {
  std::vector<BlockSource> sources;
  int in_front = 0;
};

// Each kernel of fused/ must take its blocks in exactly this order.
BlockOrder order_blocks(const Problem& problem);

// Writes the blocks from the stacks' folded weights.
struct Pack {
  static constexpr std::string_view kName = "pack_weights";
  Matrix input, output;
  Blocks packed;
  BlockSource sources[kMostBlocks];
};

}  // namespace sidelong::layers
