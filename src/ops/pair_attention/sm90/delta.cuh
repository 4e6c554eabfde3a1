// In a long dQ kernel, the scheduler warp finds delta = dO . O and writes the queries' addends, a work tile or two
// ahead of their use. That hides the reading of O and dO, which takes a sixteenth of the backward pass at length 768 if
// the preprocess kernel does it. Their tiles land in the result slots, which are idle after a work tile's first
// streamed tile.
#pragma once

#include "cuda/arch/mma.cuh"
#include "cuda/rows/row_views.cuh"
#include "ops/pair_attention/sm90/shared_memory.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class DeltaWriter {
 public:
  SIDELONG_DEVICE explicit DeltaWriter(const SharedMemory<L>& shared) : shared_(shared) {}

  // For `groups` tiles in each row, from the first lane's coordinates on. `blind` rows see no key. Once this returns,
  // any multiprocessor may load the addends.
  SIDELONG_DEVICE void write(TileCoord first, int groups, bool blind) {
    first.tile = __shfl_sync(kFullWarp, first.tile, 0);
    blind ? write_zeros(first, groups) : write_found(first, groups);
    publish_global();
    __syncwarp();
  }

 private:
  static constexpr int kParts = kTileTokens / 16;

  // A lane takes its quad's two tokens in one part of the tile.
  static SIDELONG_DEVICE int own_part() { return (lane() - lane() / 8) & (kParts - 1); }
  static SIDELONG_DEVICE int own_token() { return token_of(own_part() * kWarpSize + lane(), 0); }

  SIDELONG_DEVICE void write_zeros(const TileCoord& first, int groups) const {
#pragma unroll 1
    for (int g = 0; g < groups; ++g) {
      Addends* rows = shared_.p.queries.tile(first.batch, first.head, first.tile + g, first.row);
#pragma unroll
      for (int i = 0; i < L::kRows * kTileTokens; i += kWarpSize) rows[i + lane()] = shared_.p.encoder.query({}, 0);
    }
  }

  // Beside the consumers, this warp issues once in about six cycles. So it moves pointers along from row to row.
  SIDELONG_DEVICE void write_found(const TileCoord& first, int groups) {
    static_assert(L::kResultBytes == 2 * L::kTileBytes);
    const Parameters& p = shared_.p;
    const Tensor& stats = p.problem.stats;
    const auto coord = [&](unsigned i) {
      return TileCoord{first.batch, first.head, first.row + static_cast<int>(i % L::kRows),
                       first.tile + static_cast<int>(i / L::kRows)};
    };
#pragma unroll
    for (int i = 0; i < L::kResultSlots; ++i) load(shared_.outputs.next(i), coord(i));
    prefetch_stats(coord(lane() / kQuad));
#pragma unroll 1
    for (int i = 0; i < groups * L::kRows;) {
      const TileCoord at = coord(i);
      const int query = at.token() + own_token();
      const float* from = computed_once(stats.at<float>(at.batch, at.row, at.head, query));
      Addends* to = computed_once(p.queries.tile(at.batch, at.head, at.tile, at.row) + own_token());
#pragma unroll 1
      for (int r = 0; r < L::kRows; ++r, ++i, from += stats.stride[1], to += kTileTokens) {
        const int left =
            at.row + r < static_cast<int>(p.problem.rows) ? static_cast<int>(p.problem.queries) - query : 0;
        const float2 found[] = {read_stats(stats, from, left > 0),
                                read_stats(stats, from + 8 * stats.stride[3], left > 8)};
        shared_.outputs.wait_until_full();
        const float2 deltas = find_deltas();
        __syncwarp();
        if (i + L::kResultSlots < groups * L::kRows) load(shared_.outputs, coord(i + L::kResultSlots));
        shared_.outputs.advance();
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          to[8 * side] = encode_query(p.encoder, found[side], side == 0 ? deltas.x : deltas.y, p.gradients.lse,
                                      at.batch, at.row + r, at.head, query + 8 * side);
        }
      }
    }
  }

  SIDELONG_DEVICE void prefetch_stats(const TileCoord& at) const {
    const Problem& p = shared_.p.problem;
    const int query = at.token() + lane() % kQuad * 16;
    if (at.row < p.rows && query < p.queries) prefetch(p.stats.at<float>(at.batch, at.row, at.head, query));
  }

  SIDELONG_DEVICE SharedAddress address(const Ring<L::kResultSlots>& at) const {
    return shared_.base + L::kResultsAt + at.slot * L::kResultBytes;
  }

  SIDELONG_DEVICE void load(const Ring<L::kResultSlots>& to, const TileCoord& at) const {
    if (!is_elected()) return;
    to.full().arrive_expecting(L::kResultBytes);
    load_box(address(to), shared_.p.owned[1], at.batch, at.row, at.head, at.token(), to.full(), true);
    load_box(address(to) + L::kTileBytes, shared_.p.extra, at.batch, at.row, at.head, at.token(), to.full(), true);
  }

  // They are the diagonal of dO O^T, which takes far fewer instructions on the tensor cores than in threads. Each
  // part turns the columns by two more, so that its diagonal falls to other lanes.
  SIDELONG_DEVICE float2 find_deltas() const {
    constexpr int kInFlight = L::kDim > 16 ? 2 : 1;  // each load waits behind the consumers' products
    const unsigned lane = cuda::lane();
    const unsigned grad_at = swizzled<L::kDim>(lane % 16, lane / 16 * 8);
    SharedAddress tile = address(shared_.outputs);
    float2 deltas{};
#pragma unroll 1
    for (unsigned part = 0, turned = lane; part < kParts; ++part, turned -= 2, tile += L::kTileBytes / kParts) {
      const unsigned out_at = swizzled<L::kDim>(turned % 8 + lane / 16 * 8, lane & 8);
      float upper[4] = {}, lower[4] = {};
#pragma unroll
      for (int first = 0; first < L::kDim; first += 16 * kInFlight) {
        Fragment grad[kInFlight], out[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const unsigned bytes = 2 * (first + 16 * i);
          load_matrices(grad[i], tile + (grad_at ^ bytes));
          load_matrices(out[i], tile + L::kTileBytes + (out_at ^ bytes));
        }
        keep_order();
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          cuda::multiply_add<T>(upper, grad[i], out[i][0], out[i][1]);
          cuda::multiply_add<T>(lower, grad[i], out[i][2], out[i][3]);
        }
      }
      if (part == own_part()) deltas = lane / kQuad % 2 == 0 ? float2{upper[0], lower[2]} : float2{upper[1], lower[3]};
    }
    return deltas;
  }

  SharedMemory<L> shared_;
};

}  // namespace sidelong::pair::sm90
