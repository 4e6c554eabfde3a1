// The shape of a launch, and the sizes of the groups that threads work in. Plans include this, so it is plain C++.
#pragma once

#include <cstdint>

namespace sidelong::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kGroupThreads = 4 * kWarpSize;  // a warpgroup
inline constexpr int kTileTokens = 64;               // that a warpgroup's registers hold; see fragment.cuh

struct Grid {
  std::int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int threads_y = 1;
  int blocks_y = 1;
  bool clustered = false;  // the blocks along y are a cluster
  bool dependent = false;  // it may start before the previous kernel ends; see arch/dependent_launch.cuh
};

}  // namespace sidelong::cuda
