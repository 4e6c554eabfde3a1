// The forward pass: one kernel, with the kind of mask as a policy. Keys outside the band are never read.
#include "ops/softmax/cuda/masks.cuh"
#include "ops/softmax/cuda/row.cuh"

namespace sidelong::masked {
namespace {

// The sum of exp(logit - largest) over some keys.
struct Total {
  // Finite, so that differences of it are 0 and not NaN.
  float largest = std::numeric_limits<float>::lowest();
  float sum = 0;

  SIDELONG_DEVICE Total raised_to(float higher) const { return {higher, sum * cuda::fast_exp(largest - higher)}; }
  SIDELONG_DEVICE Total with(float logit) const {
    const Total raised = raised_to(fmaxf(largest, logit));
    return {raised.largest, raised.sum + cuda::fast_exp(logit - raised.largest)};
  }
  SIDELONG_DEVICE Total across(int lanes) const {
    const Total raised = raised_to(cuda::max_across(largest, lanes));
    return {raised.largest, cuda::sum_across(raised.sum, lanes)};
  }
};

template <class T>
SIDELONG_DEVICE float soft_cap(const Problem& p, float logit) {
  return p.softcap * tanh_for<T>(logit * p.inverse_softcap);
}

// A mask is seldom aligned like x when the length is odd.
template <class Mask, bool Direct>
using MaskKeys = cuda::TypedRow<typename Mask::Element, Direct ? Access::kAdjacent : Access::kAny>;

// A thread's share of a chunk: logits at first, then their exponentials. Only octets with a visible key are set.
// The analyser cannot tell that each loop tests the same condition.
// NOLINTBEGIN(clang-analyzer-core.*)
template <class T, class Mask, bool Direct, int Octets>
class Chunk {
 public:
  SIDELONG_DEVICE Chunk(const Problem& p, const Row& row) : p_(p), row_(row) {}

  // Returns the largest of the logits and `largest`. It also writes the zeros of octets that are wholly hidden.
  SIDELONG_DEVICE float read(int chunk, float largest) {
    const auto x = Keys<T, Direct>::of(p_.x, row_.index());
    const auto flags = MaskKeys<Mask, Direct>::of(p_.mask, row_.index());
    Octet<T> raw[Octets];
    Octet<typename Mask::Element> mask[Octets];
#pragma unroll
    for (int s = 0; s < Octets; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.sees_some(key)) continue;
      x.load(raw[s], key);
      if constexpr (Mask::kPresent) flags.load(mask[s], key);
    }
    const auto out = Keys<T, Direct>::of(p_.out, row_.index());
#pragma unroll
    for (int s = 0; s < Octets; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (row_.has_octet(key) && !row_.sees_some(key)) out.store(Octet<T>{}, key);
    }
#pragma unroll
    for (int s = 0; s < Octets; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.sees_some(key)) continue;
      Values& logits = values_[s];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) logits[i] = raw[s][i] * p_.scale;
      if (p_.softcap != 0) {
#pragma unroll
        for (float& logit : logits) logit = soft_cap<T>(p_, logit);
      }
#pragma unroll
      for (int i = 0; Mask::kPresent && i < kOctet; ++i) logits[i] = Mask::apply(p_, logits[i], mask[s][i]);
      if (!row_.sees_all(key)) {
        const unsigned bits = row_.visible_bits(key);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) logits[i] = (bits & 1U << i) != 0 ? logits[i] : -kInfinity;
      }
#pragma unroll
      for (const float logit : logits) largest = fmaxf(largest, logit);
    }
    return largest;
  }

  // Returns the sum.
  SIDELONG_DEVICE float exponentiate(int chunk, float largest) {
    if (largest == kInfinity) {  // the row is NaN; a visible key must not look hidden to `write`
#pragma unroll
      for (int s = 0; s < Octets; ++s) {
        if (!row_.sees_some(Row::octet_key(chunk, s))) continue;
#pragma unroll
        for (float& value : values_[s]) value = value == -kInfinity ? value : kInfinity;
      }
    }
    float sum = 0;
#pragma unroll
    for (int s = 0; s < Octets; ++s) {
      if (!row_.sees_some(Row::octet_key(chunk, s))) continue;
#pragma unroll
      for (float& value : values_[s]) {
        value = cuda::fast_exp(value - largest);
        sum += value;
      }
    }
    return sum;
  }

  SIDELONG_DEVICE void write(int chunk, float factor) {
    if (isnan(factor)) {
#pragma unroll
      for (int s = 0; s < Octets; ++s) {
        if (!row_.sees_some(Row::octet_key(chunk, s))) continue;
#pragma unroll
        for (float& value : values_[s]) value = value == 0 ? 0 : factor;
      }
      factor = 1;
    }
    const auto out = Keys<T, Direct>::of(p_.out, row_.index());
#pragma unroll
    for (int s = 0; s < Octets; ++s) {
      const int key = Row::octet_key(chunk, s);
      if (!row_.sees_some(key)) continue;
#pragma unroll
      for (float& value : values_[s]) value *= factor;
      out.store(values_[s], key);
    }
  }

 private:
  const Problem& p_;
  const Row& row_;
  Values values_[Octets];
};
// NOLINTEND(clang-analyzer-core.*)

// A thread's keys in the edges. They are loaded before the body, and not looked at until it has been.
template <class T, class Mask, bool Direct>
class Edges {
 public:
  SIDELONG_DEVICE Edges(const Problem& p, const Row& row) : p_(p), row_(row) {}

  SIDELONG_DEVICE void load() {
    if (!row_.has_edges()) return;
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      if (const int key = row_.edge_key(e); row_.sees(key)) {
        x_[e] = Keys<T, Direct>::of(p_.x, row_.index())[key];
        if constexpr (Mask::kPresent) mask_[e] = MaskKeys<Mask, Direct>::of(p_.mask, row_.index())[key];
      }
    }
  }

  SIDELONG_DEVICE Total add_to(Total total) {
    if (!row_.has_edges()) return total;
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      logits_[e] = -kInfinity;
      if (!row_.sees(row_.edge_key(e))) continue;
      const float scaled = static_cast<float>(x_[e]) * p_.scale;
      logits_[e] = Mask::apply(p_, p_.softcap != 0 ? soft_cap<T>(p_, scaled) : scaled, mask_[e]);
      total = total.with(logits_[e]);
    }
    return total;
  }

  SIDELONG_DEVICE void write(float largest, float inverse) const {
    if (!row_.has_edges()) return;
#pragma unroll
    for (int e = 0; e < kEdges; ++e) {
      if (const int key = row_.edge_key(e); key >= 0) {
        Keys<T, Direct>::of(p_.out, row_.index())[key] =
            logits_[e] == -kInfinity ? 0 : cuda::fast_exp(logits_[e] - largest) * inverse;
      }
    }
  }

 private:
  const Problem& p_;
  const Row& row_;
  T x_[kEdges] = {};
  typename Mask::Element mask_[kEdges] = {};
  float logits_[kEdges] = {};
};

template <class T>
SIDELONG_DEVICE void prefetch_row(const Problem& p, std::int64_t row) {
  if (row >= p.rows) return;
  const Visible visible = p.visible(row);
  const int key = visible.first + Team::rank() * kOctets<true> * kOctet;
  if (key < visible.end) cuda::prefetch(&Keys<T, true>::of(p.x, row)[key]);
}

// As many as leave it enough registers for its loads and its values.
template <class T, class Mask, bool Direct, int Octets>
inline constexpr int kResidentBlocks = !Direct || sizeof(T) + sizeof(typename Mask::Element) > 4 ? 1
                                       : Octets == kShortOctets                                  ? 3
                                                                                                 : 2;

template <class T, class Mask, bool Direct, int Octets>
__global__ __launch_bounds__(cuda::kMaxTeamThreads, (kResidentBlocks<T, Mask, Direct, Octets>)) void forward_kernel(
    const __grid_constant__ Problem p, const int rows_ahead) {
  constexpr bool kShort = Direct && Octets == kShortOctets;
  cuda::TeamReducer<Total> reduce(!kShort && gridDim.y > 1);
  const Row row(p, p.out, sizeof(T), Direct);
  Edges<T, Mask, Direct> edges(p, row);
  if (!kShort) edges.load();
  Chunk<T, Mask, Direct, Octets> chunk(p, row);
  Total body;
  int last = row.first_chunk();
  for (;; last += Row::chunk_step()) {
    body = body.raised_to(chunk.read(last, body.largest));
    body.sum += chunk.exponentiate(last, body.largest);
    if (Direct || !row.has_octet(last + Row::chunk_step())) break;
  }

  if (Direct && !kShort && rows_ahead > 0) prefetch_row<T>(p, row.index() + rows_ahead);
  Total total = kShort ? body.across(kOctet) : reduce(edges.add_to(body));
  float sink = -kInfinity;
  if (p.sinks) {
    sink = cuda::load(p.sinks, p.sinks.offset(row.index()));
    total = total.with(sink);
  }
  const float inverse = total.sum == 0 ? 0 : cuda::fast_reciprocal(total.sum);
  if (p.sink_weights && row.is_leader()) {
    *p.sink_weights.row<float>(row.index()) = cuda::fast_exp(sink - total.largest) * inverse;
  }

  if (!kShort) edges.write(total.largest, inverse);
  chunk.write(last, cuda::fast_exp(body.largest - total.largest) * inverse);
  for (int earlier = row.first_chunk(); !Direct && earlier < last; earlier += Row::chunk_step()) {
    chunk.read(earlier, total.largest);
    chunk.exponentiate(earlier, total.largest);
    chunk.write(earlier, inverse);
  }
}

template <class T, bool Direct, int Octets = kOctets<Direct>>
auto instance_for(const Rows& mask) {
  if (!mask) return forward_kernel<T, NoMask, Direct, Octets>;
  if (mask.type == DataType::kBool) return forward_kernel<T, BoolMask, Direct, Octets>;
  return mask.type == DataType::kFloat32 ? forward_kernel<T, AddedMask<float>, Direct, Octets>
                                         : forward_kernel<T, AddedMask<T>, Direct, Octets>;
}

}  // namespace

void gpu_forward(const Plan& plan, const cuda::Queue& queue) {
  const Problem& p = plan.problem;
  cuda::with_float_type(p.out.type, [&]<class T>() {
    const auto instance = plan.form == Form::kShort    ? instance_for<T, true, kShortOctets>(p.mask)
                          : plan.form == Form::kDirect ? instance_for<T, true>(p.mask)
                                                       : instance_for<T, false>(p.mask);
    cuda::launch(instance, plan.grid, queue, p, plan.rows_ahead);
  });
}

}  // namespace sidelong::masked
