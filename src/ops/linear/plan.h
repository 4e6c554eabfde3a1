// The plan of sidelong/linear.h.
#pragma once

#include <array>

#include "core/strided.h"
#include "ops/target.h"

namespace sidelong::linear {

// A work tile is some tokens (rows of x) by this many features (rows of the weight).
inline constexpr int kTileFeatures = 128;
// The tokens that the kernel is compiled for. There are so many so that some tiling fills its last wave of blocks.
inline constexpr std::array kTileTokens = {16, 24, 40, 56, 64, 80, 96, 112, 128};

struct Problem {
  Strided<2> x, weight, out;
  const float* bias;  // or null
};

struct Plan {
  Problem problem;
  int tile_tokens = 0;
  int token_tiles = 0;
  std::int64_t tiles = 0;  // tile t has the tokens of t % token_tiles, so that the blocks of a wave share weights
  Family family = Family::kSm90;
  WorkspaceLayout workspace{};  // always empty
};

Plan plan(const Problem& problem, const Hardware& hardware);
KernelNames kernels_of(const Plan& plan);
void run_plan(const Plan& plan, const Scratch& scratch, const Target& target);
void launch(const Plan& plan, const cuda::Queue& queue);

}  // namespace sidelong::linear
