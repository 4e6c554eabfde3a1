// A block takes a set of queries that add to the same gradients, so that every sum has one writer and a fixed order:
//
//   the queries of one head of one row:    dq, dk, dv and that head's part of dmask
//   those that share a line of the bias:   that line of dbias
//
// First a warp takes a marked query and finds its softmax and delta. Then a warp takes a key, and its lanes the
// queries.
#include "ops/pair_attention/cuda/exact_backward.cuh"

namespace sidelong::pair {
namespace {

using cuda::kWarpSize, cuda::lane;

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kHeld = 512;  // queries in shared memory at once

SIDELONG_DEVICE int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

// The heads are numbered first, and then the lines of the bias.
class QuerySet {
 public:
  SIDELONG_HOST_DEVICE static std::int64_t heads(const Problem& p) { return p.batch * p.rows * p.heads; }
  SIDELONG_HOST_DEVICE static std::int64_t count(const Problem& p, const Gradients& g) {
    return heads(p) + (g.pair_bias ? p.bias_planes() * p.queries : 0);
  }

  SIDELONG_DEVICE QuerySet(const Problem& p, std::int64_t number)
      : p_(p), is_head_(number < heads(p)), number_(is_head_ ? number : number - heads(p)) {}

  SIDELONG_DEVICE bool is_head() const { return is_head_; }
  SIDELONG_DEVICE std::int64_t number() const { return number_; }
  SIDELONG_DEVICE int size() const { return static_cast<int>(is_head_ ? p_.queries : heads(p_) / p_.bias_planes()); }

  SIDELONG_DEVICE Query operator[](int i) const {
    const auto rows = static_cast<int>(p_.rows);
    const auto all_heads = static_cast<int>(p_.heads);
    if (is_head_) {
      const auto head = static_cast<int>(number_);
      return {head / all_heads / rows, head / all_heads % rows, head % all_heads, i};
    }
    // Of batch and head, the plane gives those that the bias has, and `i` the others.
    const auto plane = static_cast<int>(number_ / p_.queries);
    const auto plane_heads = static_cast<int>(p_.bias_heads());
    const int shared_heads = all_heads / plane_heads;
    return {plane / plane_heads + i / rows / shared_heads, i % rows, plane % plane_heads + i / rows % shared_heads,
            static_cast<int>(number_ % p_.queries)};
  }

 private:
  const Problem& p_;
  bool is_head_;
  std::int64_t number_;
};

// A key's weight P, and the gradient of its score, dS = P (dO . v - delta).
struct Score {
  float weight = 0;
  float grad = 0;
};

template <class T>
struct RedoneQuery {
  ExactSoftmax<T> softmax;
  float delta;

  SIDELONG_DEVICE Score score(const Problem& p, const Gradients& g, int key) const {
    const Query& query = softmax.query();
    const float weight = softmax.weight(p, key);
    if (weight == 0) return {};
    return {weight,
            weight * (dot_of_tokens(query.find<T>(g.out, query.index), query.find<T>(p.v, key), p.dim) - delta)};
  }
};

template <class T>
class Correction {
 public:
  SIDELONG_DEVICE Correction(const Problem& p, const Gradients& g, float* mask_sums, const QuerySet& set)
      : p_(p), g_(g), mask_sums_(mask_sums), set_(set) {}

  // For up to kHeld of the set's queries.
  SIDELONG_DEVICE void run(int first, int count) const {
    __shared__ bool marked[kHeld];
    __shared__ RedoneQuery<T> queries[kHeld];
    bool any = false;
    __syncthreads();  // the last run may still read both
    for (auto i = static_cast<int>(threadIdx.x); i < kHeld; i += kThreads) {
      const Query query = set_[first + i];
      marked[i] = i < count && *query.find<float>(p_.stats, query.index) == kRedone;
      any |= marked[i];
    }
    if (__syncthreads_or(any) == 0) return;
    for (int i = warp(); i < count; i += kWarps) {
      if (!marked[i]) continue;
      const RedoneQuery<T> query = start(set_[first + i]);
      if (lane() == 0) queries[i] = query;
      if (set_.is_head() && g_.q) write_grad_q(query);
    }
    __syncthreads();
    for (int key = warp(); key < p_.keys; key += kWarps) add_to_key(key, queries, marked, count);
  }

 private:
  // Delta is summed from the weights, not from the rounded output, so a key that has all the weight gets a dS of 0.
  SIDELONG_DEVICE RedoneQuery<T> start(const Query& query) const {
    RedoneQuery<T> result{ExactSoftmax<T>::of(p_, query), 0};
    float sum = 0;
    for (int key = lane(); key < p_.keys; key += kWarpSize) sum += result.score(p_, g_, key).grad;
    result.delta = cuda::sum_across(sum, kWarpSize) - (g_.lse ? *query.find<float>(g_.lse, query.index) : 0);
    return result;
  }

  SIDELONG_DEVICE void write_grad_q(const RedoneQuery<T>& redone) const {
    const Query& query = redone.softmax.query();
    TokenSum<T> grad_q(p_.dim);
    for (int key = lane(); key - lane() < p_.keys; key += kWarpSize) {
      grad_q.add(redone.score(p_, g_, key).grad, query.find<T>(p_.k, key));
    }
    grad_q.for_each(
        [&](int channel, float sum) { query.find<T>(g_.q, query.index)[channel] = static_cast<T>(sum * p_.scale); });
  }

  SIDELONG_DEVICE void add_to_key(int key, const RedoneQuery<T>* queries, const bool* marked, int count) const {
    TokenSum<T> grad_k(p_.dim), grad_v(p_.dim);
    float total = 0;
    for (int i = lane(); i - lane() < count; i += kWarpSize) {
      const Score score = marked[i] ? queries[i].score(p_, g_, key) : Score{};
      total += score.grad;
      if (!set_.is_head()) continue;
      const Query query = marked[i] ? queries[i].softmax.query() : Query{};
      if (g_.k) grad_k.add(score.grad, query.find<T>(p_.q, query.index));
      if (g_.v) grad_v.add(score.weight, query.find<T>(g_.out, query.index));
    }
    total = cuda::sum_across(total, kWarpSize);

    const Query any = set_[0];
    if (!set_.is_head()) {
      const Tensor& bias = g_.pair_bias;
      const auto at = plane_offset(bias, set_.number() / p_.queries) + bias.offset(0, 0, 0, any.index, key);
      if (lane() == 0) cuda::store(bias, at, cuda::load(bias, at) + total);
      return;
    }
    if (g_.k) add(grad_k, p_.scale, any.find<T>(g_.k, key));
    if (g_.v) add(grad_v, 1, any.find<T>(g_.v, key));
    if (mask_sums_ != nullptr && lane() == 0) mask_sums_[set_.number() * p_.keys + key] += total;
  }

  SIDELONG_DEVICE static void add(TokenSum<T>& sums, float factor, T* token) {
    sums.for_each([=](int channel, float sum) {
      token[channel] = static_cast<T>(fmaf(sum, factor, static_cast<float>(token[channel])));
    });
  }

  const Problem& p_;
  const Gradients& g_;
  float* mask_sums_;
  const QuerySet& set_;
};

template <class T>
__global__ __launch_bounds__(kThreads,
                             kBlocksPerMultiprocessor) void exact_backward_kernel(const __grid_constant__ Problem p,
                                                                                  const __grid_constant__ Gradients g,
                                                                                  float* mask_sums,
                                                                                  const std::uint8_t* found) {
  // The flags are ready: no kernel before this one lets the next start until the preprocess kernel has ended.
  bool any = false;
  for (auto i = static_cast<int>(threadIdx.x); i < FindRedone::blocks(p); i += kThreads) any |= found[i] != 0;
  any = __syncthreads_or(any) != 0;
  if (any || blockIdx.x == 0) cuda::wait_for_previous_kernel();
  if (!any) return;

  for (std::int64_t number = blockIdx.x; number < QuerySet::count(p, g); number += gridDim.x) {
    const QuerySet set(p, number);
    for (int first = 0; first < set.size(); first += kHeld) {
      Correction<T>(p, g, mask_sums, set).run(first, min(kHeld, set.size() - first));
    }
  }
}

}  // namespace

void add_redone_gradients(const Frame& frame, const cuda::Queue& queue) {
  const Problem& problem = frame.problem;
  const Gradients& gradients = frame.gradients;
  const std::int64_t resident = kBlocksPerMultiprocessor * queue.multiprocessors;
  const cuda::Grid grid{.blocks = std::min(QuerySet::count(problem, gradients), resident),
                        .threads = kThreads,
                        .dependent = frame.has_dependent_launch};
  cuda::with_float_type(problem.q.type, [&]<class T>() {
    cuda::launch(exact_backward_kernel<T>, grid, queue, problem, gradients, frame.mask_sums, frame.redone_flags);
  });
}

}  // namespace sidelong::pair
