// The forward sweep: a block owns queries and streams k and v.
#pragma once

#include "pair_attention/sm90/pipeline.cuh"

namespace sidelong::pair::sm90 {

// The softmax of one thread's two queries in one row, over the keys so far. Logits are in base 2.
//
// Any shift gives the same softmax as long as the weights stay in range. bfloat16 has the range to start with none,
// which saves an instruction a score. Otherwise the shift is the largest logit of the first tile, and moves only when a
// later tile's weights outgrow their type. A tile whose weights are out of range is weighed again from its logits.
template <class T, int Dim>
struct RunningSoftmax {
  static constexpr bool kAlwaysShifted = std::is_same_v<T, Half>;
  // Of a sum of 16 weights with no shift. Both leave float32 room for the sum of weights times values.
  static constexpr float kLeast = 0x1p-60F;
  static constexpr float kMost = 0x1p80F;

  Features<Dim> out = {};
  float shift[2] = {};
  float sum[2] = {};  // over this thread's keys only

  // add_bias(scale) makes the logits.
  template <bool First, class AddBias>
  SIDELONG_DEVICE void weigh(Weights& weights, const Scores& logits, float scale, AddBias add_bias, int& shifted) {
    float added[2];
    if (First) shift[0] = shift[1] = 0;
    const auto accept = [&] {
      for (int side = 0; side < 2; ++side) sum[side] = First ? added[side] : sum[side] + added[side];
    };
    if (!kAlwaysShifted && (First || __builtin_expect(shifted == 0, 1))) {
      add_bias(scale);
      exponentiate<false>(weights, added, logits);
      const bool outside = fmaxf(added[0], added[1]) > kMost || (First && fminf(added[0], added[1]) < kLeast);
      if (__builtin_expect(__any_sync(kFullWarp, outside) == 0, 1)) return accept();
    } else {
      // Or the two branches would share their logits, and the first could not overlap them with its exponentials.
      if (!kAlwaysShifted) asm volatile("" : "+f"(scale));
      add_bias(scale);
      if (!First) exponentiate<true>(weights, added, logits);
      if (!First && __any_sync(kFullWarp, fmaxf(added[0], added[1]) > kWeightLimit<T>) == 0) return accept();
    }
    shifted = 1;
    raise_shift<First>(logits);
    exponentiate<true>(weights, added, logits);
    accept();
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

  template <bool Shifted>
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

template <class Type, int Dim, bool WideBias>
struct ForwardSweep {
  using T = Type;
  using L = Layout<Sweep::kForward, Dim, WideBias>;
  using Products = TileProducts<T, Dim>;

  struct Step {
    Scores scores;
    SIDELONG_DEVICE void pin() { hopper::pin(scores); }
  };

  const SweepParameters& p;
  RunningSoftmax<T, Dim> rows[L::kRows];
  Weights weights = {};
  float received[2] = {};
  int shifted = 0;  // in any row or lane of the warp

  SIDELONG_DEVICE void start_tile(const Work& /*work*/, bool /*first*/) {}
  SIDELONG_DEVICE void end_tile(int /*part*/, bool /*when*/ = true) {}

  SIDELONG_DEVICE void score(Step& step, const GroupView<T, L>& view, int r, bool masked) {
    Products::dot(step.scores, view.owned(0, r), view.streamed(0, r));
    if (masked) add_doubled_dot(step.scores, view.constant_terms(), view.streamed_terms(r));
  }

  template <bool First, class AddBias>
  SIDELONG_DEVICE void weigh(const GroupView<T, L>& /*view*/, Step& step, int r, AddBias add_bias) {
    if (First && r == 0) shifted = 0;
    rows[r].template weigh<First>(weights, step.scores, p.scale_log2e, add_bias, shifted);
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
    RunningSoftmax<T, Dim>& softmax = rows[r];
    if (p.problem.gate) {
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
