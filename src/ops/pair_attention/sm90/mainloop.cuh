// The main loop of a consumer warpgroup, which the forward, dQ and dK/dV kernels share. docs/kernels.md draws it.
//
// The group owns 64 tokens in each row of a work tile. A step is one of those rows against one streamed tile of 64
// tokens. Rows count faster than streamed tiles, so one tile of the bias, held in registers, serves several steps.
//
// The loop is a software pipeline. In its turn at the tensor cores, the group issues this step's scores together with
// the accumulation of the previous step's weights. It then turns the scores into weights while another group has its
// turn. This goes on across work tiles, so a row's results are written during that row's first step of the next work
// tile.
//
// While any group's products read shared memory, every other access to it takes a hundred cycles or more. So no step
// waits for one: barriers are tested, and the bias is read, well before they are needed.
#pragma once

#include "ops/pair_attention/sm90/hooks.cuh"

namespace sidelong::pair::sm90 {

// Where a step is. All but `tiles_left` and `follows` are known at compile time.
template <class L, bool FirstTile>
struct StepIndex {
  static constexpr bool kFirstTile = FirstTile;  // of its work tile

  int row;
  int tiles_left;  // to stream in this work tile, this one included
  bool follows;    // false in a first tile that comes after no other: at the start, or after sitting a work tile out

  SIDELONG_DEVICE bool starts_tile() const { return row == 0; }
  SIDELONG_DEVICE bool ends_tile() const { return row == L::kRows - 1; }
  SIDELONG_DEVICE int previous_row() const { return (row + L::kRows - 1) % L::kRows; }
};

// The answers of barriers that were tested ahead. Where one is false, the group waits for that barrier after all.
struct Ready {
  bool result_slot = false;
  bool next_stage = false;
  bool next_owned_row = false;
};

template <class T, class L>
class Consumer : GroupView<T, L> {
  using View = GroupView<T, L>;
  using View::shared_, View::group_, View::streamed, View::load_bias, View::convert_bias;

 public:
  SIDELONG_DEVICE Consumer(const SharedMemory<L>& shared, int group) : View(shared, group) {
    if (group == L::kGroups - 1) pass_turn();  // to the first group
    read_work_tile();
  }

  // Goes through the work tiles of one attempt.
  template <AttentionHooks Hooks>
  SIDELONG_DEVICE void run() {
    Hooks hooks{shared_.p};
    if (has_second_stage(work_.split)) shared_.stages.advance();
    for (;;) {
      const bool has_tokens = group_ < work_.groups;
      if (has_tokens) take_work_tiles(hooks);
      if (!sit_out(hooks, has_tokens)) return;
    }
  }

  // Moves past the empty work tile and stage that end an attempt. Returns whether the next attempt has any work.
  SIDELONG_DEVICE bool next_attempt() {
    skip_stage(1);
    release_work_tile();
    results_due_ = 0;
    return work_.tiles > 0;
  }

 private:
  static constexpr int kLastRow = L::kRows - 1;
  // An arrival at a barrier holds up the exponentials behind it, so it is best made while the group waits for its
  // products. That frees a stage one step later. The forward kernel cannot afford that: its steps are short, and it may
  // hold two stages at once.
  static constexpr bool kReleasesDuringProducts = L::kBackward && L::kRows > 1;

  // Works until a work tile has no tokens for this group. The last one's results are then still to write.
  template <class Hooks>
  SIDELONG_DEVICE void take_work_tiles(Hooks& hooks) {
    Scores bias;
    shared_.stages.wait_until_full();
    load_bias(bias);
    if (!L::kBackward) convert_bias(bias);
    // The first step has no weights to accumulate. It issues the product all the same, to save a branch, into the last
    // row's accumulators, which that row's own first product then overwrites.
    previous_streamed_ = streamed(0, 0);
    for (int follows = 0; group_ < work_.groups; follows = 1) {
      take_tile<true>(hooks, bias, work_.tiles, follows);
      for (int left = work_.tiles - 1; left > 0; --left) take_tile<false>(hooks, bias, left, true);
      next_work_tile();
    }
    drain(hooks);
  }

  // One streamed tile: a step for each row.
  template <bool FirstTile, class Hooks>
  SIDELONG_DEVICE void take_tile(Hooks& hooks, Scores& bias, int tiles_left, bool follows) {
    Ready ready;
#pragma unroll
    for (int row = 0; row < L::kRows; ++row) {
      const StepIndex<L, FirstTile> at{row, tiles_left, follows};
      typename Hooks::Step step;
      if constexpr (FirstTile) enter_row(hooks, row, ready);

      wait_for_turn();
      ready = issue_products(hooks, step, bias, at);
      work_behind_products(hooks, at);
      wait_for_products(hooks, step, at);
      pass_turn();

      release_inputs(at);
      // Before make_weights, which starts this row's softmax anew.
      if constexpr (FirstTile) write_previous_results(hooks, at, ready);
      move_on(at, ready);
      add_bias(step.scores, bias, at);
      hooks.template make_weights<FirstTile>(*this, step, row);
      // The forward kernel converts the next tile of the bias here, in the shadow of the exponentials.
      if (at.ends_tile() && !L::kBackward) convert_bias(bias), pin(bias);
    }
    hooks.after_tile();
    previous_tile_was_first_ = FirstTile;
  }

  // ---- The phases of a step ----

  // Comes before the turn, since a group that waited for memory during its turn would hold up all the others.
  template <class Hooks>
  SIDELONG_DEVICE void enter_row(Hooks& hooks, int row, const Ready& ready) {
    if (!ready.next_owned_row) shared_.owned.wait_until_full(row);
    hooks.start_row_sums(row);
  }

  // This step's scores and the previous step's accumulation, as one batch. What the threads do between the two is free,
  // as the tensor cores are already busy with the first.
  template <class Hooks, class Index>
  SIDELONG_DEVICE Ready issue_products(Hooks& hooks, typename Hooks::Step& step, Scores& bias, const Index& at) {
    if (at.starts_tile()) hooks.before_next_products(at.follows);
    hooks.pin_accumulators(at.previous_row());
    mma_begin();
    hooks.issue_scores(step, *this, at.row, at.tiles_left <= work_.masked);

    const Ready ready{.result_slot = Index::kFirstTile && shared_.results.is_full(),
                      .next_stage = at.ends_tile() && shared_.stages.next(stage_stride(at.tiles_left)).is_full(),
                      .next_owned_row = Index::kFirstTile && !at.ends_tile() && shared_.owned.is_full(at.row + 1)};
    if (at.starts_tile()) {
      hooks.during_next_products(at.follows);
      if (L::kBackward) convert_bias(bias);  // backward, the threads' arithmetic is the longer half of a step
    }

    // The previous step overwrites its accumulators if it was in a first tile.
    const bool overwrites = at.starts_tile() ? previous_tile_was_first_ : Index::kFirstTile;
    hooks.issue_accumulation(at.previous_row(), previous_streamed_, overwrites);
    mma_commit();
    return ready;
  }

  // Bookkeeping, in time that would be spent waiting. None of it may touch the registers of the products.
  template <class Hooks, class Index>
  SIDELONG_DEVICE void work_behind_products(Hooks& hooks, const Index& at) {
    if (Index::kFirstTile) hooks.continue_row_sums(at.row);
    // After during_next_products, which still belongs to the previous tile.
    if (at.starts_tile()) hooks.begin_tile(work_, Index::kFirstTile);
    // Only the last row needs the strides, and row 0 has enough to do.
    if (Index::kFirstTile && at.row == 1) find_stage_strides();
    if (kReleasesDuringProducts && at.row == 0) release_bias();
    // Not in row 0, whose products still read the previous stage.
    if (kReleasesDuringProducts && at.row == 1) previous_stage_.arrive(at.follows);
  }

  // For both, since this step's weights go into the registers from which the accumulation reads the previous ones.
  template <class Hooks, class Index>
  SIDELONG_DEVICE void wait_for_products(Hooks& hooks, typename Hooks::Step& step, const Index& at) {
    mma_wait();
    step.pin(), hooks.pin_accumulators(at.previous_row());
  }

  // Row 0's products were the last to read the previous stage, and this tile of the bias is in registers by now. An
  // owned row is free after the last streamed tile. This comes after pass_turn, so that the next group does not wait
  // for it.
  template <class Index>
  SIDELONG_DEVICE void release_inputs(const Index& at) {
    if (!kReleasesDuringProducts && at.starts_tile()) previous_stage_.arrive(at.follows), release_bias();
    shared_.owned.empty(at.row).arrive(at.tiles_left == 1);
  }

  // This row's accumulators still hold the previous work tile's results. The next step's products overwrite them.
  template <class Hooks, class Index>
  SIDELONG_DEVICE void write_previous_results(Hooks& hooks, const Index& at, const Ready& ready) {
    hand_over(ready.result_slot, [&] {
      if (at.follows) hooks.write_results(*this, at.row);
    });
  }

  // Remembers the streamed tile that this step's weights will multiply. A tile's last step also moves to the next
  // stage, and must do so before add_bias, since that stage's barrier covers the next tile of the bias too.
  template <class Index>
  SIDELONG_DEVICE void move_on(const Index& at, const Ready& ready) {
    previous_streamed_ = streamed(0, at.row);
    if (!at.ends_tile()) return;
    previous_stage_ = shared_.stages.empty();
    shared_.stages.advance(stage_stride(at.tiles_left));
    if (!ready.next_stage) shared_.stages.wait_until_full();
  }

  // Turns scores into logits in base 2. After its last use the bias's registers are refilled at once, so that the loads
  // pass under the exponentials.
  template <class Index>
  SIDELONG_DEVICE void add_bias(Scores& scores, Scores& bias, const Index& at) const {
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) scores[i] = fmaf(scores[i], shared_.p.scale_log2e, bias[i]);
    if (at.ends_tile()) load_bias(bias);
  }

  // ---- Between work tiles ----

  // Does for the last step what the next one would have done.
  template <class Hooks>
  SIDELONG_DEVICE void drain(Hooks& hooks) {
    hooks.before_next_products(true), hooks.during_next_products(true);
    hooks.pin_accumulators(kLastRow);
    mma_begin();
    hooks.issue_accumulation(kLastRow, previous_streamed_, previous_tile_was_first_);
    mma_commit();
    mma_wait();
    hooks.pin_accumulators(kLastRow);
    previous_stage_.arrive();
  }

  // In a work tile with no tokens for this group, it still takes its turns and releases its slots, which the others
  // wait for. If it `has_results`, it writes them meanwhile. Returns false if this was the empty work tile that ends an
  // attempt.
  template <class Hooks>
  SIDELONG_DEVICE bool sit_out(Hooks& hooks, bool has_results) {
    const bool ends_attempt = work_.tiles <= 0;
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) {
      if (!ends_attempt) {
        if (r == 0) find_stage_strides(), skip_stage(stage_stride(work_.tiles));
        shared_.owned.wait_until_full(r);
        shared_.owned.empty(r).arrive();
        wait_for_turn(), pass_turn();
      }
      hand_over(false, [&] {
        if (has_results) hooks.start_row_sums(r), hooks.continue_row_sums(r), hooks.write_results(*this, r);
      });
    }
    if (ends_attempt) return false;
    for (int left = work_.tiles - 1; left > 0; --left) {
      skip_stage(stage_stride(left));
      for (int r = 0; r < L::kRows; ++r) wait_for_turn(), pass_turn();
    }
    next_work_tile();
    return true;
  }

  // Passes one row of the previous work tile's results to the epilogue. Every group arrives, even if write() writes
  // nothing. In this ring, as in all the others, consumers wait for "full" and arrive at "empty", although here they
  // are the ones who write.
  template <class Write>
  SIDELONG_DEVICE void hand_over(bool slot_is_ready, Write write) {
    if (!results_due_) return;
    if (!slot_is_ready) shared_.results.wait_until_full();
    write();
    shared_.results.empty().arrive();
    shared_.results.advance();
  }

  SIDELONG_DEVICE void next_work_tile() {
    results_due_ = 1;
    shared_.owned.advance();
    release_work_tile();
  }

  SIDELONG_DEVICE void release_work_tile() {
    shared_.work_tiles.empty().arrive();
    shared_.work_tiles.advance();
    read_work_tile();
  }

  // The shuffles tell the compiler that the values are uniform across the warp.
  SIDELONG_DEVICE void read_work_tile() {
    shared_.work_tiles.wait_until_full();
    work_ = shared_.work(shared_.work_tiles);
    work_.groups = __shfl_sync(kFullWarp, work_.groups, 0);
    work_.masked = __shfl_sync(kFullWarp, work_.masked, 0);
    work_.tiles = __shfl_sync(kFullWarp, work_.tiles, 0);
    if (L::kStraddles) work_.split = __shfl_sync(kFullWarp, work_.split, 0);
  }

  // ---- The stages ----
  //
  // A work tile that straddles two sets has two stages for each streamed tile, one for each set. A group uses only its
  // own.

  SIDELONG_DEVICE bool has_second_stage(int split) const { return L::kStraddles && split > 0 && group_ >= split; }

  // The distance to this group's next stage.
  SIDELONG_DEVICE int stage_stride(int tiles_left) const {
    return !L::kStraddles ? 1 : tiles_left > 1 ? stride_within_ : stride_to_next_;
  }

  // The stride out of a work tile depends on the next one, so this looks ahead in that ring. The scheduler lists that
  // one before it stores the previous results, so the wait is normally over at once.
  SIDELONG_DEVICE void find_stage_strides() {
    if constexpr (L::kStraddles) {
      const auto next = shared_.work_tiles.next();
      next.wait_until_full();
      stride_within_ = work_.split > 0 ? 2 : 1;
      stride_to_next_ = stride_within_ - has_second_stage(work_.split) +
                        has_second_stage(__shfl_sync(kFullWarp, shared_.work(next).split, 0));
    }
  }

  SIDELONG_DEVICE void skip_stage(int stride) {
    shared_.stages.wait_until_full();
    shared_.stages.empty().arrive();
    shared_.stages.advance(stride);
    release_bias();
  }

  SIDELONG_DEVICE void release_bias() {
    shared_.bias.empty().arrive();
    shared_.bias.advance(L::kGroups);
  }

  // ---- Ping-pong ----
  //
  // A group has the tensor cores from issuing a step's products until they finish, and then hands them to the next.
  // Left alone, the groups fall into step: all want the tensor cores, and then all want the exponential unit.
  // keep_order stops ptxas from moving the exponentials into the turn.

  SIDELONG_DEVICE void wait_for_turn() const {
    keep_order();
    wait_for_group(1 + group_);
  }
  SIDELONG_DEVICE void pass_turn() const {
    signal_group(group_ == L::kGroups - 1 ? 1 : 2 + group_);
    keep_order();
  }

  WorkTile work_{};
  int stride_within_ = 1;
  int stride_to_next_ = 1;
  Operand previous_streamed_{};  // the tile of the previous step
  Barrier previous_stage_{};     // the "empty" barrier of the previous tile's stage
  // These two are flags. A bool would take a vector register.
  int previous_tile_was_first_ = 1;
  int results_due_ = 0;  // a work tile came before this one in the attempt
};

}  // namespace sidelong::pair::sm90
