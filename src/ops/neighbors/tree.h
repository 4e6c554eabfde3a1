// A tree of bounding boxes over the sorted points of all the clouds. Both devices run this code.
//
// A leaf is 8 consecutive points. A node of level 0 has the boxes of 8 consecutive leaves, and one of a higher level
// those of 8 consecutive nodes of the level below, so the tree needs no pointers. Each coordinate of the 8 is an array,
// which a CPU takes as a vector. A cloud is a range of the points, and shares the nodes at its two ends with others.
#pragma once

#include "ops/neighbors/points.h"

namespace sidelong::neighbors {

inline constexpr int kFanOut = 8;
inline constexpr int kMaxLevels = 10;  // for kMaxPoints

// A child of a node of this level has 2 to the power of this many points.
SIDELONG_HOST_DEVICE constexpr int shift_of(int level) { return 3 * (level + 1); }

// Past the last point, the coordinates are NaN.
template <class T>
struct alignas(32) Leaf {
  T at[3][kFanOut];
  std::int32_t index[kFanOut];

  SIDELONG_HOST_DEVICE Square square_to(const T (&to)[3], int slot) const {
    return square_of(at[0][slot] - to[0], at[1][slot] - to[1], at[2][slot] - to[2]);
  }
};

// A box with no finite point runs from infinity to minus infinity.
template <class T>
struct alignas(32) Node {
  T low[3][kFanOut], high[3][kFanOut];
  std::int32_t least_index[kFanOut];

  SIDELONG_HOST_DEVICE Square square_to(const T (&to)[3], int slot) const {
    const auto gap = [&](int axis) {
      const T below = low[axis][slot] - to[axis], above = to[axis] - high[axis][slot];
      const T larger = below > above ? below : above;
      return larger > 0 ? larger : 0;
    };
    return square_of(gap(0), gap(1), gap(2));
  }

  // Makes a slot the box round 8 others.
  SIDELONG_HOST_DEVICE void enclose(int slot, const T (&lows)[3][kFanOut], const T (&highs)[3][kFanOut],
                                    const std::int32_t (&indices)[kFanOut]) {
    clear(slot);
    for (int i = 0; i < kFanOut; ++i) {
      for (int axis = 0; axis < 3; ++axis) {
        if (lows[axis][i] < low[axis][slot]) low[axis][slot] = lows[axis][i];
        if (highs[axis][i] > high[axis][slot]) high[axis][slot] = highs[axis][i];
      }
      if (indices[i] < least_index[slot]) least_index[slot] = indices[i];
    }
  }

  SIDELONG_HOST_DEVICE void clear(int slot) {
    for (int axis = 0; axis < 3; ++axis) low[axis][slot] = kInfinity, high[axis][slot] = -kInfinity;
    least_index[slot] = std::numeric_limits<std::int32_t>::max();
  }
};

// Of positions in the sorted order.
struct Range {
  int first = 0;
  int end = 0;

  // Whether it has a point of the part with this number, among parts of 2 to the power of `shift` points.
  SIDELONG_HOST_DEVICE bool meets(int part, int shift) const {
    return (part >= first >> shift) & (part <= (end - 1) >> shift);
  }
};

// How many nodes each level has. The last has one.
struct TreeShape {
  int points = 0;
  int levels = 0;
  int starts[kMaxLevels + 1] = {};  // of each level, among all the nodes

  TreeShape() = default;
  explicit TreeShape(int count) : points(count) {
    for (int children = leaves(); children > 1 || (levels == 0 && children > 0); ++levels) {
      children = ceil_div(children, kFanOut);
      starts[levels + 1] = starts[levels] + children;
    }
  }

  SIDELONG_HOST_DEVICE int leaves() const { return ceil_div(points, kFanOut); }
  SIDELONG_HOST_DEVICE int nodes(int level) const { return starts[level + 1] - starts[level]; }
  SIDELONG_HOST_DEVICE int all_nodes() const { return starts[levels]; }
};

template <class T>
struct Tree {
  TreeShape shape;
  Point<T>* sorted = nullptr;
  Leaf<T>* leaves = nullptr;
  Node<T>* nodes = nullptr;

  SIDELONG_HOST_DEVICE Node<T>& node(int level, int number) const { return nodes[shape.starts[level] + number]; }

  SIDELONG_HOST_DEVICE Range range_of(std::int64_t cloud) const {
    if (shape.points == 0 || (sorted[0].cloud == cloud && sorted[shape.points - 1].cloud == cloud))
      return {0, shape.points};
    const int first = partition_point(0, shape.points, [&](int i) { return sorted[i].cloud < cloud; });
    return {first, partition_point(first, shape.points, [&](int i) { return sorted[i].cloud == cloud; })};
  }

  // Fills one of a level's slots, which are counted over all its nodes, and at level 0 the leaf under it. The level
  // below must be complete.
  SIDELONG_HOST_DEVICE void build(int level, int child) const {
    Node<T>& parent = node(level, child / kFanOut);
    const int slot = child % kFanOut;
    if (child >= (level == 0 ? shape.leaves() : shape.nodes(level - 1))) return parent.clear(slot);
    if (level > 0) {
      const Node<T>& below = node(level - 1, child);
      return parent.enclose(slot, below.low, below.high, below.least_index);
    }
    Leaf<T>& leaf = leaves[child];
    for (int i = 0; i < kFanOut; ++i) {
      const int position = child * kFanOut + i;
      const bool exists = position < shape.points;
      for (int axis = 0; axis < 3; ++axis)
        leaf.at[axis][i] = exists ? sorted[position].at[axis] : std::numeric_limits<T>::quiet_NaN();
      leaf.index[i] = exists ? sorted[position].index : std::numeric_limits<std::int32_t>::max();
    }
    parent.enclose(slot, leaf.at, leaf.at, leaf.index);
  }
};

}  // namespace sidelong::neighbors
