// Pair attention's passes as the planners receive them. Planning reads no element, so the tensors need no memory.
#pragma once

#include "ops/pair_attention/plan.h"
#include "support.h"

namespace sidelong::pair {

struct Sizes {
  std::int64_t batch = 2;
  std::int64_t rows = 4;
  std::int64_t heads = 4;
  std::int64_t queries = 4;
  std::int64_t keys = 4;
  int dim = 32;
};

inline Tensor contiguous(DataType type, std::int64_t batch, std::int64_t rows, std::int64_t heads, std::int64_t tokens,
                         std::int64_t width) {
  alignas(256) static std::byte somewhere;
  return {&somewhere,
          type,
          {batch, rows, heads, tokens, width},
          {rows * heads * tokens * width, heads * tokens * width, tokens * width, width, 1}};
}

// With a bias of the same type for each batch and head.
inline Problem problem(DataType type, const Sizes& sizes) {
  const auto [batch, rows, heads, queries, keys, dim] = sizes;
  Problem p;
  p.batch = batch, p.rows = rows, p.heads = heads, p.queries = queries, p.keys = keys, p.dim = dim;
  p.q = p.out = contiguous(type, batch, rows, heads, queries, dim);
  p.k = p.v = contiguous(type, batch, rows, heads, keys, dim);
  p.pair_bias = contiguous(type, batch, 1, heads, queries, keys);
  return p;
}

inline Pass backward_of(const Problem& p) {
  Gradients g;
  g.out = p.out, g.q = p.q, g.k = p.k, g.v = p.v, g.pair_bias = p.pair_bias;
  return {p, g, true};
}

}  // namespace sidelong::pair
