// The backward pass. It needs no mask: a weight of zero marks a hidden key, whose gradient is zero whatever
// arrives for it. Keys outside the band are never read.
#include "ops/softmax/cuda/row.cuh"

namespace sidelong::masked {
namespace {

struct Sum {
  float value = 0;
  SIDELONG_DEVICE Sum across(int lanes) const { return {cuda::sum_across(value, lanes)}; }
};

SIDELONG_DEVICE float weighted(float weight, float grad) { return weight == 0 ? 0 : weight * grad; }

// The gradient of a logit, taken back through the soft cap.
template <class T>
SIDELONG_DEVICE float uncap(const Problem& p, float grad, float x) {
  const float capped = tanh_for<T>(x * p.scale * p.inverse_softcap);
  return grad == 0 ? 0 : grad * (1 - capped * capped);
}

// Here the Direct form also writes the gradient of x alone, with no soft cap.
template <class T, bool Direct>
class RowGradient {
 public:
  SIDELONG_DEVICE RowGradient(const Problem& p, const Gradients& g, const Row& row) : p_(p), g_(g), row_(row) {}

  SIDELONG_DEVICE void read_edges() {
    if (!row_.has_edges()) return;
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      if (const int key = row_.edge_key(e); row_.sees(key)) {
        edge_weights_[e] = Keys<T, Direct>::of(p_.out, row_.index())[key];
        edge_grads_[e] = Keys<T, Direct>::of(g_.out, row_.index())[key];
      }
    }
  }

  SIDELONG_DEVICE float edges_dot() const {
    return weighted(edge_weights_[0], edge_grads_[0]) + weighted(edge_weights_[1], edge_grads_[1]);
  }

  SIDELONG_DEVICE void write_edges(float mean) const {
    if (!row_.has_edges()) return;
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      const int key = row_.edge_key(e);
      if (key < 0) continue;
      float grad = weighted(edge_weights_[e], static_cast<float>(edge_grads_[e]) - mean);
      if (!Direct && g_.mask) cuda::store(g_.mask, g_.mask.offset(row_.index()) + key * g_.mask.column_stride, grad);
      if (!Direct && p_.x) grad = uncap<T>(p_, grad, Keys<T, Direct>::of(p_.x, row_.index())[key]);
      if (Direct || g_.x) Keys<T, Direct>::of(g_.x, row_.index())[key] = grad * p_.scale;
    }
  }

  // It also writes the zeros of octets that are wholly hidden.
  SIDELONG_DEVICE void read(int chunk) {
    const auto weights = Keys<T, Direct>::of(p_.out, row_.index());
    const auto grads = Keys<T, Direct>::of(g_.out, row_.index());
#pragma unroll
    for (int s = 0; s < kOctets<Direct>; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.sees_some(key)) continue;
      weights.load(weights_[s], key);
      grads.load(grads_[s], key);
    }
    const auto grad_x = Keys<T, Direct>::of(g_.x, row_.index());
#pragma unroll
    for (int s = 0; s < kOctets<Direct>; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.has_octet(key) || row_.sees_some(key)) continue;
      if (!Direct && g_.mask) cuda::AnyRow<Access::kAny>::of(g_.mask, row_.index()).store(Values{}, key);
      if (Direct || g_.x) grad_x.store(Octet<T>{}, key);
    }
  }

  SIDELONG_DEVICE float dot(int chunk) {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < kOctets<Direct>; ++s) {
      if (!row_.sees_some(Row::octet_key(chunk, s))) continue;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        if (weights_[s][i] != 0) sum = fmaf(weights_[s][i], grads_[s][i], sum);
      }
      weights_[s].forget_conversions();
      grads_[s].forget_conversions();
    }
    return sum;
  }

  SIDELONG_DEVICE void write(int chunk, float mean) const {
    const auto grad_x = Keys<T, Direct>::of(g_.x, row_.index());
#pragma unroll
    for (int s = 0; s < kOctets<Direct>; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.sees_some(key)) continue;
      Values grads;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) grads[i] = weighted(weights_[s][i], grads_[s][i] - mean);
      if (!Direct && g_.mask) cuda::AnyRow<Access::kAny>::of(g_.mask, row_.index()).store(grads, key);
      if (!Direct && p_.x) {
        Octet<T> x;
        Keys<T, Direct>::of(p_.x, row_.index()).load(x, key);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) grads[i] = uncap<T>(p_, grads[i], x[i]);
      }
#pragma unroll
      for (float& grad : grads) grad *= p_.scale;
      if (Direct || g_.x) grad_x.store(grads, key);
    }
  }

 private:
  const Problem& p_;
  const Gradients& g_;
  const Row& row_;
  Octet<T> weights_[kOctets<Direct>];
  Octet<T> grads_[kOctets<Direct>];
  T edge_weights_[kEdges] = {};
  T edge_grads_[kEdges] = {};
};

template <class T, bool Direct>
__global__ __launch_bounds__(cuda::kMaxTeamThreads, Direct && sizeof(T) == 2 ? 2 : 1) void backward_kernel(
    const __grid_constant__ Problem p, const __grid_constant__ Gradients g) {
  cuda::TeamReducer<Sum> reduce;
  const Row row(p, Direct || g.x ? g.x : p.out, sizeof(T), Direct);
  RowGradient<T, Direct> gradient(p, g, row);
  gradient.read_edges();
  float dot = 0;
  int last = row.first_chunk();
  for (;; last += Row::chunk_step()) {
    gradient.read(last);
    dot += gradient.dot(last);
    if (Direct || !row.has_octet(last + Row::chunk_step())) break;
  }

  const float mean = reduce(Sum{dot + gradient.edges_dot()}).value;
  if (g.sinks && row.is_leader()) *g.sinks.row<float>(row.index()) = -mean * *p.sink_weights.row<float>(row.index());
  gradient.write_edges(mean);
  gradient.write(last, mean);
  for (int earlier = row.first_chunk(); !Direct && earlier < last; earlier += Row::chunk_step()) {
    gradient.read(earlier);
    gradient.write(earlier, mean);
  }
}

}  // namespace

void gpu_backward(const Plan& plan, const cuda::Queue& queue) {
  cuda::with_float_type(plan.problem.out.type, [&]<class T>() {
    const auto instance = plan.form == Form::kDirect ? backward_kernel<T, true> : backward_kernel<T, false>;
    cuda::launch(instance, plan.grid, queue, plan.problem, plan.gradients);
  });
}

}  // namespace sidelong::masked
