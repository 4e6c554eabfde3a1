// The frame that the three sweeps share. Blocks are persistent, one to a multiprocessor.
//
// Each consumer warpgroup owns 64 tokens in all of an item's rows. A step is one row and one streamed tile: the tensor
// cores make its scores, the threads turn them into weights, and the tensor cores add these up together with making the
// next step's scores. That goes on across items, and a row's results are written in its first step of the next item.
//
// While one group's products read shared memory, any other access to it takes a hundred cycles or more. So no step
// waits for one: barriers are tested, and the bias is read, a step ahead.
//
// A sweep is a class with
//   Retry                                  void, or the sweep for a second pass; see list_items
//   struct Step                            a step's `scores`, and pin() for all that the tensor cores give it
//   score(step, view, r, masked)           issues the products that make a step
//   weigh<First>(view, step, r, add_bias)  makes its weights; add_bias() turns scores into base-2 logits
//   add(r, streamed, starts)               issues the products that add up the last weights
//   pin_sums(r)                            pins the registers of those
//   prepare_write(r, round)                rounds 0 and 1 come apart, and well before write(view, r)
//   start_tile(work, first)
//   end_tile(part, when)                   part 0 follows a tile's last step; 1 and 2 come during the next step
#pragma once

#include "pair_attention/sm90/group_view.cuh"
#include "pair_attention/sm90/producers.cuh"

namespace sidelong::pair::sm90 {

template <class T, class L>
class Consumer : GroupView<T, L> {
  using View = GroupView<T, L>;
  using View::shared_, View::group_, View::streamed, View::load_bias, View::convert_bias;

 public:
  SIDELONG_DEVICE Consumer(const SharedMemory<L>& shared, int group) : View(shared, group) {
    if (group == L::kGroups - 1) pass_turn();
    read_work();
  }

  template <class Sweep>
  SIDELONG_DEVICE void run() {
    Sweep sweep{shared_.p};
    if (is_second(work_.split)) shared_.stages.advance();
    for (;;) {
      const bool works = group_ < work_.groups;
      if (works) take_items(sweep);
      if (!sit_out(sweep, works)) return;
    }
  }

  // Moves past the empty item and stage that end a pass. Returns whether the next pass has any item.
  SIDELONG_DEVICE bool next_pass() {
    skip_stage(1);
    leave_record();
    after_item_ = 0;
    return work_.tiles > 0;
  }

 private:
  static constexpr int kLastRow = L::kRows - 1;
  // An arrival holds up the exponentials behind it, so it is best made while the group waits for its products. That is
  // a step late for a stage, which the forward sweep cannot afford.
  static constexpr bool kReleasesLate = L::kBackward && L::kRows > 1;

  // Works until an item has no tile for this group. The last one's results are then still to write.
  template <class Sweep>
  SIDELONG_DEVICE void take_items(Sweep& sweep) {
    Scores bias;
    shared_.stages.wait_until_full();
    load_bias(bias);
    if (!L::kBackward) convert_bias(bias);
    last_streamed_ = streamed(0, 0);
    for (int follows = 0; group_ < work_.groups; follows = 1) {
      take_tile<true>(sweep, bias, work_.tiles, follows);
      for (int left = work_.tiles - 1; left > 0; --left) take_tile<false>(sweep, bias, left, true);
      next_item();
    }
    sweep.end_tile(1), sweep.end_tile(2);
    sweep.pin_sums(kLastRow);
    mma_begin();
    sweep.add(kLastRow, last_streamed_, last_starts_);
    mma_commit();
    mma_wait();
    sweep.pin_sums(kLastRow);
    last_stage_.arrive();
  }

  // `left` counts this tile too. `follows` is false if no step came before.
  template <bool First, class Sweep>
  SIDELONG_DEVICE void take_tile(Sweep& sweep, Scores& bias, int left, bool follows) {
    bool owned_ready = false;
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      const int before = (r + kLastRow) % L::kRows;
      if (First && !owned_ready) shared_.owned.wait_until_full(r);
      if (First) sweep.prepare_write(r, 0);
      typename Sweep::Step step;
      take_turn();
      if (r == 0) sweep.end_tile(1, follows);
      sweep.pin_sums(before);
      mma_begin();
      sweep.score(step, *this, r, left <= work_.masked);
      const bool result_ready = First && shared_.results.is_full();
      const bool stage_ready = r == kLastRow && shared_.stages.next(stride(left)).is_full();
      owned_ready = First && r < kLastRow && shared_.owned.is_full(r + 1);
      if (r == 0) sweep.end_tile(2, follows);
      if (r == 0 && L::kBackward) convert_bias(bias);
      sweep.add(before, last_streamed_, r == 0 ? last_starts_ : First);
      mma_commit();
      if (First) sweep.prepare_write(r, 1);
      if (r == 0) sweep.start_tile(work_, First);
      if (First && r == 1) find_strides();
      if (r == 0 && kReleasesLate) release_bias();
      if (r == 1 && kReleasesLate) last_stage_.arrive(follows);
      mma_wait();
      step.pin(), sweep.pin_sums(before);
      pass_turn();
      if (r == 0 && !kReleasesLate) last_stage_.arrive(follows), release_bias();
      shared_.owned.empty(r).arrive(left == 1);

      if (First)
        hand_over(result_ready, [&] {
          if (follows) sweep.write(*this, r);
        });
      last_streamed_ = streamed(0, r);
      if (r == kLastRow) {
        last_stage_ = shared_.stages.empty();
        shared_.stages.advance(stride(left));
        if (!stage_ready) shared_.stages.wait_until_full();
      }
      sweep.template weigh<First>(*this, step, r, [&] {
#pragma unroll
        for (int i = 0; i < kThreadScores; ++i) step.scores[i] = fmaf(step.scores[i], sweep.p.scale_log2e, bias[i]);
        if (r == kLastRow) load_bias(bias);
      });
      if (r == kLastRow && !L::kBackward) convert_bias(bias), pin(bias);
    }
    sweep.end_tile(0);
    last_starts_ = First;
  }

  // Keeps up with the others through an item in which this group has no tile. Returns false if it is the empty one.
  template <class Sweep>
  SIDELONG_DEVICE bool sit_out(Sweep& sweep, bool follows) {
    const bool real = work_.tiles > 0;
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      if (real) {
        if (r == 0) find_strides(), skip_stage(stride(work_.tiles));
        shared_.owned.wait_until_full(r);
        shared_.owned.empty(r).arrive();
        take_turn(), pass_turn();
      }
      hand_over(false, [&] {
        if (follows) sweep.prepare_write(r, 0), sweep.prepare_write(r, 1), sweep.write(*this, r);
      });
    }
    if (!real) return false;
    for (int left = work_.tiles - 1; left > 0; --left) {
      skip_stage(stride(left));
      for (int r = 0; r < L::kRows; ++r) take_turn(), pass_turn();
    }
    next_item();
    return true;
  }

  SIDELONG_DEVICE bool is_second(int split) const { return L::kStraddles && split > 0 && group_ >= split; }

  // How many stages on this group's next one is, within the item and after it.
  SIDELONG_DEVICE int stride(int left) const { return !L::kStraddles ? 1 : left > 1 ? stride_ : last_stride_; }
  SIDELONG_DEVICE void find_strides() {
    if constexpr (L::kStraddles) {
      const auto next = shared_.items.next();
      next.wait_until_full();
      stride_ = work_.split > 0 ? 2 : 1;
      last_stride_ = stride_ - is_second(work_.split) + is_second(__shfl_sync(kFullWarp, shared_.work(next).split, 0));
    }
  }

  SIDELONG_DEVICE void skip_stage(int stride) {
    shared_.stages.wait_until_full();
    shared_.stages.empty().arrive();
    shared_.stages.advance(stride);
    release_bias();
  }

  // One row of the last item's results, which write() puts in place.
  template <class Write>
  SIDELONG_DEVICE void hand_over(bool ready, Write write) {
    if (!after_item_) return;
    if (!ready) shared_.results.wait_until_full();
    write();
    shared_.results.empty().arrive();
    shared_.results.advance();
  }

  // The shuffles tell the compiler that the values are uniform across the warp.
  SIDELONG_DEVICE void read_work() {
    shared_.items.wait_until_full();
    work_ = shared_.work(shared_.items);
    work_.groups = __shfl_sync(kFullWarp, work_.groups, 0);
    work_.masked = __shfl_sync(kFullWarp, work_.masked, 0);
    work_.tiles = __shfl_sync(kFullWarp, work_.tiles, 0);
    if (L::kStraddles) work_.split = __shfl_sync(kFullWarp, work_.split, 0);
  }

  SIDELONG_DEVICE void next_item() {
    after_item_ = 1;
    shared_.owned.advance();
    leave_record();
  }

  SIDELONG_DEVICE void leave_record() {
    shared_.items.empty().arrive();
    shared_.items.advance();
    read_work();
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

  SIDELONG_DEVICE void release_bias() {
    shared_.bias.empty().arrive();
    shared_.bias.advance(L::kGroups);
  }

  Work work_{};
  int stride_ = 1, last_stride_ = 1;
  int after_item_ = 0;  // flags are int, as a bool would take a vector register
  // Of the step and the tile before.
  Operand last_streamed_{};
  int last_starts_ = 1;
  Barrier last_stage_{};
};

template <class Sweep>
__global__ __launch_bounds__(Sweep::L::kThreads, 1) void sweep_kernel(const __grid_constant__ SweepParameters p) {
  using L = typename Sweep::L;
  constexpr int kPasses = std::is_void_v<typename Sweep::Retry> ? 1 : 2;
  extern __shared__ __align__(1024) std::byte memory[];
  const SharedMemory<L> shared{p, static_cast<SharedAddress>(__cvta_generic_to_shared(memory))};
  if (threadIdx.x == 0) {
    // Every reader arrives, not one for each warp: racecheck can then see that the reads have finished.
    constexpr int kReaders = L::kGroups * kGroupThreads;
    shared.items.init(kWarpSize, kReaders + kLoaders);
    shared.owned.init(1, kReaders);
    shared.stages.init(2, kReaders);
    shared.bias.init(1, kGroupThreads);
    shared.results.init(kWarpSize, kReaders);
    if (L::kSweep == pair::Sweep::kQueries) shared.outputs.init(1, 1);
    if (!L::kBackward) RedoList<L>(shared).init();
  }
  if (threadIdx.x < 8) {
    store_shared(shared.base + shared.kConstantTermsAt + threadIdx.x * sizeof(Terms),
                 L::kBackward ? selector_terms() : mask_selector_terms());
  }
  for (unsigned at = threadIdx.x * sizeof(uint4); p.bias.tile_bytes == 0 && at < L::kBiasSlots * L::kBiasTileBytes;
       at += L::kThreads * sizeof(uint4)) {
    store_shared(shared.base + L::kBiasAt + at, {});
  }
  publish_shared();
  __syncthreads();

  const int group = __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x / kGroupThreads), 0);
  if (group == L::kGroups) {
    shrink_registers_to<L::kProducerRegisters>();
    produce<typename Sweep::T, kPasses>(shared);
  } else {
    grow_registers_to<L::kConsumerRegisters>();
    Consumer<typename Sweep::T, L> consumer(shared, group);
    consumer.template run<Sweep>();
    if constexpr (kPasses == 2) {
      if (!consumer.next_pass()) return;
      consumer.template run<typename Sweep::Retry>();
    }
    if constexpr (!L::kBackward) RedoList<L>(shared).template redo<typename Sweep::T>(p.problem);
  }
}

}  // namespace sidelong::pair::sm90
