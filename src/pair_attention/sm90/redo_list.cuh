// The queries that a block of the forward kernel hands to the exact path. The warp that stores the results lists them
// as it meets them, and the consumers redo them once all results are in memory.
#pragma once

#include "pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

template <class L>
class RedoList {
 public:
  SIDELONG_DEVICE explicit RedoList(const SharedMemory<L>& shared)
      : entries_(shared.p.redo_entries), closed_{shared.outputs.barriers} {}

  SIDELONG_DEVICE void init() const { closed_.init(kWarpSize), next() = blockIdx.x; }

  // One lane of the storing warp adds, and all of them close.
  SIDELONG_DEVICE void add(const RedoEntry& queries) const {
    entries_[next()] = queries;
    next() += gridDim.x;
  }
  SIDELONG_DEVICE void close() const {
    __syncwarp();
    if (next() != blockIdx.x) wait_until_stored();
    closed_.arrive();
  }

  // Every consumer calls it.
  template <class T>
  SIDELONG_DEVICE void redo(const Problem& p) const {
    closed_.sleep(0);
    constexpr unsigned kWarps = L::kGroups * kGroupThreads / kWarpSize;
    for (unsigned i = threadIdx.x / kWarpSize * gridDim.x + blockIdx.x; i < next(); i += kWarps * gridDim.x) {
      auto [query, lanes] = entries_[i];
      query.index += lane();
      redo_exactly<T>(p, query, (lanes >> lane() & 1) != 0 && query.row < p.rows && query.index < p.queries);
    }
  }

 private:
  // Where the next entry goes. The blocks' entries are interleaved.
  SIDELONG_DEVICE unsigned& next() const { return record_at<unsigned>(closed_.at + sizeof(std::uint64_t)); }

  RedoEntry* entries_;
  Barrier closed_;
};

}  // namespace sidelong::pair::sm90
