// The hooks of the forward kernel, which owns q and streams k and v:
//
//   S = q k^T,   P = 2^(logits - row maximum),   O += P v
#pragma once

#include "ops/pair_attention/sm90/hooks.cuh"

namespace sidelong::pair::sm90 {

// The softmax of one thread's two queries in one row, over the keys so far. Logits are in base 2.
//
// Subtracting any constant gives the same softmax while the weights stay in range. So the row maximum is lazy: it is
// the largest logit of the first tile, and is raised only when a later tile's weights outgrow their type. That tile is
// then weighed again. Without HasRowMax nothing is subtracted at all.
template <class T, int Dim, bool HasRowMax>
struct RunningSoftmax {
  Features<Dim> out = {};
  float row_max[2] = {};
  float sum[2] = {};  // over this thread's keys only

  template <bool First>
  SIDELONG_DEVICE void weigh(Weights& weights, const Scores& logits) {
    float added[2];
    if (!HasRowMax || !First) exponentiate(weights, added, logits);
    if (HasRowMax && (First || __any_sync(kFullWarp, fmaxf(added[0], added[1]) > kWeightLimit<T>) != 0)) {
      raise_row_max<First>(logits);
      exponentiate(weights, added, logits);
    }
    for (int side = 0; side < 2; ++side) sum[side] = First ? added[side] : sum[side] + added[side];
  }

 private:
  template <bool First>
  SIDELONG_DEVICE void raise_row_max(const Scores& logits) {
    float largest[2] = {First ? kLowestRowMax : row_max[0], First ? kLowestRowMax : row_max[1]};
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) largest[side_of(i)] = fmaxf(largest[side_of(i)], logits[i]);
    float factor[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      largest[side] = max_across(largest[side], kQuad);
      factor[side] = fast_exp2(row_max[side] - largest[side]);
      row_max[side] = largest[side];
      sum[side] *= factor[side];
    }
#pragma unroll
    for (int i = 0; i < Dim / 2 && !First; ++i) out[i] *= factor[side_of(i)];
  }

  SIDELONG_DEVICE void exponentiate(Weights& weights, float (&added)[2], const Scores& logits) const {
#pragma unroll
    for (int i = 0; i < kThreadScores; i += 2) {
      const float first = fast_exp2(HasRowMax ? logits[i] - row_max[side_of(i)] : logits[i]);
      const float second = fast_exp2(HasRowMax ? logits[i + 1] - row_max[side_of(i)] : logits[i + 1]);
      added[side_of(i)] = i < 4 ? first + second : added[side_of(i)] + (first + second);
      weights[i / 2] = pack<T>(first, second);
    }
  }
};

// bfloat16 has the range for logits from about -60 to 126 with no row maximum, which saves an instruction a score and
// a branch a step. So its first attempt takes none; see Scheduler.
template <class Type, int Dim, bool WideBias, bool HasRowMax = std::is_same_v<Type, Half>>
struct Forward {
  using T = Type;
  using Retry = std::conditional_t<HasRowMax, void, Forward<T, Dim, WideBias, true>>;
  using L = Layout<Kernel::kForward, Dim, WideBias>;
  using Products = TileProducts<T, Dim>;

  struct Step {
    Scores scores;
    SIDELONG_DEVICE void pin() { cuda::pin(scores); }
  };

  const Parameters& p;
  RunningSoftmax<T, Dim, HasRowMax> rows[L::kRows];
  Weights weights = {};
  float received[2] = {};  // from the last round of shuffles

  SIDELONG_DEVICE void issue_scores(Step& step, const GroupView<T, L>& view, int r, bool masked) {
    Products::dot(step.scores, view.owned(0, r), view.streamed(0, r));
    if (masked) add_doubled_dot(step.scores, view.constant_addends(), view.streamed_addends(r));
  }

  template <bool First>
  SIDELONG_DEVICE void make_weights(const GroupView<T, L>& /*view*/, Step& step, int r) {
    rows[r].template weigh<First>(weights, step.scores);
  }

  SIDELONG_DEVICE void issue_accumulation(int r, Operand streamed, bool starts) {
    Products::add_weighted(rows[r].out, weights, streamed + L::kStreamedTensorBytes, starts);
  }
  SIDELONG_DEVICE void pin_accumulators(int r) { pin(rows[r].out), pin(weights); }

  // Each thread of a quad has a part of its two queries' sums. Two rounds of shuffles add them up.
  SIDELONG_DEVICE void start_row_sums(int r) {
    for (int side = 0; side < 2; ++side) received[side] = __shfl_xor_sync(kFullWarp, rows[r].sum[side], 1);
  }
  SIDELONG_DEVICE void continue_row_sums(int r) {
    for (int side = 0; side < 2; ++side) {
      rows[r].sum[side] += received[side];
      received[side] = __shfl_xor_sync(kFullWarp, rows[r].sum[side], 2);
    }
  }

  SIDELONG_DEVICE void write_results(const GroupView<T, L>& view, int r) {
    const float sums[] = {rows[r].sum[0] + received[0], rows[r].sum[1] + received[1]};
    auto& softmax = rows[r];
    if (__builtin_expect(p.problem.gate.data != nullptr, 0)) {
      Features<Dim> gate;
      view.get_gate(gate);
#pragma unroll
      for (int i = 0; i < Dim / 2; ++i) softmax.out[i] *= sigmoid(gate[i]);
    }
    const auto inverse = [](float sum) { return sum == 0 ? 0 : fast_reciprocal(sum); };
    view.put_result(0, softmax.out, inverse(sums[0]), inverse(sums[1]));
    view.put_sums(softmax.row_max, sums);
  }

  SIDELONG_DEVICE void begin_tile(const WorkTile& /*work*/, bool /*first*/) {}
  SIDELONG_DEVICE void after_tile() {}
  SIDELONG_DEVICE void before_next_products(bool /*follows*/) {}
  SIDELONG_DEVICE void during_next_products(bool /*follows*/) {}
};

}  // namespace sidelong::pair::sm90
