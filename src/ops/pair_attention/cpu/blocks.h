// What the CPU's two passes share. Both work in float32 on a block of queries, which lie along the vector
// lanes, against a chunk of keys. A softmax then needs no work across lanes.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <span>

#include "cpu/matrix.h"
#include "cpu/parallel.h"
#include "cpu/prefetch.h"
#include "cpu/quick_exp.h"
#include "ops/pair_attention/cpu/plan.h"

namespace sidelong::pair::SIDELONG_LEVEL {

using namespace cpu::SIDELONG_LEVEL;  // NOLINT(google-build-using-namespace)

template <int Width>
inline constexpr int kChunk = chunk_keys(Width);

// Calls run.operator()<plan.width>().
template <class Run>
void with_width(const CpuPlan& plan, const Run& run) {
  if constexpr (kVectorRegisters >= 32) {
    if (plan.width == 4) return run.template operator()<4>();
  }
  run.template operator()<2>();
}

template <int Width>
std::int64_t blocks_of(const Problem& p) {
  return ceil_div(p.queries, Width * kLanes);
}

inline int padded_dim(const Problem& p) { return round_up(p.dim, kLanes); }

// The bias less its offsets, as [planes][blocks][keys][kBlock]. With no bias, one key's zeros serve all.
template <int Width>
class PackedBias {
  static constexpr int kBlock = Width * kLanes;

 public:
  explicit PackedBias(const CpuPlan& plan) : p_(plan.problem), values_(plan.packed_bias), offsets_(plan.bias_offsets) {}

  std::int64_t plane_size() const { return blocks_of<Width>(p_) * p_.keys * kBlock; }

  std::int64_t key_step() const { return p_.pair_bias ? kBlock : 0; }

  const float* block(std::int64_t plane, std::int64_t block) const {
    return values_ + (plane * blocks_of<Width>(p_) + block) * p_.keys * key_step();
  }

  float offset(std::int64_t plane, std::int64_t query) const {
    return p_.pair_bias ? offsets_[plane * p_.queries + query] : 0;
  }

  // The lines of one block, in the bias or in a tensor shaped like it.
  Window lines(const Tensor& tensor, std::int64_t plane, std::int64_t block) const {
    return {tensor, tensor.offset(plane / p_.bias_heads(), 0, plane % p_.bias_heads(), block * kBlock),
            std::min<std::int64_t>(kBlock, p_.queries - block * kBlock), p_.keys};
  }

  void pack(const Context& context) const {
    if (!p_.pair_bias) std::fill_n(values_, kBlock, 0.0F);
    cpu::for_each_task(context, p_.bias_planes() * blocks_of<Width>(p_), [this](std::int64_t task, int /*worker*/) {
      pack_block(task / blocks_of<Width>(p_), task % blocks_of<Width>(p_), values_ + task * p_.keys * kBlock);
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

// One head of one row.
struct Place {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t head;
};

// One worker's view of one head of one row: its visible keys with their values and mask, in float32, and a block of
// its queries. Keys that the mask hides are left out, and cost nothing.
template <int Width>
class Head {
  static constexpr int kBlock = Width * kLanes;

 public:
  Head(const Problem& problem, const PackedBias<Width>& bias, const WorkerMemory& memory)
      : p_(problem),
        bias_(bias),
        dim_(padded_dim(problem)),
        key_copy_(memory.key_copy),
        value_copy_(memory.value_copy),
        mask_(memory.mask),
        positions_(memory.positions),
        chunks_(memory.chunks),
        query_copy_(memory.query_copy),
        queries_across_(memory.queries_across) {}

  void load_head(const Place& place) {
    batch_ = place.batch;
    row_ = place.row;
    head_ = place.head;
    load_mask();
    drop_hidden_keys();
    keys_ = find_visible(p_.k, key_copy_);
    values_ = find_visible(p_.v, value_copy_);
  }

  // Has these tensors' part at `place` brought to the cache while the products run.
  void expect(const Place& place, std::initializer_list<const Tensor*> tensors) {
    prefetcher_.clear();
    for (const Tensor* tensor : tensors) prefetcher_.add(*tensor, tensor->offset(place.batch, place.row, place.head));
  }

  void load_block(std::int64_t block) {
    block_ = block;
    queries_ = block_in_place(p_.q);
    if (queries_ == nullptr) read_block(p_.q, query_copy_), queries_ = query_copy_;
    transpose(queries_, queries_across_, kBlock, dim_);
  }

  int dim() const { return dim_; }
  int query_count() const { return static_cast<int>(std::min<std::int64_t>(kBlock, p_.queries - block_ * kBlock)); }
  std::int64_t plane() const { return p_.bias_plane(batch_, head_); }
  const float* queries() const { return queries_; }
  const float* keys(std::int64_t first) const { return keys_ + first * dim_; }
  const float* values(std::int64_t first) const { return values_ + first * dim_; }
  std::span<const Chunk> chunks() const { return {chunks_, chunk_count_}; }
  const int* positions(std::int64_t first) const { return positions_ + first; }  // among all keys

  // What a query's stats lack of its log-sum-exp.
  double offset(int query) const { return double{mask_offset_} + bias_.offset(plane(), block_ * kBlock + query); }

  Window all_keys(const Tensor& tensor) const { return {tensor, tensor.offset(batch_, row_, head_), p_.keys, p_.dim}; }
  Window block_of(const Tensor& tensor) const {
    return {tensor, tensor.offset(batch_, row_, head_, block_ * kBlock), query_count(), p_.dim};
  }
  float* of_query(const Tensor& tensor, int query) const {
    return tensor.at<float>(batch_, row_, head_, block_ * kBlock + query);
  }
  // The block where it lies, or null unless that is as [kBlock][dim] in float32.
  float* block_in_place(const Tensor& tensor) const {
    return query_count() == kBlock && is_dense(tensor) ? of_query(tensor, 0) : nullptr;
  }
  void read_block(const Tensor& tensor, float* to) const {
    if (query_count() < kBlock || p_.dim < dim_) std::fill_n(to, kBlock * dim_, 0.0F);
    read(block_of(tensor), to, dim_);
  }

  // Moves each visible key's line of [keys][dim] to the key's position, and gives the hidden keys zeros.
  void restore_hidden_keys(float* tokens) const {
    for (std::int64_t key = p_.keys - 1, visible = visible_ - 1; key > visible; --key) {
      const bool hidden = visible < 0 || positions_[visible] != key;
      for (int c = 0; c < dim_; c += kLanes) {
        store(tokens + key * dim_ + c, hidden ? Vector{} : load(tokens + visible * dim_ + c));
      }
      if (!hidden) --visible;
    }
  }

  // Calls finish(key, its products with a block that lies across) for `count` keys or values.
  template <class Finish, class Needs>
  [[gnu::always_inline]] void multiply_tokens(const float* tokens, int count, const float* across, const Finish& finish,
                                              const Needs& needs) {
    multiply<Width>({tokens, dim_, 1}, {across, kBlock}, p_.dim, count, &prefetcher_, finish, needs);
  }

  // Sums `count` keys or values, weighted by [count][kBlock] factors, into a block that lies across. Calls
  // finish(offset in that block, v, vector).
  template <class Finish>
  [[gnu::always_inline]] void sum_tokens(const float* tokens, int count, const float* factors, const Finish& finish) {
    multiply<Width>({tokens, 1, dim_}, {factors, kBlock}, count, p_.dim, &prefetcher_,
                    [&](int channel, const Vector* sums) {
                      for (int v = 0; v < Width; ++v) finish(channel * kBlock + v * kLanes, v, sums[v]);
                    });
  }

  // Calls finish(key, v, logits) over a chunk. Both passes use this, so that they get the same bits.
  template <class Finish>
  [[gnu::always_inline]] void for_each_logit(const Chunk& chunk, const Finish& finish) {
    const float* bias = bias_.block(plane(), block_);
    const std::int64_t step = bias_.key_step();
    const float* mask = mask_ + chunk.first;
    const int* position = positions(chunk.first);
    const float scale = p_.scale;
    const auto bias_of = [=](int key) { return bias + position[key] * step; };
    const auto add_terms = [=](int key, const Vector* dots) {
      const float* line = bias_of(key);
      const float added = mask[key];
      for (int v = 0; v < Width; ++v) finish(key, v, dots[v] * scale + (load(line + v * kLanes) + added));
    };
    multiply_tokens(keys(chunk.first), chunk.count, queries_across_, add_terms, bias_of);
  }

 private:
  void load_mask() {
    const Tensor& mask = p_.key_mask;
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

  // A chunk is what remains of kChunk keys, so sums round as they do under a mask that is merely very low.
  void drop_hidden_keys() {
    std::int64_t visible = 0;
    chunk_count_ = 0;
    for (std::int64_t start = 0; start < p_.keys; start += kChunk<Width>) {
      const std::int64_t first = visible;
      for (std::int64_t key = start; key < std::min(start + kChunk<Width>, p_.keys); ++key) {
        positions_[visible] = static_cast<int>(key);
        mask_[visible] = mask_[key];
        visible += mask_[key] != -kInfinity ? 1 : 0;
      }
      if (visible > first) chunks_[chunk_count_++] = {first, static_cast<int>(visible - first)};
    }
    visible_ = visible;
  }

  bool is_dense(const Tensor& tensor) const {
    return tensor.type == DataType::kFloat32 && p_.dim == dim_ && tensor.stride[4] == 1 && tensor.stride[3] == dim_;
  }

  // In the tensor itself, or else in a copy at `to`.
  const float* find_visible(const Tensor& tensor, float* to) const {
    if (visible_ == p_.keys && is_dense(tensor)) return tensor.at<float>(batch_, row_, head_);
    Window window = all_keys(tensor);
    window.rows = visible_;
    for_each_element(
        window,
        [to, dim = dim_](auto element, std::int64_t key, std::int64_t c) { to[key * dim + c] = cpu::widen(element); },
        [positions = positions_](std::int64_t key) { return positions[key]; });
    return to;
  }

  const Problem& p_;
  const PackedBias<Width>& bias_;
  int dim_;
  float* key_copy_;
  float* value_copy_;
  float* mask_;
  int* positions_;
  Chunk* chunks_;
  float* query_copy_;
  float* queries_across_;
  const float* keys_ = nullptr;
  const float* values_ = nullptr;
  const float* queries_ = nullptr;
  std::int64_t batch_ = 0;
  std::int64_t row_ = 0;
  std::int64_t head_ = 0;
  std::int64_t block_ = 0;
  std::int64_t visible_ = 0;
  std::size_t chunk_count_ = 0;
  float mask_offset_ = 0;
  Prefetcher prefetcher_;
};

}  // namespace sidelong::pair::SIDELONG_LEVEL
