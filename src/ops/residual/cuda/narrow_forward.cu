// The forward pass in the usual case: a row fits its team, and the first two terms and the outputs have one 16-bit type
// T. A thread loads all its octets of the row at once, and keeps the total in registers until the moments are known.
//
// In a plain call the weight and the bias may have any type. In a modulated one they may differ from row to row, so
// they have the type T and are loaded ahead. There the second term may have a gate: in T, or with no norm also in
// float32, as dropout's masks often are.
#include "ops/residual/cuda/forward.cuh"

namespace sidelong::residual {
namespace {

// A thread's octets of one row of a tensor.
template <class T, int Count>
struct Octets {
  cuda::Octet<T> list[Count];

  // With `MayRepeat`, the row may be one element repeated.
  template <bool MayRepeat = false>
  SIDELONG_DEVICE void load(const Rows& tensor, std::int64_t offset, int hidden) {
    const cuda::TypedRow<T, Access::kAligned> row{cuda::computed_once(static_cast<T*>(tensor.data) + offset), 1};
    if (MayRepeat && tensor.column_stride == 0) {
      const std::uint32_t word = repeated_word(row.data, sizeof(T) == sizeof(float));
#pragma unroll
      for (auto& octet : list) {
#pragma unroll
        for (std::uint32_t& each : octet.words) each = word;
      }
    } else {
      for_each_team_octet<Count>(hidden, [&](int s, int column) { row.load(list[s], column); });
    }
  }

  SIDELONG_DEVICE void multiply(int s, bool holds_logits, Values& x) const {
    Values factors;
    list[s].get(factors);
    apply_sigmoid(holds_logits, factors);
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x[i] *= factors[i];
  }
};

SIDELONG_DEVICE void add_later_terms(const Terms& terms, std::int64_t row, int column, Values& x) {
#pragma unroll 1
  for (int t = 2; t < terms.count; ++t) {
    const Term& term = terms.list[t];
    AnyOctet octet;
    AnyRow<Access::kAligned>::of(term.tensor, row).load(octet, column, kOctet);
    octet.for_each(term.tensor.type, [&](int i, float value) { x[i] = fmaf(term.scale, value, x[i]); });
  }
}

// Of the largest size. A modulated norm would spill in the 64 registers that two leave, except with fewer octets.
template <class P, bool HasNorm, int Count>
constexpr int kResidentBlocks = kIsModulated<P> && HasNorm && Count > kModulatedNormOctets ? 1 : 2;

template <class P, bool HasNorm, class T, int Count, class GateType = T>
__global__ __launch_bounds__(cuda::kMaxTeamThreads,
                             kResidentBlocks<P, HasNorm, Count>) void narrow_kernel(const __grid_constant__ P p,
                                                                                    const RowOrder order) {
  constexpr bool kModulated = kIsModulated<P>;
  using Row = cuda::TypedRow<T, Access::kAligned>;
  const TeamRow row = TeamRow::of(p, order);
  const Term& first = p.terms.list[0];
  const Term& second = p.terms.list[1];

  Octets<T, Count> kept = {};  // the first term, then the total
  Octets<T, Count> added = {};
  Octets<GateType, Count> gates = {};
  cuda::wait_for_previous_kernel();
  kept.load(first.tensor, row.index * first.tensor.outer_stride, row.hidden);
  if (!kModulated || second.tensor) added.load(second.tensor, row.index * second.tensor.outer_stride, row.hidden);
  if constexpr (kModulated) {
    if (const Rows& gate = p.gates[1].tensor) gates.template load<true>(gate, gate.offset(row.index), row.hidden);
  }

  ThreadMoments moments;
  const Row total = Row::of(p.total, row.index);
  for_each_team_octet<Count>(row.hidden, [&](int s, int column) {
    Values x;
    added.list[s].get(x);
    if constexpr (kModulated) {
      if (p.gates[1].tensor) gates.multiply(s, p.gates[1].sigmoid, x);
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x[i] = fmaf(second.scale, x[i], first.scale * kept.list[s][i]);
    if (!kModulated) add_later_terms(p.terms, row.index, column, x);
    cuda::round_to_words<T>(kept.list[s].words, x);
    if (kModulated) total.store(kept.list[s], column);
    if constexpr (HasNorm) {
      kept.list[s].get(x);
      moments.add(p, x, kOctet, s == 0);
      kept.list[s].forget_conversions();
    }
  });
  if constexpr (HasNorm) {
    Octets<T, Count> weights = {};
    Octets<T, Count> biases = {};
    if (kModulated && p.weight) weights.load(p.weight, p.weight.offset(row.index), row.hidden);
    if (kModulated && p.bias) biases.load(p.bias, p.bias.offset(row.index), row.hidden);
    const Standardizer standardize = moments.finish(p, row.index, row.hidden > 0);
    const Row normed = Row::of(p.normed, row.index);
    for_each_team_octet<Count>(row.hidden, [&](int s, int column) {
      if (!kModulated) total.store(kept.list[s], column);
      Values x;
      kept.list[s].get(x);
      if constexpr (kModulated) {
#pragma unroll
        for (float& each : x) each = standardize(each);
        if (p.weight) weights.multiply(s, p.sigmoid_weight, x);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) x[i] += biases.list[s][i];
      } else {
        normalize_plain<Access::kAligned>(p, standardize, column, kOctet, x);
      }
      normed.store(x, column);
    });
  }
}

template <class T>
auto modulated_instance_for(const ForwardPlan& plan) {
  const ModulatedForward& p = plan.problem;
  if (p.has_norm) {
    return fits_team(p, kModulatedNormOctets) ? narrow_kernel<ModulatedForward, true, T, kModulatedNormOctets>
                                              : narrow_kernel<ModulatedForward, true, T, kTeamOctets>;
  }
  return p.gates[1].tensor.type == DataType::kFloat32
             ? narrow_kernel<ModulatedForward, false, T, kGatedSumOctets, float>
             : narrow_kernel<ModulatedForward, false, T, kTeamOctets>;
}

template <class T>
void launch_in(const ForwardPlan& plan, const cuda::Queue& queue) {
  if (plan.problem.is_modulated) {
    cuda::launch(modulated_instance_for<T>(plan), plan.grid, queue, plan.problem, plan.order);
  } else {
    cuda::launch(narrow_kernel<Forward, true, T, kTeamOctets>, plan.grid, queue, plan.problem, plan.order);
  }
}

}  // namespace

void launch_narrow_forward(const ForwardPlan& plan, const cuda::Queue& queue) {
  (plan.problem.total.type == DataType::kFloat16 ? launch_in<cuda::Half> : launch_in<cuda::BFloat16>)(plan, queue);
}

}  // namespace sidelong::residual
