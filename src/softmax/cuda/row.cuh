// How a team divides a row, in both passes.
//
// The row's body is the run of slots that are aligned in the tensor being written, and the up to seven keys on
// either side of it are edges, one to a thread. The slots that a thread holds in registers at once are a chunk.
//
// Each kernel has two forms. The Direct one reads a row once: it needs the row to fit in one chunk a thread, and
// the tensors to be aligned alike. The other takes any strides and any length, and reads every chunk but the last
// a second time when the row's sum is known.
#pragma once

#include "cuda/slots.cuh"
#include "cuda/team.cuh"
#include "softmax/problem.h"

namespace sidelong::masked {

using cuda::Access, cuda::kSlot, cuda::Slot, cuda::Team, cuda::Values;

// 32 values leave room for the rest in 64 registers, and keep 64 KB a multiprocessor in flight.
template <bool Direct>
inline constexpr int kSlots = Direct ? 4 : 2;
inline constexpr int kEdges = 2;

class Row {
 public:
  SIDELONG_DEVICE Row(const Problem& p, const Rows& written, unsigned element_size, bool direct)
      : exists_(Team::index() < p.rows), index_(exists_ ? Team::index() : 0), visible_(p.visible(index_)) {
    const int keys = exists_ ? p.keys : 0;
    const auto address = reinterpret_cast<std::uintptr_t>(written.data) +
                         (direct ? index_ * written.outer_stride : written.offset(index_)) * element_size;
    body_first_ = min(keys, static_cast<int>(-address % 16 / element_size));
    body_end_ = body_first_ + (keys - body_first_) / kSlot * kSlot;
    keys_ = keys;
  }

  SIDELONG_DEVICE std::int64_t index() const { return index_; }
  SIDELONG_DEVICE bool is_leader() const { return exists_ && Team::rank() == 0; }

  // A chunk is named by the key of this thread's first slot in it.
  SIDELONG_DEVICE int first_chunk() const { return body_first_ + Team::rank() * kSlot; }
  SIDELONG_DEVICE static int chunk_step() { return kSlots<false> * Team::size() * kSlot; }
  SIDELONG_DEVICE static int slot_key(int chunk, int slot) { return chunk + slot * Team::size() * kSlot; }

  SIDELONG_DEVICE bool has_slot(int key) const { return key < body_end_; }
  SIDELONG_DEVICE bool sees_some(int key) const {
    return has_slot(key) && key < visible_.end && key + kSlot > visible_.first;
  }
  SIDELONG_DEVICE bool sees_all(int key) const { return key >= visible_.first && key + kSlot <= visible_.end; }
  // Bit i is for key + i, in a slot of which some keys are visible.
  SIDELONG_DEVICE unsigned visible_bits(int key) const {
    return ~0U << max(visible_.first - key, 0) & ~(~0U << min(visible_.end - key, kSlot));
  }
  SIDELONG_DEVICE bool sees(int key) const { return key >= visible_.first && key < visible_.end; }

  SIDELONG_DEVICE bool has_edges() const { return body_end_ - body_first_ != keys_; }
  // This thread's key in an edge, or -1.
  SIDELONG_DEVICE int edge_key(int edge) const {
    const int key = Team::rank() + (edge == 0 ? 0 : body_end_);
    return key < (edge == 0 ? body_first_ : keys_) ? key : -1;
  }

 private:
  bool exists_;
  std::int64_t index_;
  Visible visible_;
  int body_first_;
  int body_end_;
  int keys_;
};

template <class T, bool Direct>
using Keys = cuda::TypedLine<T, Direct ? Access::kAligned : Access::kAny>;

// The 16-bit types can bear an error of float32's last place at 1, and so the short formula.
template <class T>
SIDELONG_DEVICE float tanh_for(float x) {
  if constexpr (std::is_same_v<T, float>) return tanhf(x);
  return 1 - 2 * cuda::fast_reciprocal(cuda::fast_exp(2 * x) + 1);
}

inline bool has_edges(const Problem& p, const Rows& written) {
  return p.keys % kSlot != 0 || !cuda::is_aligned(written);
}

// The device is asked only about rows that need more than one block.
inline int largest_cluster_for(const Problem& p, Kernel kernel, const cuda::Queue& queue) {
  const bool long_rows = p.keys / kSlot > kSlots<true> * cuda::kMaxTeamThreads;
  return kernel == Kernel::kSm90 && long_rows ? cuda::largest_cluster(queue) : 1;
}

// A team has at least kSlot threads: one for each key of an edge, and enough to move 128 adjacent bytes.
inline cuda::Grid softmax_grid(const Problem& p, int largest_cluster) {
  const int threads = std::max(kSlot, ceil_div(p.keys / kSlot, kSlots<true>));
  return cuda::team_grid(p.rows, threads, std::min(largest_cluster, cuda::kMaxClusterBlocks));
}

inline bool fits_one_chunk(const Problem& p, const cuda::Grid& grid) {
  return p.keys / kSlot <= kSlots<true> * grid.threads * grid.blocks_y;
}

}  // namespace sidelong::masked
