// The shapes of the Ampere kernels' blocks, as pure functions, so that a test can check them without a GPU.
#pragma once

#include "ops/pair_attention/cuda/config.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair::sm80 {

enum class Arithmetic : std::uint8_t {
  kHalf,
  kBFloat16,
  kTf32,
  kSplit,  // float32, as three TF32 products
};

inline constexpr int kWarpTokens = 16;  // that a warp owns
inline constexpr int kStepTokens = 32;  // that a stage holds; a thread then has 16 scores of a row at a time
inline constexpr int kStepScores = kWarpTokens * kStepTokens;
inline constexpr int kPadding = 16;  // bytes after each token in shared memory, against bank conflicts

constexpr int token_pitch(int padded_dim, int element_bytes) { return padded_dim * element_bytes + kPadding; }

constexpr int element_bytes(Arithmetic arithmetic) { return arithmetic >= Arithmetic::kTf32 ? 4 : 2; }

// What a kernel is compiled for. More rows share a bias tile and more warps a tile of tokens, which both save traffic
// from L2; registers bound them.
struct Limits {
  int rows;
  int warps;
  int blocks;  // on a multiprocessor, which sets the registers that a thread may have: 128, 168 or 255
  bool holds;  // the owned tokens stay in registers, and are not read again for each stage
  int stages = 2;
};

// A bias that serves one row comes from memory for every score. The forward pass then has a kernel of its own, and the
// backward kernels have small blocks with more stages in flight. Only the layers that models have get these.
inline constexpr int kOneRowDim = 32;
inline constexpr int kOneRowWarps = 4;  // the most in a block of that forward kernel
constexpr bool has_one_row_form(Arithmetic arithmetic, int dim) {
  return element_bytes(arithmetic) == 2 && dim == kOneRowDim;
}

constexpr Limits limits_of(Kernel kernel, Arithmetic arithmetic, int dim, bool one_row) {
  if (one_row && kernel == Kernel::kDkv) return {1, 4, 4, true, 3};
  if (one_row) return {1, 2, 8, true, 3};
  const int operands = (kernel == Kernel::kForward ? 1 : 2) * dim * element_bytes(arithmetic) / 8;
  const int sums = (kernel == Kernel::kDkv ? 2 : 1) * dim / 2;
  const int each = operands + sums;  // registers for a row
  const bool split = arithmetic == Arithmetic::kSplit;
  const int room = kernel == Kernel::kForward ? 64 : split ? 96 : 128;
  const int rows = std::clamp(room / each, 1, kernel == Kernel::kDq && !split ? 4 : 2);
  if (kernel == Kernel::kForward && element_bytes(arithmetic) == 2 && rows * each <= 48) return {rows, 8, 2, true};
  return {rows, 4, rows * each <= (split ? 0 : 64) ? 3 : 2, each <= (split ? 96 : 128)};
}

// A stage:  [rows][2 tensors] tiles | [rows] addends | the bias, [queries][keys]
struct Block {
  bool one_row;
  int rows;
  int warps;
  int stages;
  int addends_at;
  int bias_at;
  int bias_pitch;
  int stage_bytes;

  constexpr int tokens() const { return warps * kWarpTokens; }
  constexpr int shared_bytes() const { return stages * stage_bytes; }
};

constexpr int addends_bytes(Kernel kernel) { return kStepTokens * (kernel == Kernel::kDkv ? 16 : 4); }

inline Arithmetic arithmetic_of(const Problem& p) {
  if (p.q.type == DataType::kFloat32) return p.allow_tf32 ? Arithmetic::kTf32 : Arithmetic::kSplit;
  return p.q.type == DataType::kFloat16 ? Arithmetic::kHalf : Arithmetic::kBFloat16;
}

inline bool takes_one_row_form(const Problem& p) {
  return p.rows == 1 && has_one_row_form(arithmetic_of(p), padded_dim(p.dim));
}

inline Block block_of(Kernel kernel, const Problem& p) {
  const int dim = padded_dim(p.dim);
  const bool owns_keys = kernel == Kernel::kDkv;
  Block block{};
  block.one_row = kernel != Kernel::kForward && takes_one_row_form(p);
  const Limits limits = limits_of(kernel, arithmetic_of(p), dim, block.one_row);
  block.stages = limits.stages;
  block.rows = static_cast<int>(std::clamp<std::int64_t>(p.rows, 1, limits.rows));
  block.warps = limits.warps;
  block.addends_at = block.rows * 2 * kStepTokens * token_pitch(dim, size_of(p.q.type));
  block.stage_bytes = block.bias_at = block.addends_at + block.rows * addends_bytes(kernel);
  if (!p.pair_bias) return block;
  const int size = size_of(p.pair_bias.type);
  block.bias_pitch = owns_keys ? block.tokens() * size + kPadding : kStepTokens * size + kPadding * size / 2;
  block.stage_bytes += block.bias_pitch * (owns_keys ? kStepTokens : block.tokens());
  return block;
}

}  // namespace sidelong::pair::sm80
