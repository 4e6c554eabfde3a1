// The frame that the three sweeps share. Blocks are persistent, one to a multiprocessor.
//
// One thread of the last warpgroup is the producer: for each item it loads the owned tiles, then one stage
// for every 64 streamed tokens. Each other warpgroup is a consumer: it owns 64 tokens in all of the item's
// rows, and reads a stage's bias tile into registers once for all of them.
#pragma once

#include "cuda/hopper/tma.cuh"
#include "cuda/hopper/wgmma.cuh"
#include "pair_attention/sm90/parameters.cuh"

namespace sidelong::pair::sm90 {

using namespace cuda;          // NOLINT(google-build-using-namespace)
using namespace cuda::hopper;  // NOLINT(google-build-using-namespace)

struct Item {
  int batch;
  int head;
  int row;   // the first
  int tile;  // the first for the producer; its own for a consumer

  SIDELONG_DEVICE int token() const { return tile * kTileTokens; }
};

// The position of a tile in a PackedBias.
SIDELONG_DEVICE std::int64_t bias_tile(const SweepParameters& p, const Item& item, int streamed_tile) {
  return (p.problem.bias_plane(item.batch, item.head) * p.streamed_tiles + streamed_tile) * p.owned_tiles + item.tile;
}

template <class L>
struct SharedMemory {
  static constexpr int kStageBarriersAt = 2 * Ring::kBarrierBytes;
  static constexpr int kItemsAt = kStageBarriersAt + kMaxStages * Ring::kBarrierBytes;
  static constexpr int kConstantTermsAt = 256;  // eight tokens, all the same
  static_assert(kItemsAt + 2 * sizeof(Item) <= kConstantTermsAt);

  const SweepParameters& p;
  SharedAddress base;
  Ring owned{base, p.owned_slots};
  Ring stages{base + kStageBarriersAt, p.stages};

  SIDELONG_DEVICE SharedAddress item_at() const { return base + kItemsAt + owned.slot * sizeof(Item); }
  SIDELONG_DEVICE int owned_offset() const { return L::kHeaderBytes + owned.slot * L::kOwnedBytes; }
  SIDELONG_DEVICE int stage_offset() const {
    return L::kHeaderBytes + p.owned_slots * L::kOwnedBytes + stages.slot * p.stage_bytes;
  }
};

template <class L>
SIDELONG_DEVICE Item find_item(const Schedule& schedule, unsigned index) {
  const auto next_digit = [&index](unsigned radix) {
    const unsigned digit = index % radix;
    index /= radix;
    return static_cast<int>(digit);
  };
  Item item;
  item.tile = next_digit(schedule.tile_blocks) * L::kGroups;
  item.head = next_digit(schedule.inner_heads);
  item.batch = next_digit(schedule.inner_batch);
  item.row = next_digit(schedule.row_groups) * L::kRows;
  // An axis is wholly inner or wholly outer, so one of its two digits is zero.
  item.head += next_digit(schedule.outer_heads);
  item.batch += static_cast<int>(index);
  return item;
}

template <class L>
SIDELONG_DEVICE void produce(SharedMemory<L> shared) {
  const SweepParameters& p = shared.p;
  for (unsigned index = blockIdx.x; index < p.schedule.items; index += gridDim.x, shared.owned.advance()) {
    const Item item = find_item<L>(p.schedule, index);
    const int groups = min(L::kGroups, p.owned_tiles - item.tile);

    const SharedAddress slot = shared.base + shared.owned_offset();
    const Barrier owned = shared.owned.full();
    for (int t = 0; t < L::kOwnedTensors && p.owned_slots == 1; ++t) {
      prefetch_box(p.owned[t], item.batch, item.row, item.head, item.token());
    }
    shared.owned.wait_until_empty();
    store_shared(shared.item_at(), make_uint4(item.batch, item.head, item.row, item.tile));
    owned.arrive_expecting(L::kOwnedTermsAt + (L::kBackward ? groups * L::kRowsTermsBytes : 0));
    for (int t = 0; t < L::kOwnedTensors; ++t) {
      load_box(slot + t * L::kOwnedTensorBytes, p.owned[t], item.batch, item.row, item.head, item.token(), owned);
    }
#pragma unroll 1
    for (int g = 0; L::kBackward && g < groups; ++g) {
      load_bytes(slot + L::kOwnedTermsAt + g * L::kRowsTermsBytes,
                 p.owned_terms.tile(item.batch, item.head, item.tile + g, item.row), L::kRowsTermsBytes, owned);
    }

    const int bias_bytes = groups * p.bias.tile_bytes;
#pragma unroll 1
    for (int tile = 0; tile < p.streamed_tiles; ++tile, shared.stages.advance()) {
      const SharedAddress stage = shared.base + shared.stage_offset();
      const Barrier full = shared.stages.full();
      shared.stages.wait_until_empty();
      full.arrive_expecting(L::kBiasAt + bias_bytes);
      for (int t = 0; t < 2; ++t) {
        load_box(stage + t * L::kStreamedTensorBytes, p.streamed[t], item.batch, item.row, item.head,
                 tile * kTileTokens, full);
      }
      load_bytes(stage + L::kStreamedTermsAt, p.streamed_terms.tile(item.batch, item.head, tile, item.row),
                 L::kRowsTermsBytes, full);
      if (bias_bytes > 0) {
        load_bytes(stage + L::kBiasAt, p.bias.data + bias_tile(p, item, tile) * p.bias.tile_bytes, bias_bytes, full);
      }
    }
  }
}

// A consumer warpgroup's view of the pipeline.
//
// A sweep issues each step's last products together with the next step's first ones, so a stage stays in use
// until the first step on the stage after it has finished.
template <class T, class L>
class Consumer {
 public:
  SIDELONG_DEVICE Consumer(const SharedMemory<L>& shared, int group)
      : shared_(shared), origin_(Operand::at(shared.base)), group_(group) {
    if (group == L::kGroups - 1) pass_turn();
  }

  // The groups take turns at the tensor cores, from issuing a step's products until these have finished. Left
  // alone they stay in step, and all want the tensor cores and then all want the exponential unit.
  SIDELONG_DEVICE void take_turn() const {
    keep_order();
    wait_for_group(1 + group_);
  }
  SIDELONG_DEVICE void pass_turn() const {
    signal_group(group_ == L::kGroups - 1 ? 1 : 2 + group_);
    keep_order();
  }

  // Calls work() for each of the block's items in which this group has tokens.
  template <class Work>
  SIDELONG_DEVICE void for_each_item(Work work) {
    const SweepParameters& p = shared_.p;
    for (unsigned index = blockIdx.x; index < p.schedule.items; index += gridDim.x, shared_.owned.advance()) {
      shared_.owned.wait_until_full();
      if (__shfl_sync(kFullWarp, item().tile, 0) < p.owned_tiles) {
        work();
        continue;
      }
      for (int tile = 0; tile < p.streamed_tiles; ++tile) {
        wait_for_stage();
        for (int r = 0; r < L::kRows; ++r) take_turn(), pass_turn();
        leave_stage();
        release_last_stage();
      }
      shared_.owned.empty().arrive();
    }
  }

  SIDELONG_DEVICE Item item() const {
    const uint4 words = load_shared(shared_.item_at());
    return {static_cast<int>(words.x), static_cast<int>(words.y), static_cast<int>(words.z),
            static_cast<int>(words.w) + group_};
  }

  // Gives back the item's shared memory, once all its products have finished.
  SIDELONG_DEVICE Item finish_item() {
    const Item finished = item();
    release_last_stage();
    shared_.owned.empty().arrive();
    return finished;
  }

  SIDELONG_DEVICE void wait_for_stage() const { shared_.stages.wait_until_full(); }
  SIDELONG_DEVICE void leave_stage() {
    last_stage_ = shared_.stages.empty();
    shared_.stages.advance();
  }
  SIDELONG_DEVICE void release_last_stage(bool when = true) const { last_stage_.arrive(when); }

  SIDELONG_DEVICE Operand owned(int tensor, int row) const {
    return origin_ + (shared_.owned_offset() + group_ * L::kTileBytes) +
           (tensor * L::kOwnedTensorBytes + row * L::kGroups * L::kTileBytes);
  }
  SIDELONG_DEVICE Operand streamed(int tensor, int row) const {
    return origin_ + shared_.stage_offset() + (tensor * L::kStreamedTensorBytes + row * L::kTileBytes);
  }
  SIDELONG_DEVICE NarrowTile<false> owned_terms(int row) const {
    return {origin_ + (shared_.owned_offset() + group_ * L::kRowsTermsBytes) +
            (L::kOwnedTermsAt + row * kTermsTileBytes)};
  }
  SIDELONG_DEVICE NarrowTile<false> streamed_terms(int row) const {
    return {origin_ + shared_.stage_offset() + (L::kStreamedTermsAt + row * kTermsTileBytes)};
  }
  // Forward, those of a query with no log-sum-exp; backward, the selector.
  SIDELONG_DEVICE NarrowTile<true> constant_terms() const { return {origin_ + SharedMemory<L>::kConstantTermsAt}; }

  // A stage's tile of the bias comes in two halves: the loads go before a step's products, which would keep
  // them from shared memory, and the conversion after, while the products run. The result is the bias times
  // log2(e). With no bias, both leave `bias` as it is.
  SIDELONG_DEVICE void load_bias(Scores& bias) const {
    const int bytes = shared_.p.bias.tile_bytes;
    const SharedAddress at = thread_base_ + shared_.stage_offset() + L::kBiasAt + group_ * bytes;
    const auto load_half = [&](int half) {
#pragma unroll
      for (int i = 4 * half; i < 4 * half + 4; ++i) {
        const uint4 vector = load_shared(at + i * kGroupThreads * sizeof(uint4));
        bias[4 * i] = __uint_as_float(vector.x), bias[4 * i + 1] = __uint_as_float(vector.y);
        bias[4 * i + 2] = __uint_as_float(vector.z), bias[4 * i + 3] = __uint_as_float(vector.w);
      }
    };
    if (bytes > 0) load_half(0);
    if (bytes > kTileScores * sizeof(T)) load_half(1);
  }

  SIDELONG_DEVICE void convert_bias(Scores& bias) const {
    if (shared_.p.bias.tile_bytes != kTileScores * sizeof(T)) return;
    constexpr int kHalf = kThreadScores / 2;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float2 pair = unpack<T>(__float_as_uint(bias[i]));
      bias[i] = pair.x * kLog2e;
      bias[kHalf + i] = pair.y * kLog2e;
    }
  }

 private:
  SharedMemory<L> shared_;
  SharedAddress thread_base_ = shared_.base + group_thread() * sizeof(uint4);
  Operand origin_;
  int group_;
  Barrier last_stage_{};
};

// The body of a sweep's kernel: work(consumer) handles one item.
template <class T, class L, class Work>
SIDELONG_DEVICE void run_pipeline(const SweepParameters& p, Work work) {
  extern __shared__ __align__(1024) std::byte memory[];
  const SharedMemory<L> shared{p, static_cast<SharedAddress>(__cvta_generic_to_shared(memory))};
  if (threadIdx.x == 0) {
    // Every reader arrives, not one for each warp: racecheck can then see that the reads have finished.
    constexpr int kReaders = L::kGroups * kGroupThreads;
    shared.owned.init(kReaders);
    shared.stages.init(kReaders);
  }
  if (threadIdx.x < 8) {
    store_shared(shared.base + shared.kConstantTermsAt + threadIdx.x * sizeof(Terms),
                 L::kBackward ? selector_terms() : mask_selector_terms());
  }
  publish_shared();
  __syncthreads();

  const int group = __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x / kGroupThreads), 0);
  if (group == L::kGroups) {
    shrink_registers_to<L::kGroups == 2 ? 40 : 32>();
    if (group_thread() == 0) produce(shared);
  } else {
    grow_registers_to<L::kGroups == 2 ? 232 : 160>();
    Consumer<T, L> consumer(shared, group);
    consumer.for_each_item([&] { work(consumer); });
  }
}

}  // namespace sidelong::pair::sm90
