// What the CPU's two passes share. Both work in float32 on a block of queries, which lie along the vector
// lanes, against a chunk of keys. A softmax then needs no work across lanes.
#pragma once

#include <algorithm>

#include "common/arena.h"
#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "pair_attention/problem.h"

namespace sidelong::pair::SIDELONG_LEVEL {

using namespace cpu::SIDELONG_LEVEL;  // NOLINT(google-build-using-namespace)

inline constexpr int kWidth = 2;  // vectors of queries
inline constexpr int kBlock = kWidth * kLanes;
// Keys. A multiple of every level's kBlockRows, whose scores and their gradients fit in L1 together.
inline constexpr int kChunk = 96;

inline std::int64_t blocks_of(const Problem& p) { return ceil_div(p.queries, kBlock); }
inline int padded_dim(const Problem& p) { return round_up(p.dim, kLanes); }

// The bias less its offsets, as [planes][blocks][keys][kBlock]. With no bias, one chunk of zeros serves all.
class PackedBias {
 public:
  PackedBias(const Problem& problem, Arena& arena)
      : p_(problem),
        values_(arena.take<float>(p_.pair_bias ? p_.bias_planes() * plane_size() : kChunk * kBlock)),
        offsets_(arena.take<float>(p_.bias_planes() * p_.queries)) {}

  std::int64_t plane_size() const { return blocks_of(p_) * p_.keys * kBlock; }

  const float* chunk(std::int64_t plane, std::int64_t block, std::int64_t key) const {
    return p_.pair_bias ? values_ + plane * plane_size() + (block * p_.keys + key) * kBlock : values_;
  }

  float offset(std::int64_t plane, std::int64_t query) const {
    return p_.pair_bias ? offsets_[plane * p_.queries + query] : 0;
  }

  // The lines of one block, in the bias or in a tensor shaped like it.
  Window lines(const Strided& tensor, std::int64_t plane, std::int64_t block) const {
    return {tensor, tensor.offset(plane / p_.bias_heads(), 0, plane % p_.bias_heads(), block * kBlock),
            std::min<std::int64_t>(kBlock, p_.queries - block * kBlock), p_.keys};
  }

  void pack(const Context& context) const {
    if (!p_.pair_bias) std::fill_n(values_, kChunk * kBlock, 0.0F);
    cpu::for_each_task(context, p_.bias_planes() * blocks_of(p_), [this](std::int64_t task, int /*worker*/) {
      pack_block(task / blocks_of(p_), task % blocks_of(p_), values_ + task * p_.keys * kBlock);
    });
  }

 private:
  void pack_block(std::int64_t plane, std::int64_t block, float* to) const {
    const Window from = lines(p_.pair_bias, plane, block);
    if (from.rows < kBlock) std::fill_n(to, p_.keys * kBlock, 0.0F);
    for_each_element(from, [=](auto element, std::int64_t query, std::int64_t key) {
      to[key * kBlock + query] = cpu::widen(element);
    });
    for (int first = 0; first < from.rows; first += kLanes) {
      Vector offsets = splat(-kInfinity);
      for (std::int64_t key = 0; key < p_.keys; ++key) offsets = max(load(to + key * kBlock + first), offsets);
      for (int lane = 0; lane < kLanes; ++lane) {
        offsets[lane] = bias_offset(offsets[lane]);
        if (first + lane < from.rows) offsets_[plane * p_.queries + block * kBlock + first + lane] = offsets[lane];
      }
      for (float* at = to + first; at < to + p_.keys * kBlock; at += kBlock) store(at, load(at) - offsets);
    }
  }

  const Problem& p_;
  float* values_;
  float* offsets_;
};

// One worker's view of one head of one row: its keys, values and mask in float32, and a block of its queries.
class Head {
 public:
  Head(const Problem& problem, const PackedBias& bias, Arena& arena)
      : p_(problem),
        bias_(bias),
        dim_(padded_dim(problem)),
        keys_(arena.take<float>(p_.keys * dim_)),
        values_(arena.take<float>(p_.keys * dim_)),
        mask_(arena.take<float>(p_.keys)),
        queries_(take_block(arena)),
        queries_across_(take_block(arena)) {}

  // Room for a block of tokens, as [kBlock][dim] or, "across", as [dim][kBlock].
  float* take_block(Arena& arena) const { return arena.take<float>(std::int64_t{kBlock} * dim_); }

  void load_head(std::int64_t batch, std::int64_t row, std::int64_t head) {
    batch_ = batch;
    row_ = row;
    head_ = head;
    read_padded(all_keys(p_.k), keys_, p_.keys);
    read_padded(all_keys(p_.v), values_, p_.keys);
    load_mask();
  }

  void load_block(std::int64_t block) {
    block_ = block;
    read_block(p_.q, queries_);
    transpose(queries_, queries_across_, kBlock, dim_);
  }

  int dim() const { return dim_; }
  int query_count() const { return static_cast<int>(std::min<std::int64_t>(kBlock, p_.queries - block_ * kBlock)); }
  std::int64_t plane() const { return p_.bias_plane(batch_, head_); }
  const float* queries() const { return queries_; }
  const float* keys(std::int64_t first) const { return keys_ + first * dim_; }
  const float* values(std::int64_t first) const { return values_ + first * dim_; }

  // What a query's stats lack of its log-sum-exp.
  double offset(int query) const { return double{mask_offset_} + bias_.offset(plane(), block_ * kBlock + query); }

  Window all_keys(const Strided& tensor) const { return {tensor, tensor.offset(batch_, row_, head_), p_.keys, p_.dim}; }
  Window block_of(const Strided& tensor) const {
    return {tensor, tensor.offset(batch_, row_, head_, block_ * kBlock), query_count(), p_.dim};
  }
  float* of_query(const Strided& tensor, int query) const {
    return tensor.at<float>(batch_, row_, head_, block_ * kBlock + query);
  }
  void read_block(const Strided& tensor, float* to) const { read_padded(block_of(tensor), to, kBlock); }

  // Writes the logits of `count` keys as [count][kBlock]. Both passes use this one copy of the code, so that
  // they get the same bits.
  [[gnu::noinline]] void write_logits(std::int64_t first, int count, float* logits) const {
    const float* bias = bias_.chunk(plane(), block_, first);
    const float* mask = mask_ + first;
    const float scale = p_.scale;
    multiply<kWidth>({keys(first), dim_, 1}, {queries_across_, kBlock}, p_.dim, count, [=](int key, int v, Vector dot) {
      const int at = key * kBlock + v * kLanes;
      store(logits + at, dot * scale + (load(bias + at) + mask[key]));
    });
  }

 private:
  void read_padded(const Window& from, float* to, std::int64_t tokens) const {
    if (from.rows < tokens || p_.dim < dim_) std::fill_n(to, tokens * dim_, 0.0F);
    read(from, to, dim_);
  }

  void load_mask() {
    const Strided& mask = p_.key_mask;
    mask_offset_ = 0;
    if (!mask) {
      std::fill_n(mask_, p_.keys, 0.0F);
    } else if (mask.type == DataType::kBool) {
      for (std::int64_t key = 0; key < p_.keys; ++key) {
        mask_[key] = *mask.at<std::uint8_t>(batch_, row_, 0, 0, key) != 0 ? 0 : -kInfinity;
      }
    } else {
      read({mask, mask.offset(batch_, row_, 0), 1, p_.keys}, mask_, 0);
      mask_offset_ = mask_offset(*std::max_element(mask_, mask_ + p_.keys));
      for (std::int64_t key = 0; key < p_.keys; ++key) mask_[key] -= mask_offset_;
    }
  }

  const Problem& p_;
  const PackedBias& bias_;
  int dim_;
  float* keys_;
  float* values_;
  float* mask_;
  float* queries_;
  float* queries_across_;
  std::int64_t batch_ = 0;
  std::int64_t row_ = 0;
  std::int64_t head_ = 0;
  std::int64_t block_ = 0;
  float mask_offset_ = 0;
};

}  // namespace sidelong::pair::SIDELONG_LEVEL
