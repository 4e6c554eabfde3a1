// The scheduler warp's half of the epilogue. Consumers leave each row of a work tile's results in a result slot, and
// this stores it by TMA. In the forward kernel it also writes the stats, checks an attempt that took no row maximum,
// and marks the queries that need the exact path.
#pragma once

#include "ops/pair_attention/sm90/redo_marks.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class Epilogue {
 public:
  SIDELONG_DEVICE explicit Epilogue(const SharedMemory<L>& shared) : shared_(shared) {}

  // Once an attempt's first work tile is listed. Backward, the slots stay with this warp between work tiles, for
  // DeltaWriter.
  SIDELONG_DEVICE void start_attempt() {
    if (!L::kBackward) offer_slots();
  }

  SIDELONG_DEVICE void end_attempt() { shared_.work_tiles.advance(); }

  // Waits for the oldest work tile to end, and stores its results. Returns false if they lack a row maximum and needed
  // one.
  SIDELONG_DEVICE bool store_work_tile(unsigned index, bool lacks_row_max) {
    const Parameters& p = shared_.p;
    const auto record = shared_.work_tiles;
    const int groups = shared_.work(record).groups;
    if (L::kBackward) offer_slots();
    shared_.work_tiles.empty().sleep(shared_.work_tiles.parity);
    shared_.work_tiles.advance();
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
            const TileCoord at = shared_.coord(record, g);
            store_box(slot + t * L::kOwnedTensorBytes + g * L::kTileBytes, p.results[t], at.batch, at.row + r, at.head,
                      at.token(), finds_delta<L>(p));
          }
        }
      }
      if constexpr (!L::kBackward) {
        good &= take_sums(slot, record, r, lacks_row_max);
        if (!lacks_row_max) RedoMarks<T, L>(shared_).mark(index, groups, r, slot + L::kSumsAt);
      }
      __syncwarp();
      if (is_elected()) wait_for_stores();
      if (!L::kBackward || r + L::kResultSlots < L::kRows) offer_slot(r);
    }
    return __all_sync(kFullWarp, good) != 0;
  }

 private:
  // Of weights that were taken with no row maximum. Between these, float32 has room for the sum of weights times
  // values.
  static constexpr float kLeastSum = 0x1p-60F;
  static constexpr float kSafeSum = 0x1p80F;

  SIDELONG_DEVICE void offer_slots() {
#pragma unroll 1
    for (int r = 0; r < L::kResultSlots; ++r, shared_.results.advance()) offer_slot(r);
    shared_.results.parity ^= 1;
  }

  // Every lane arrives, having read the sums. Forward, the slot will hold row r of the next work tile to store.
  SIDELONG_DEVICE void offer_slot(int r) const {
    const int groups = shared_.work(shared_.work_tiles).groups;
    if (!L::kBackward && groups == 0) return;
    const Barrier ready = shared_.results.full();
    if (!is_elected() || L::kBackward || !shared_.p.problem.gate) return ready.arrive();
    ready.arrive_expecting(groups * L::kTileBytes);
#pragma unroll 1
    for (int g = 0; g < groups; ++g) {
      const TileCoord at = shared_.coord(shared_.work_tiles, g);
      load_box(shared_.base + shared_.result_offset() + g * L::kTileBytes, shared_.p.extra, at.batch, at.row + r,
               at.head, at.token(), ready);
    }
  }

  // Writes the row's log-sum-exps, and returns whether this lane's queries are in range.
  SIDELONG_DEVICE bool take_sums(SharedAddress slot, const typename SharedMemory<L>::WorkRing& record, int r,
                                 bool lacks_row_max) const {
    const Parameters& p = shared_.p;
    const int end = shared_.work(record).groups * kTileTokens;
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    bool ordinary = true;
#pragma unroll
    for (int i = 0; i < L::kGroups * kTileTokens; i += kWarpSize) {
      const float sum = record_at<float2>(slot + L::kSumsAt + (i + lane) * sizeof(float2)).y;
      ordinary &= i >= end || (sum >= kLeastSum && sum < kSafeSum);
    }
    lacks_row_max &= !ordinary;
    bool good = true;
    if (!lacks_row_max && !p.problem.stats && !p.problem.lse) return true;
#pragma unroll 1
    for (int i = lane; i < end; i += kWarpSize) {
      const TileCoord at = shared_.coord(record, i / kTileTokens);
      const int row = at.row + r;
      const int query = at.token() + i % kTileTokens;
      const float2 pair = record_at<float2>(slot + L::kSumsAt + i * sizeof(float2));
      if (row >= p.problem.rows || query >= p.problem.queries) continue;
      write_lse(p.problem, at.batch, row, at.head, query, kLn2 * (pair.x + __log2f(pair.y)), 0, p.offsets);
      if (lacks_row_max) good &= is_in_range(pair.y, slot + i * L::kDim * 2, p.ranges[at.batch * p.keys.rows + row]);
    }
    return good;
  }

  // Whether a query's bfloat16 output is right although its weights had no row maximum. Above kSafeSum an overflow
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
