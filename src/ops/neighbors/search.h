// The k nearest points to one query. Both devices run this code, with a thread to a query.
//
// The walk starts at the node where the query would be sorted, which gives a close bound early. It empties that node,
// nearest child first, and then moves to the parent, until it has emptied the root. A child is skipped unless its box
// and its least index could beat the worst point so far, so a heap of duplicates costs no more than other points.
#pragma once

#include "ops/neighbors/tree.h"

namespace sidelong::neighbors {

struct Search {
  Clouds queries{};
  bool finds_own = true;  // the queries are the tree's points, and are taken in its order
  bool include_self = true;
  Square most = kInfiniteSquare;
  int k = 0;
  std::int64_t* index = nullptr;
  float* distance = nullptr;
};

// The k least keys so far, as a heap with the largest on top.
class Best {
 public:
  SIDELONG_HOST_DEVICE Best(Key* keys, int k, Key limit) : keys_(keys), k_(k), worst_(limit) {
    for (int i = 0; i < k; ++i) keys[i] = limit;
  }

  SIDELONG_HOST_DEVICE Key worst() const { return worst_; }

  SIDELONG_HOST_DEVICE void offer(Key key) {
    if (key >= worst_) return;
    replace_top(key, k_);
    worst_ = keys_[0];
  }

  SIDELONG_HOST_DEVICE void sort() {
    for (int size = k_ - 1; size > 0; --size) {
      const Key last = keys_[size];
      keys_[size] = keys_[0];
      replace_top(last, size);
    }
  }

 private:
  SIDELONG_HOST_DEVICE void replace_top(Key key, int size) {
    int at = 0;
    for (int child = 1; child < size; at = child, child = 2 * child + 1) {
      child += child + 1 < size && keys_[child + 1] > keys_[child] ? 1 : 0;
      if (keys_[child] <= key) break;
      keys_[at] = keys_[child];
    }
    keys_[at] = key;
  }

  Key* keys_;
  int k_;
  Key worst_;
};

template <class T>
class Walk {
 public:
  SIDELONG_HOST_DEVICE Walk(const Tree<T>& tree, const Point<T>& query, Range cloud, int excluded, Best& best)
      : tree_(tree), query_(query), cloud_(cloud), excluded_(excluded), best_(best) {}

  SIDELONG_HOST_DEVICE void start_at(int position) {
    int node = position >> shift_of(1);
    for (int level = 0, emptied = -1; level < tree_.shape.levels; ++level, emptied = node % kFanOut, node /= kFanOut) {
      open(level, node);
      if (emptied >= 0) pending_[level][emptied] = kDone;
      empty(level, node);
    }
  }

 private:
  static constexpr Square kDone = ~Square{0};

  SIDELONG_HOST_DEVICE void open(int level, int number) {
    const Node<T>& node = tree_.node(level, number);
    for (int slot = 0; slot < kFanOut; ++slot) {
      pending_[level][slot] =
          node.square_to(query_.at, slot) | (cloud_.meets(number * kFanOut + slot, shift_of(level)) ? 0 : kDone);
    }
  }

  // Takes the nearest child that may hold a better point off the pending ones. Returns its slot, or -1.
  SIDELONG_HOST_DEVICE int next_child(int level, int number) {
    constexpr Square kSlotBits = kFanOut - 1;
    while (true) {
      Square nearest = kDone;  // with the slot in its lowest bits
      for (Square slot = 0; slot < kFanOut; ++slot) {
        const Square tagged = (pending_[level][slot] & ~kSlotBits) | slot;
        nearest = tagged < nearest ? tagged : nearest;
      }
      if ((nearest & ~kSlotBits) > square_in(best_.worst())) return -1;
      const int slot = static_cast<int>(nearest & kSlotBits);
      const Key bound = key_of(pending_[level][slot], tree_.node(level, number).least_index[slot]);
      for (int i = 0; i < kFanOut; ++i) pending_[level][i] |= i == slot ? kDone : 0;  // as a vector, which is read next
      if (bound < best_.worst()) return slot;
    }
  }

  // Of an open node.
  SIDELONG_HOST_DEVICE void empty(int top, int number) {
    for (int level = top; level <= top;) {
      const int slot = next_child(level, number);
      if (slot < 0) {
        ++level, number /= kFanOut;
      } else if (level == 0) {
        visit_leaf(number * kFanOut + slot);
      } else {
        number = number * kFanOut + slot;
        open(--level, number);
      }
    }
  }

  SIDELONG_HOST_DEVICE void visit_leaf(int number) {
    const Leaf<T>& leaf = tree_.leaves[number];
    Square squares[kFanOut];
    unsigned hopeful = 0;
    for (int slot = 0; slot < kFanOut; ++slot) {
      squares[slot] = leaf.square_to(query_.at, slot);
      const bool counts = cloud_.meets(number * kFanOut + slot, 0) & (leaf.index[slot] != excluded_);
      hopeful |= static_cast<unsigned>(counts & (squares[slot] <= square_in(best_.worst()))) << slot;
    }
    while (hopeful != 0) {
      const int slot = highest_bit(hopeful);
      hopeful ^= 1U << slot;
      best_.offer(key_of(squares[slot], leaf.index[slot]));
    }
  }

  const Tree<T>& tree_;
  const Point<T> query_;
  const Range cloud_;
  const int excluded_;
  Best& best_;
  Square pending_[kMaxLevels][kFanOut];  // for the open node of each level, the squares to its children
};

// The query's row of the index holds its heap meanwhile.
template <class T>
SIDELONG_HOST_DEVICE void find_nearest(const Tree<T>& tree, const Search& search, int number) {
  const Point<T> query = search.finds_own ? tree.sorted[number] : read_point<T>(search.queries, number);
  const std::int64_t row = std::int64_t{query.index} * search.k;
  auto* keys = reinterpret_cast<Key*>(search.index + row);
  const Key limit = key_of(search.most, -1);
  Best best(keys, search.k, limit);
  if (const Range cloud = tree.range_of(query.cloud); query.is_finite() && cloud.first < cloud.end) {
    const int position = search.finds_own ? number : partition_point(cloud.first, cloud.end - 1, [&](int i) {
      return comes_before(tree.sorted[i], query);
    });
    Walk<T>(tree, query, cloud, search.include_self ? -1 : query.index, best).start_at(position);
    best.sort();
  }
  for (int i = 0; i < search.k; ++i) {
    const Key key = keys[i];
    search.index[row + i] = static_cast<std::int32_t>(key);
    if (search.distance != nullptr)
      search.distance[row + i] = key == limit ? kInfinity : std::sqrt(std::bit_cast<float>(square_in(key)));
  }
}

}  // namespace sidelong::neighbors
