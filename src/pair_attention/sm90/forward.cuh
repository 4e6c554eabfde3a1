// The forward sweep: a block owns queries and streams k and v.
#pragma once

#include "pair_attention/sm90/pipeline.cuh"

namespace sidelong::pair::sm90 {

// The softmax of one thread's two queries in one row, over the keys so far. Logits are in base 2.
//
// Any shift gives the same softmax as long as the weights stay in range. So the shift is the largest logit
// of the first tile, and moves only when a later tile's weights outgrow their type; that tile is then weighed
// again from its logits. Most tiles never look for a maximum.
template <class T, int Dim>
struct RunningSoftmax {
  Features<Dim> out = {};
  float shift[2] = {kNoShift, kNoShift};
  float sum[2] = {};  // over this thread's keys only

  SIDELONG_DEVICE void raise_shift(const Scores& logits) {
    float largest[2] = {shift[0], shift[1]};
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
    for (int i = 0; i < Dim / 2; ++i) out[i] *= factor[side_of(i)];
  }

  SIDELONG_DEVICE void exponentiate(Weights& weights, float (&added)[2], const Scores& logits) const {
#pragma unroll
    for (int i = 0; i < kThreadScores; i += 2) {
      const float first = fast_exp2(logits[i] - shift[side_of(i)]);
      const float second = fast_exp2(logits[i + 1] - shift[side_of(i)]);
      added[side_of(i)] = i < 4 ? first + second : added[side_of(i)] + (first + second);
      weights[i / 2] = pack<T>(first, second);
    }
  }

  SIDELONG_DEVICE void weigh(Weights& weights, Scores& scores, const Scores& bias, float scale, bool first_tile) {
#pragma unroll
    for (int i = 0; i < kThreadScores; ++i) scores[i] = fmaf(scores[i], scale, bias[i]);
    float added[2];
    bool raise = first_tile;
    if (!first_tile) {
      exponentiate(weights, added, scores);
      raise = __any_sync(kFullWarp, fmaxf(added[0], added[1]) > kWeightLimit<T>);
    }
    if (__builtin_expect(raise, first_tile)) {
      raise_shift(scores);
      exponentiate(weights, added, scores);
    }
    sum[0] += added[0];
    sum[1] += added[1];
  }
};

template <class T, int Dim>
SIDELONG_DEVICE void write_row(const SweepParameters& p, const Item& item, int row, RunningSoftmax<T, Dim>& softmax) {
  const Problem& problem = p.problem;
  if (problem.gate) {
    Features<Dim> gate;
    GlobalTile<T, Dim>(problem.gate, item.batch, row, item.head, item.token()).load(gate);
#pragma unroll
    for (int i = 0; i < Dim / 2; ++i) softmax.out[i] *= sigmoid(gate[i]);
  }
  const float sums[] = {sum_across(softmax.sum[0], kQuad), sum_across(softmax.sum[1], kQuad)};
  const auto inverse = [](float sum) { return sum == 0 ? 0 : fast_reciprocal(sum); };
  GlobalTile<T, Dim>(problem.out, item.batch, row, item.head, item.token())
      .store(softmax.out, inverse(sums[0]), inverse(sums[1]));

  const int side = group_thread() % kQuad;
  const int query = item.token() + token_of(group_thread(), side);
  if (side >= 2 || row >= problem.rows || query >= problem.queries) return;
  const float lse = kLn2 * (side == 0 ? softmax.shift[0] + __log2f(sums[0]) : softmax.shift[1] + __log2f(sums[1]));
  p.offsets.write_lse(problem, item.batch, row, item.head, query, lse, 0);
}

template <class T, class L>
__global__ __launch_bounds__(L::kThreads, 1) void forward_sweep(const __grid_constant__ SweepParameters p) {
  using Products = TileProducts<T, L::kDim>;
  run_pipeline<T, L>(p, [&](Consumer<T, L>& consumer) {
    RunningSoftmax<T, L::kDim> rows[L::kRows];
    Scores bias = {};
    Weights weights;  // these two are of the step before
    Operand values;
    const auto take_stage = [&]<bool First>() {
      consumer.wait_for_stage();
      consumer.load_bias(bias);
#pragma unroll
      for (int r = 0; r < L::kRows; ++r) {
        auto& last = rows[(r + L::kRows - 1) % L::kRows].out;
        const bool add_last = !First || r > 0;
        Scores scores;
        consumer.take_turn();
        if (add_last) pin(last), pin(weights);
        mma_begin();
        Products::dot(scores, consumer.owned(0, r), consumer.streamed(0, r));
        add_doubled_dot(scores, consumer.constant_terms(), consumer.streamed_terms(r));
        if (add_last) Products::add_weighted(last, weights, values);
        mma_commit();
        if (r == 0) consumer.convert_bias(bias);
        mma_wait();
        pin(scores), pin(last);
        if (r == 0 && !First) consumer.release_last_stage();
        consumer.pass_turn();

        rows[r].weigh(weights, scores, bias, p.scale_log2e, First);
        values = consumer.streamed(1, r);
      }
      consumer.leave_stage();
    };
    take_stage.template operator()<true>();
    for (int tile = 1; tile < p.streamed_tiles; ++tile) take_stage.template operator()<false>();

    auto& last = rows[L::kRows - 1].out;
    pin(last), pin(weights);
    mma_begin();
    Products::add_weighted(last, weights, values);
    mma_commit();
    mma_wait();
    pin(last);

    const Item item = consumer.finish_item();
#pragma unroll
    for (int r = 0; r < L::kRows; ++r) write_row(p, item, item.row + r, rows[r]);
  });
}

}  // namespace sidelong::pair::sm90
