// The main loop that the forward, dQ and dK/dV kernels share.
//
// Each warp owns 16 tokens in all of the block's rows, in registers. All threads copy the next stage into shared memory
// while they work on this one: 32 streamed tokens of each row, their addends, and the tile of the bias that the rows
// share. The bias is read as the caller laid it out.
#pragma once

#include "ops/pair_attention/sm80/feed.cuh"
#include "ops/pair_attention/sm80/products.cuh"

namespace sidelong::pair::sm80 {

template <Kernel S, Arithmetic A, int Dim, bool OneRow>
struct Config : Products<A, Dim> {
  static constexpr Kernel kKernel = S;
  static constexpr Arithmetic kArithmetic = A;
  static constexpr Limits kLimits = limits_of(S, A, Dim, OneRow);
  static constexpr int kRows = kLimits.rows;
  static constexpr int kThreads = kLimits.warps * kWarpSize;
  static constexpr int kBlocks = kLimits.blocks;
  static constexpr bool kOwnsKeys = S == Kernel::kDkv;
  using Owned = typename Products<A, Dim>::template Owned<kLimits.holds>;
};

// What a block takes at once: its tokens in the rows of one sharer (see Schedule).
template <class C>
class WorkTile {
 public:
  unsigned plane;
  int batch, head;
  int row, rows;  // the first, and how many
  int block_token, warp_token;

  SIDELONG_DEVICE static unsigned slab(const Parameters& p) {
    return blockIdx.x / p.schedule.token_blocks % p.schedule.slabs;
  }

  SIDELONG_DEVICE WorkTile(const Parameters& p, unsigned sharer) : p_(p) {
    const Schedule& s = p.schedule;
    const unsigned other = sharer / s.row_groups;
    plane = blockIdx.x / s.token_blocks / s.slabs;
    batch = static_cast<int>(plane / s.plane_heads + other / s.shared_heads);
    head = static_cast<int>(plane % s.plane_heads + other % s.shared_heads);
    row = static_cast<int>(sharer % s.row_groups) * p.block.rows;
    rows = min(p.block.rows, static_cast<int>(p.problem.rows) - row);
    block_token = static_cast<int>(blockIdx.x % s.token_blocks) * p.block.tokens();
    warp_token = block_token + warp() * kWarpTokens;
  }

  // Calls visit(r) for each row.
  template <class Visit>
  SIDELONG_DEVICE void for_each_row(Visit visit) const {
#pragma unroll
    for (int r = 0; r < C::kRows; ++r) {
      if (r == 0 || r < rows) visit(r);
    }
  }

  SIDELONG_DEVICE typename C::GlobalTile global_tile(const Tensor& tensor, int r) const {
    return {tensor, batch, row + r, head, block_token + warp() / 4 * kTileTokens};
  }

  // Calls take_step(step, stage) for each stage of `first` and `second`, in the warps that own any token.
  template <class Step>
  SIDELONG_DEVICE void stream(const Tensor& first, const Tensor& second, Step take_step) const {
    extern __shared__ uint4 shared_memory[];
    const unsigned ring = kept_in_register(shared_address(shared_memory));
    const auto stage = [&](int step) {
      return static_cast<std::byte*>(__cvta_shared_to_generic(ring + step % kStages * p_.block.stage_bytes));
    };
    Feed<2> tokens = token_feed(first, second);
    Feed<1> bias = bias_feed();
    const auto start = [&](int step) {
      if (step < p_.schedule.steps) {
        std::byte* to = stage(step);
        copy_tokens(tokens, to);
        copy_addends(step, to + p_.block.addends_at);
        bias.advance<!C::kOwnsKeys, kBiasRounds>(
            &p_.bias, p_.bias.rounds, [&](int /*tensor*/, int at, const std::byte* from, bool inside, bool wanted) {
              copy_chunk(to + p_.block.bias_at + at, from, inside, wanted);
            });
      }
      commit_copies();
    };
    for (int step = 0; step < kStages - 1; ++step) start(step);
    const bool owns_any = warp_token < static_cast<int>(C::kOwnsKeys ? p_.problem.keys : p_.problem.queries);
    for (int step = 0; step < p_.schedule.steps; ++step) {
      wait_for_copies<kStages - 2>();
      if constexpr (C::kArithmetic == Arithmetic::kTf32) round_tokens(tokens, stage(step));
      __syncthreads();
      start(step + kStages - 1);
      if (owns_any) take_step(step, static_cast<const std::byte*>(stage(step)));
    }
  }

  SIDELONG_DEVICE static const std::byte* tile(const std::byte* stage, int tensor, int r) {
    return stage + (2 * r + tensor) * C::kTileBytes;
  }

  // The addends of this lane's first streamed token. Those of score i are cuda::column_of(0, i) further on.
  template <class Addends>
  SIDELONG_DEVICE const Addends* streamed_addends(const std::byte* stage, int r) const {
    return reinterpret_cast<const Addends*>(stage + p_.block.addends_at) + r * kStepTokens +
           streamed_token_of(lane(), 0);
  }

  template <class Addends>
  SIDELONG_DEVICE Addends owned_addends(const AddendsArray<Addends>& addends, int r, int side) const {
    const int token = warp_token + cuda::token_of(lane(), side);
    return token < addends.tiles * kTileTokens
               ? addends.tile(batch, head, token / kTileTokens, row + r)[token % kTileTokens]
               : Addends{};
  }

  // The streamed keys' masks, as a function of the score. One load serves four scores.
  SIDELONG_DEVICE auto streamed_masks(const std::byte* stage, int r) const {
    return [masks = streamed_addends<float>(stage, r)](int i) {
      const float2 pair = *reinterpret_cast<const float2*>(masks + cuda::column_of(0, i / 2 * 2));
      return i % 2 == 0 ? pair.x : pair.y;
    };
  }

  // Less its offsets; zeros if there is none.
  SIDELONG_DEVICE void load_bias(Scores& bias, int step, const std::byte* stage) const {
    const Problem& problem = p_.problem;
    if (!problem.pair_bias) {
#pragma unroll
      for (float& each : bias) each = cuda::unhoisted_zero();
      return;
    }
    if (read_bias(bias, stage + p_.block.bias_at) <= kLargeBias) return;
    const int first = kept_in_register(C::kOwnsKeys ? step * kStepTokens : warp_token);  // or it is hoisted
    const float* offsets = p_.offsets.bias + kept_in_register(plane) * problem.queries + first;
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      const int query = C::kOwnsKeys ? streamed_token_of(lane(), i) : owned_token_of(lane(), i);
      bias[i] = bound_bias(bias[i] < kMaskLikeBias ? bias[i] - offsets[query] : bias[i]);  // no other has an offset
    }
  }

 private:
  using T = typename C::T;
  static constexpr int kStages = C::kLimits.stages;
  static constexpr int kTileChunks = kStepTokens * C::kTokenBytes / kChunk;
  static constexpr bool kAllCopy = kTileChunks >= C::kThreads;
  static constexpr int kTokenRounds = ceil_div(kTileChunks, C::kThreads);
  static constexpr int kBiasRounds = kLaneScores * sizeof(float) / kChunk;  // at most

  SIDELONG_DEVICE static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

  SIDELONG_DEVICE Feed<2> token_feed(const Tensor& first, const Tensor& second) const {
    return {p_.streamed,
            {first.at<T>(batch, row, head), second.at<T>(batch, row, head)},
            static_cast<int>(first.shape[3]),
            static_cast<int>(first.shape[4] * sizeof(T) / kChunk)};
  }

  SIDELONG_DEVICE Feed<1> bias_feed() const {
    const Tensor& bias = p_.problem.pair_bias;
    const int size = size_of(bias.type);
    const int query = C::kOwnsKeys ? 0 : block_token;
    const int key = C::kOwnsKeys ? block_token : 0;
    const std::int64_t corner = bias ? plane_offset(bias, plane) + query * bias.stride[3] + key : 0;
    return {&p_.bias,
            {static_cast<const std::byte*>(bias.data) + corner * size},
            static_cast<int>(bias.shape[3]) - query,
            static_cast<int>((bias.shape[4] - key) * size / kChunk)};
  }

  SIDELONG_DEVICE void copy_tokens(Feed<2>& feed, std::byte* to) const {
    feed.advance<false, kTokenRounds>(p_.streamed, kTokenRounds,
                                      [&](int tensor, int at, const std::byte* from, bool inside, bool wanted) {
#pragma unroll
                                        for (int r = 0; r < C::kRows; ++r, from += p_.streamed[tensor].row_bytes) {
                                          copy_chunk(to + (2 * r + tensor) * C::kTileBytes + at, from, inside,
                                                     (kAllCopy || wanted) && (r == 0 || r < rows));
                                        }
                                      });
  }

  // Tensor cores would truncate. Each thread rounds what it copied, once for all warps.
  SIDELONG_DEVICE void round_tokens(const Feed<2>& feed, std::byte* stage) const {
    for_each_row([&](int r) {
      feed.for_each_chunk<kTokenRounds>(p_.streamed[0], kTokenRounds, [&](int at, int /*line*/, bool wanted) {
#pragma unroll
        for (int tensor = 0; tensor < 2 && (kAllCopy || wanted); ++tensor) {
          auto& x = *reinterpret_cast<uint4*>(stage + (2 * r + tensor) * C::kTileBytes + at);
          const uint4 was = x;
          x = {round_to_tf32(was.x), round_to_tf32(was.y), round_to_tf32(was.z), round_to_tf32(was.w)};
        }
      });
    });
  }

  // By the last warp alone.
  SIDELONG_DEVICE void copy_addends(int step, std::byte* to) const {
    constexpr unsigned kRowChunks = addends_bytes(C::kKernel) / kChunk;
    constexpr unsigned kSteps = kTileTokens / kStepTokens;
    if (warp() != C::kThreads / kWarpSize - 1) return;
    const auto tile_of = [&](const auto& addends) { return addends.tile(batch, head, step / kSteps, row); };
    const auto* from = C::kOwnsKeys ? reinterpret_cast<const uint4*>(tile_of(p_.query_addends))
                                    : reinterpret_cast<const uint4*>(tile_of(p_.key_addends));
    from += (lane() / kRowChunks * kSteps + step % kSteps) * kRowChunks + lane() % kRowChunks;
#pragma unroll
    for (int first = 0; first < C::kRows * kRowChunks; first += kWarpSize) {
      const int i = first + lane();
      copy_chunk(to + i * kChunk, from + first * kSteps, true, i < rows * kRowChunks);
    }
  }

  // Returns the largest magnitude.
  SIDELONG_DEVICE float read_bias(Scores& bias, const std::byte* tile) const {
    float largest = 0;
    const int pitch = p_.block.bias_pitch;
    const int owned = warp() * kWarpTokens;
    if (C::kFloat || p_.problem.pair_bias.type == DataType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kLaneScores; i += 2) {
        const int own = owned + owned_token_of(lane(), i);
        const int other = streamed_token_of(lane(), i);
        if constexpr (C::kOwnsKeys) {
          bias[i] = reinterpret_cast<const float*>(tile + other * pitch)[own];
          bias[i + 1] = reinterpret_cast<const float*>(tile + (other + 1) * pitch)[own];
        } else {
          const float2 pair = reinterpret_cast<const float2*>(tile + own * pitch)[other / 2];
          bias[i] = pair.x, bias[i + 1] = pair.y;
        }
        largest = fmaxf(largest, fmaxf(fabsf(bias[i]), fabsf(bias[i + 1])));
      }
    } else if constexpr (!C::kFloat) {
      LargestMagnitude<T> magnitudes;
#pragma unroll
      for (int first = 0; first < kStepTokens; first += 16) {
        Fragment words;
        load_matrices<C::kOwnsKeys>(
            words, shared_address(C::kOwnsKeys ? tile + first * pitch + owned * sizeof(T) + across_first(pitch)
                                               : tile + owned * pitch + first * sizeof(T) + down_first(pitch)));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          bias[first / 2 + 2 * i] = cuda::unpack<T>(words[i]).x;
          bias[first / 2 + 2 * i + 1] = cuda::unpack<T>(words[i]).y;
          magnitudes.add(words[i]);
        }
      }
      largest = magnitudes.value();
    }
    return largest;
  }

  const Parameters& p_;
};

// Of one row and step: under Arithmetic::kSplit the logits, and otherwise the logits over the scale. See Encoder.
template <class C, class Mask>
SIDELONG_DEVICE void find_logits(Scores& x, const Parameters& p, const typename C::Owned& owned, const std::byte* tile,
                                 const Scores& bias, Mask mask) {
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) x[i] = C::kSplit ? 0 : fmaf(bias[i], p.encoder.inverse_scale, mask(i));
  C::template add_dot<C::kOwnsKeys>(x, owned, tile);
  if constexpr (C::kSplit) {
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) x[i] = __fadd_rn(fmaf(x[i], p.problem.scale, bias[i]), mask(i));
  }
}

}  // namespace sidelong::pair::sm80
