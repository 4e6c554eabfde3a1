// How a team divides a row, in both passes.
//
// The row's body is the run of octets that are aligned in the tensor being written, and the up to seven keys on
// either side of it are edges, one to a thread. The octets that a thread holds in registers at once are a chunk.
//
// Each kernel has two forms. The Direct one reads a row once: it needs the row to fit in one chunk a thread, and
// the tensors to be aligned alike. The other takes any strides and any length, and reads every chunk but the last
// a second time when the row's sum is known.
#pragma once

#include "cuda/rows/row_views.cuh"
#include "cuda/rows/team.cuh"
#include "ops/softmax/plan.h"

namespace sidelong::masked {

using cuda::Access, cuda::kOctet, cuda::Octet, cuda::Team, cuda::Values;

inline constexpr int kEdges = 2;

class Row {
 public:
  SIDELONG_DEVICE Row(const Problem& p, const Rows& written, unsigned element_size, bool direct)
      : exists_(Team::index() < p.rows), index_(exists_ ? Team::index() : 0), visible_(p.visible(index_)) {
    const int keys = exists_ ? p.keys : 0;
    const auto address = reinterpret_cast<std::uintptr_t>(written.data) +
                         (direct ? index_ * written.outer_stride : written.offset(index_)) * element_size;
    body_first_ = min(keys, static_cast<int>(-address % 16 / element_size));
    body_end_ = body_first_ + (keys - body_first_) / kOctet * kOctet;
    keys_ = keys;
  }

  SIDELONG_DEVICE std::int64_t index() const { return index_; }
  SIDELONG_DEVICE bool is_leader() const { return exists_ && Team::rank() == 0; }

  // A chunk is named by the key of this thread's first octet in it.
  SIDELONG_DEVICE int first_chunk() const { return body_first_ + Team::rank() * kOctet; }
  SIDELONG_DEVICE static int chunk_step() { return kOctets<false> * Team::size() * kOctet; }
  SIDELONG_DEVICE static int octet_key(int chunk, int octet) { return chunk + octet * Team::size() * kOctet; }

  SIDELONG_DEVICE bool has_octet(int key) const { return key < body_end_; }
  SIDELONG_DEVICE bool sees_some(int key) const {
    return has_octet(key) && key < visible_.end && key + kOctet > visible_.first;
  }
  SIDELONG_DEVICE bool sees_all(int key) const { return key >= visible_.first && key + kOctet <= visible_.end; }
  // Bit i is for key + i, in an octet of which some keys are visible.
  SIDELONG_DEVICE unsigned visible_bits(int key) const {
    return ~0U << max(visible_.first - key, 0) & ~(~0U << min(visible_.end - key, kOctet));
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
using Keys = cuda::TypedRow<T, Direct ? Access::kAligned : Access::kAny>;

// The 16-bit types can bear an error of float32's last place at 1, and so the short formula.
template <class T>
SIDELONG_DEVICE float tanh_for(float x) {
  if constexpr (std::is_same_v<T, float>) return tanhf(x);
  return 1 - 2 * cuda::fast_reciprocal(cuda::fast_exp(2 * x) + 1);
}

}  // namespace sidelong::masked
