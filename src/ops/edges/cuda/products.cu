// The walks with no softmax: Dot, Sums, SumAndTally and SlopeSum. lane.cuh says who does what.
#include "ops/edges/cuda/lane.cuh"

namespace sidelong::edges {
namespace {

template <class V>
__global__ void __launch_bounds__(kThreads, V::blocks())
    dot_kernel(const __grid_constant__ Dot p, const Spread spread) {
  constexpr int kCount = V::in_flight(1);
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values own;
  lane.load_own(p.own, own);
  if (p.weight) lane.weigh(p.weight, own);
  const auto source = lane.source(p.other);

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Lane<V>::Gathered others[kCount];
    Scalar scores[kCount];
    float dots[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      others[i] = lane.gather(source, links[i]);
      if (!V::kPlain && p.outer) scores[i] = Scalar(p.scores, links[i], lane.head);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) dots[i] = lane.dot(own, others[i]);
    lane.sum_over_head(dots);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      lane.store_scalar(p.out, links[i], dots[i]);
      if (!V::kPlain) lane.store(p.outer, links[i].edge, own, scores[i].value(p.scores));
    }
  });
}

// A lane's part of one Sum. Scores in float32 take fewer instructions than those of a type known only at run time.
template <class V, bool FloatScores>
class Summer {
 public:
  struct Term {
    typename Lane<V>::Gathered other;
    std::conditional_t<FloatScores, float, Scalar> score;
  };

  SIDELONG_DEVICE Summer(const Sum& p, const Lane<V>& lane)
      : p_(p), source_(lane.source(p.other)), scores_(p.scores, lane.head) {}

  SIDELONG_DEVICE Term load(const Lane<V>& lane, const Link& link) const {
    if constexpr (FloatScores) {
      return {lane.gather(source_, link), scores_.load(link.edge)};
    } else {
      return {lane.gather(source_, link), Scalar(p_.scores, link, lane.head)};
    }
  }

  SIDELONG_DEVICE void add(const Term& term) {
    if constexpr (FloatScores) {
      Lane<V>::add(total_, term.score, term.other);
    } else {
      Lane<V>::add(total_, term.score.value(p_.scores), term.other);
    }
  }

  SIDELONG_DEVICE void store(const Lane<V>& lane) const { lane.store(p_.out, total_); }

 private:
  const Sum& p_;
  typename Lane<V>::Source source_;
  typename Lane<V>::Floats scores_;
  typename Lane<V>::Values total_ = {};
};

// Takes one sum, or two over the same side together.
template <class V, bool FloatScores, bool Together>
__global__ void __launch_bounds__(kThreads, V::blocks())
    sum_kernel(const __grid_constant__ Sums all, const Spread spread) {
  constexpr int kCount =
      std::min(V::in_flight(Together ? 2 : 1), 4);  // more would mostly lie past the end of short tasks
  const Sum& p = all.sums[Together ? 0 : blockIdx.y];
  const Lane<V> lane(p.side, all.walk.dim, spread);
  Summer<V, FloatScores> first(p, lane), second(all.sums[1], lane);

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Summer<V, FloatScores>::Term terms[kCount][2];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      terms[i][0] = first.load(lane, links[i]);
      if (Together) terms[i][1] = second.load(lane, links[i]);
    }
#pragma unroll
    for (const auto& of_link : terms) {
      first.add(of_link[0]);
      if (Together) second.add(of_link[1]);
    }
  });
  first.store(lane);
  if (Together) second.store(lane);
}

template <class V>
__global__ void __launch_bounds__(kThreads, V::blocks())
    sum_and_tally_kernel(const __grid_constant__ SumAndTally p, const Spread spread) {
  constexpr int kCount = std::min(V::in_flight(1), 4);
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  Summer<V, true> summer(p.sum, lane);
  const typename Lane<V>::Floats all_tallied(p.tallied, lane.head);
  float tally = 0;

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Summer<V, true>::Term terms[kCount];
    float tallied[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      terms[i] = summer.load(lane, links[i]);
      tallied[i] = all_tallied.load(links[i].edge);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      summer.add(terms[i]);
      tally += tallied[i];
    }
  });
  summer.store(lane);
  lane.store_scalar(p.tally, tally);
}

template <class V>
__global__ void __launch_bounds__(kThreads, V::blocks())
    slope_sum_kernel(const __grid_constant__ SlopeSum p, const Spread spread) {
  constexpr int kCount = std::min(V::in_flight(2), 4);
  const Lane<V> lane(p.walk.side, p.walk.dim, spread);
  typename Lane<V>::Values k, weight, total = {};
  lane.load_own(p.k, k);
  lane.load_weight(p.weight, weight);
  const auto queries = lane.source(p.q, p.edge_key);
  const auto all_grads = lane.source(p.grad_out, {});
  const typename Lane<V>::Floats all_scores(p.scores, lane.head), all_value_weights(p.value_weights, lane.head);

  lane.template for_each_batch<kCount>([&](const Link(&links)[kCount]) {
    typename Lane<V>::Gathered others[kCount];
    typename Lane<V>::Row grads[kCount];
    float scores[kCount], value_weights[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Link to_value = p.grad_out ? links[i] : Link{kNone, kNone};
      others[i] = lane.gather(queries, links[i]);
      grads[i] = lane.gather(all_grads, {to_value.other, kNone}).point;
      scores[i] = all_scores.load(links[i].edge);
      value_weights[i] = all_value_weights.load(to_value.edge);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float if_positive = scores[i], if_negative = scores[i] * p.negative_slope;
#pragma unroll
      for (int c = 0; c < V::kValues; ++c) {
        const float key = V::kPlain ? k[c] : k[c] + others[i].edge[c];  // rounded as the walks by target round it
        total[c] = fmaf(others[i].point[c] + key > 0 ? if_positive : if_negative, weight[c], total[c]);
        total[c] = fmaf(value_weights[i], grads[i][c], total[c]);
      }
    }
  });
  lane.store(p.out, total);
}

}  // namespace

void launch(const SumAndTally& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return sum_and_tally_kernel<V>; });
}

void launch(const SlopeSum& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue,
              []<class V>(V /*variant*/) { return slope_sum_kernel<V>; });
}

void launch(const Dot& p, Form form, const cuda::Queue& queue) {
  launch_walk(p, p.walk, form, p.walk.side.task_count(), queue, []<class V>(V /*variant*/) { return dot_kernel<V>; });
}

void launch(const Sums& all, Form form, const cuda::Queue& queue) {
  std::int64_t tasks = 0;
  bool float_scores = form == Form::kPlain;  // the other forms are too rare for kernels of their own
  for (const Sum& p : std::span(all.sums, all.count)) {
    tasks = std::max(tasks, p.side.task_count());
    float_scores = float_scores && p.scores.type == DataType::kFloat32;
  }
  const bool together = float_scores && all.count == 2 && all.sums[0].side.tasks == all.sums[1].side.tasks;
  const auto kernel_of = [&]<class V>(V /*variant*/) {
    if (together) return sum_kernel<V, V::kPlain, V::kPlain>;
    return float_scores ? sum_kernel<V, V::kPlain, false> : sum_kernel<V, false, false>;
  };
  launch_walk(all, all.walk, form, tasks, queue, kernel_of, together ? 1 : all.count);
}

}  // namespace sidelong::edges
