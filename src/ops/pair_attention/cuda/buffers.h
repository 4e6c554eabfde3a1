// What the GPU kernels of one pass hand to each other in the workspace.
#pragma once

#include "core/workspace.h"
#include "cuda/grid.h"
#include "ops/pair_attention/problem.h"

namespace sidelong::pair {

using cuda::kTileTokens;

inline int tiles_of(std::int64_t tokens) { return static_cast<int>(ceil_div(tokens, kTileTokens)); }

struct Query {
  int batch;
  int row;
  int head;
  int index;

  // Of `token` in a tensor of this query's head.
  template <class T>
  SIDELONG_HOST_DEVICE T* find(const Tensor& tensor, int token) const {
    return tensor.at<T>(batch, row, head, token);
  }
};

// What is taken from each line of the bias, as [planes][queries], and from each row of the mask, as [batch][rows].
struct Offsets {
  float* bias = nullptr;
  float* mask = nullptr;

  static Offsets reserve(WorkspaceLayout& workspace, const Problem& p) {
    return {workspace.reserve<float>(p.bias_planes() * p.queries), workspace.reserve<float>(p.batch * p.rows)};
  }

  // The sum of a query's two.
  SIDELONG_HOST_DEVICE float operator()(const Problem& p, int batch, int row, int head, int query) const {
    return (p.pair_bias ? bias[p.bias_plane(batch, head) * p.queries + query] : 0) + mask[batch * p.rows + row];
  }
};

// The addends (addends.cuh) of one side, as [batch][heads][tiles][rows][64]; keys have one head. Tokens and rows are
// padded with keys that are hidden and queries that add nothing.
template <class Addends>
struct AddendsArray {
  Addends* data = nullptr;
  int heads = 0;
  int tiles = 0;
  int rows = 0;

  static AddendsArray reserve(WorkspaceLayout& workspace, std::int64_t batch, std::int64_t rows, std::int64_t heads,
                              std::int64_t tokens) {
    return {workspace.reserve<Addends>(batch * rows * heads * tiles_of(tokens) * kTileTokens), static_cast<int>(heads),
            tiles_of(tokens), static_cast<int>(rows)};
  }

  SIDELONG_HOST_DEVICE Addends* tile(int batch, int head, int index, int row) const {
    const std::int64_t plane = std::int64_t{batch} * heads + (heads > 1 ? head : 0);
    return data + ((plane * tiles + index) * rows + row) * kTileTokens;
  }
};

// Of a row's tiles of keys: all the keys that are not hidden lie from `first` up to `end`, and the mask is zero before
// `first_masked`. Keys past the end count as masked only if there is no packed bias to hide them.
struct alignas(16) TileRange {
  int first;
  int end;
  int first_masked;
  int few;  // whether the mask leaves some keys, but fewer than kFewKeys

  static constexpr int kFewKeys = 16;
};

}  // namespace sidelong::pair
