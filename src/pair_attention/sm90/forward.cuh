// The forward sweep: a block owns queries and streams k and v.
#pragma once

#include "pair_attention/sm90/pipeline.cuh"

namespace sidelong::pair::sm90 {

// The softmax of one thread's two queries in one row, over the keys so far. Logits are in base 2.
//
// Any shift gives the same softmax as long as the weights stay in range. If Shifted, it is the largest logit of the
// first tile, and moves only when a later tile's weights outgrow their type; that tile is then weighed again.
template <class T, int Dim, bool Shifted>
struct RunningSoftmax {
  Features<Dim> out = {};
  float shift[2] = {};
  float sum[2] = {};  // over this thread's keys only

  template <bool First>
  SIDELONG_DEVICE void weigh(Weights& weights, const Scores& logits) {
    float added[2];
    if (!Shifted || !First) exponentiate(weights, added, logits);
    if (Shifted && (First || __any_sync(kFullWarp, fmaxf(added[0], added[1]) > kWeightLimit<T>) != 0)) {
      raise_shift<First>(logits);
      exponentiate(weights, added, logits);
    }
    for (int side = 0; side < 2; ++side) sum[side] = First ? added[side] : sum[side] + added[side];
  }

 private:
  template <bool First>
  SIDELONG_DEVICE void raise_shift(const Scores& logits) {
    float largest[2] = {First ? kNoShift : shift[0], First ? kNoShift : shift[1]};
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) largest[side_of(i)] = fmaxf(largest[side_of(i)], logits[i]);
    float factor[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      largest[side] = max_across(largest[side], kQuad);
      factor[side] = fast_exp2(shift[side] - largest[side]);
      shift[side] = largest[side];
      sum[side] *= factor[side];
    }
#pragma unroll
    for (int i = 0; i < Dim / 2 && !First; ++i) out[i] *= factor[side_of(i)];
  }

  SIDELONG_DEVICE void exponentiate(Weights& weights, float (&added)[2], const Scores& logits) const {
#pragma unroll
    for (int i = 0; i < kThreadScores; i += 2) {
      const float first = fast_exp2(Shifted ? logits[i] - shift[side_of(i)] : logits[i]);
      const float second = fast_exp2(Shifted ? logits[i + 1] - shift[side_of(i)] : logits[i + 1]);
      added[side_of(i)] = i < 4 ? first + second : added[side_of(i)] + (first + second);
      weights[i / 2] = pack<T>(first, second);
    }
  }
};

// bfloat16 has the range for logits within about -40 and 85 with no shift, which saves an instruction a score and a
// branch a step. So it tries that first; see ResultStore::is_in_range.
template <class Type, int Dim, bool WideBias, bool Shifted = std::is_same_v<Type, Half>>
struct ForwardSweep {
  using T = Type;
  using Retry = std::conditional_t<Shifted, void, ForwardSweep<T, Dim, WideBias, true>>;
  using L = Layout<Sweep::kForward, Dim, WideBias>;
  using Products = TileProducts<T, Dim>;

  struct Step {
    Scores scores;
    SIDELONG_DEVICE void pin() { hopper::pin(scores); }
  };

  const SweepParameters& p;
  RunningSoftmax<T, Dim, Shifted> rows[L::kRows];
  Weights weights = {};
  float received[2] = {};

  SIDELONG_DEVICE void start_tile(const Work& /*work*/, bool /*first*/) {}
  SIDELONG_DEVICE void end_tile(int /*part*/, bool /*when*/ = true) {}

  SIDELONG_DEVICE void score(Step& step, const GroupView<T, L>& view, int r, bool masked) {
    Products::dot(step.scores, view.owned(0, r), view.streamed(0, r));
    if (masked) add_doubled_dot(step.scores, view.constant_terms(), view.streamed_terms(r));
  }

  template <bool First, class AddBias>
  SIDELONG_DEVICE void weigh(const GroupView<T, L>& /*view*/, Step& step, int r, AddBias add_bias) {
    add_bias();
    rows[r].template weigh<First>(weights, step.scores);
  }

  SIDELONG_DEVICE void add(int r, Operand streamed, bool starts) {
    Products::add_weighted(rows[r].out, weights, streamed + L::kStreamedTensorBytes, starts);
  }
  SIDELONG_DEVICE void pin_sums(int r) { pin(rows[r].out), pin(weights); }

  // Adds up the sums of a quad, without waiting for a shuffle.
  SIDELONG_DEVICE void prepare_write(int r, int round) {
    for (int side = 0; side < 2; ++side) {
      if (round > 0) rows[r].sum[side] += received[side];
      received[side] = __shfl_xor_sync(kFullWarp, rows[r].sum[side], 1 << round);
    }
  }

  SIDELONG_DEVICE void write(const GroupView<T, L>& view, int r) {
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
    view.put_sums(softmax.shift, sums);
  }
};

}  // namespace sidelong::pair::sm90
