// What farthest-point sampling is made of on both devices.
//
// Each point has a claim to be the next sample: its squared distance from the samples so far, with ties to the lower
// index. A part of the tree keeps its points' largest claim. A new sample can lower a claim only in a part whose box is
// nearer than that, so the others are skipped.
#pragma once

#include "ops/neighbors/tree.h"

namespace sidelong::neighbors {

// The claim of a point that has been taken, or is not finite. Every other is larger.
inline constexpr Key kNoClaim = 0;

SIDELONG_HOST_DEVICE Key claim_of(Square square, std::int32_t index) { return key_of(square, ~index); }
SIDELONG_HOST_DEVICE std::int32_t index_in(Key claim) { return ~static_cast<std::int32_t>(claim); }

struct Sampling {
  Strided<1> ends{};
  std::int64_t* out = nullptr;
  std::int64_t size = 0;  // of `out`
  Key* claims = nullptr;  // of the sorted points
  // For each level that keeps them, the largest claims of its nodes' children. Clouds that share a child each need
  // their own, so cloud c has its entries c places further on.
  Key* largest[kMaxLevels] = {};

  SIDELONG_HOST_DEVICE int clouds() const { return static_cast<int>(ends.shape[0]); }

  // In `out`. Cloud -1 ends at 0.
  SIDELONG_HOST_DEVICE std::int64_t end_of(int cloud) const {
    const std::int64_t end = cloud < 0 ? 0 : *ends.at<const std::int64_t>(cloud);
    return end < 0 ? 0 : end > size ? size : end;
  }
};

// The latest sample, or with kNoClaim the start, when every part is visited to set its claims.
template <class T>
struct Sample {
  Key claim = kNoClaim;
  T at[3] = {};

  SIDELONG_HOST_DEVICE void take(Key largest, const Clouds& points) {
    const Point<T> point = read_point<T>(points, index_in(largest));
    claim = largest;
    for (int axis = 0; axis < 3; ++axis) at[axis] = point.at[axis];
  }

  // Whether it changes a child of a node.
  SIDELONG_HOST_DEVICE bool reaches(const Node<T>& node, int slot, const Key& largest) const {
    return claim == kNoClaim || largest == claim || node.square_to(at, slot) < square_in(largest);
  }

  // Updates the claim of a sorted point, and returns it.
  SIDELONG_HOST_DEVICE Key lower(const Tree<T>& tree, int position, Key& own) const {
    if (claim == kNoClaim) {
      const Point<T>& point = tree.sorted[position];
      return own = point.is_finite() ? claim_of(kInfiniteSquare, point.index) : kNoClaim;
    }
    const Leaf<T>& leaf = tree.leaves[position / kFanOut];
    const Key lowered = claim_of(leaf.square_to(at, position % kFanOut), leaf.index[position % kFanOut]);
    return own = own == claim ? kNoClaim : lowered < own ? lowered : own;
  }
};

}  // namespace sidelong::neighbors
