// A warp stores the results that consumers leave in shared memory, and checks those of an unshifted forward sweep.
#pragma once

#include "pair_attention/sm90/redo_list.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class ResultStore {
 public:
  SIDELONG_DEVICE explicit ResultStore(const SharedMemory<L>& shared) : shared_(shared) {}

  // Once a pass's first item is listed. Backward, the slots stay with this warp between items, for TermsWriter.
  SIDELONG_DEVICE void start_pass() {
    if (!L::kBackward) offer_slots();
  }

  SIDELONG_DEVICE void end_pass() { shared_.items.advance(); }

  // Returns false if the results are `unshifted` and out of range.
  SIDELONG_DEVICE bool store_item(bool unshifted) {
    const SweepParameters& p = shared_.p;
    const auto item = shared_.items;
    const int groups = shared_.work(item).groups;
    if (L::kBackward) offer_slots();
    shared_.items.empty().sleep(shared_.items.parity);
    shared_.items.advance();
    bool good = true;
#pragma unroll 1
    for (int r = 0; r < L::kRows; ++r, shared_.results.advance()) {
      shared_.results.empty().wait(shared_.results.parity);
      const SharedAddress slot = shared_.base + shared_.result_offset();
      if (is_elected()) {
        publish_shared();
        for (int t = 0; t < L::kResults; ++t) {
#pragma unroll 1
          for (int g = 0; p.wanted[t] && g < groups; ++g) {
            const Place at = shared_.place(item, g);
            store_box(slot + t * L::kOwnedTensorBytes + g * L::kTileBytes, p.results[t], at.batch, at.row + r, at.head,
                      at.token(), writes_terms<L>(p));
          }
        }
      }
      if constexpr (!L::kBackward) {
        good &= take_sums(slot, item, r, unshifted);
        if (!unshifted) list_large_queries(slot, item, r);
      }
      __syncwarp();
      if (is_elected()) wait_for_stores();
      if (!L::kBackward || r + L::kResultSlots < L::kRows) offer_slot(r);
    }
    return __all_sync(kFullWarp, good) != 0;
  }

 private:
  // Of unshifted weights. Between these, float32 has room for the sum of weights times values.
  static constexpr float kLeastSum = 0x1p-60F;
  static constexpr float kSafeSum = 0x1p80F;

  SIDELONG_DEVICE void offer_slots() {
#pragma unroll 1
    for (int r = 0; r < L::kResultSlots; ++r, shared_.results.advance()) offer_slot(r);
    shared_.results.parity ^= 1;
  }

  // Every lane arrives, having read the sums. Forward, the slot will hold row r of the next item to store.
  SIDELONG_DEVICE void offer_slot(int r) const {
    const int groups = shared_.work(shared_.items).groups;
    if (!L::kBackward && groups == 0) return;
    const Barrier ready = shared_.results.full();
    if (!is_elected() || L::kBackward || !shared_.p.problem.gate) return ready.arrive();
    ready.arrive_expecting(groups * L::kTileBytes);
#pragma unroll 1
    for (int g = 0; g < groups; ++g) {
      const Place at = shared_.place(shared_.items, g);
      load_box(shared_.base + shared_.result_offset() + g * L::kTileBytes, shared_.p.results[1], at.batch, at.row + r,
               at.head, at.token(), ready);
    }
  }

  // Writes the row's log-sum-exps, and returns whether this lane's queries are in range.
  SIDELONG_DEVICE bool take_sums(SharedAddress slot, const typename SharedMemory<L>::Items& item, int r,
                                 bool unshifted) const {
    const SweepParameters& p = shared_.p;
    const int end = shared_.work(item).groups * kTileTokens;
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    bool ordinary = true;
#pragma unroll
    for (int i = 0; i < L::kGroups * kTileTokens; i += kWarpSize) {
      const float sum = record_at<float2>(slot + L::kSumsAt + (i + lane) * sizeof(float2)).y;
      ordinary &= i >= end || (sum >= kLeastSum && sum < kSafeSum);
    }
    unshifted &= !ordinary;
    bool good = true;
    if (!unshifted && !p.problem.stats && !p.problem.lse) return true;
#pragma unroll 1
    for (int i = lane; i < end; i += kWarpSize) {
      const Place at = shared_.place(item, i / kTileTokens);
      const int row = at.row + r;
      const int query = at.token() + i % kTileTokens;
      const float2 pair = record_at<float2>(slot + L::kSumsAt + i * sizeof(float2));
      if (row >= p.problem.rows || query >= p.problem.queries) continue;
      write_lse(p.problem, at.batch, row, at.head, query, kLn2 * (pair.x + __log2f(pair.y)), 0, p.offsets);
      if (unshifted) good &= is_in_range(pair.y, slot + i * L::kDim * 2, p.ranges[at.batch * p.keys.rows + row]);
    }
    return good;
  }

  SIDELONG_DEVICE void list_large_queries(SharedAddress slot, const typename SharedMemory<L>::Items& item,
                                          int r) const {
#pragma unroll 1
    for (int i = lane(); i < shared_.work(item).groups * kTileTokens; i += kWarpSize) {
      const float2 pair = record_at<float2>(slot + L::kSumsAt + i * sizeof(float2));
      const unsigned lanes = __ballot_sync(kFullWarp, needs_exact_path<T>(kLn2 * pair.x, pair.y));
      if (lanes == 0 || i % kWarpSize != 0) continue;
      const Place at = shared_.place(item, i / kTileTokens);
      RedoList<L>(shared_).add({{at.batch, at.row + r, at.head, at.token() + i % kTileTokens}, lanes});
    }
  }

  // Whether a query's bfloat16 output is right although its weights had no shift. Above kSafeSum an overflow
  // shows in it, until the sum's reciprocal underflows.
  static SIDELONG_DEVICE bool is_in_range(float sum, SharedAddress output, const TileRange& seen) {
    if (sum < kLeastSum) return seen.end == 0;
    if (sum < kSafeSum) return true;
    bool finite = sum < 0x1p126F;
#pragma unroll 1
    for (int c = 0; c < L::kDim; ++c) finite &= isfinite(__bfloat162float((&record_at<BFloat16>(output))[c]));
    return finite;
  }

  SharedMemory<L> shared_;
};

}  // namespace sidelong::pair::sm90
