// The residual's forward pass, for any types and layouts. narrow_forward.cu has the usual calls in 16 bits.
//
// A plain sum gives each octet a thread, which loads that octet of every term before it uses any. With a norm or a gate
// a team takes a row, and a thread takes its octets one after another. The rounded total waits in shared memory until
// the row's moments are known; what does not fit there is read back from L2.
#include "ops/residual/cuda/forward.cuh"

namespace sidelong::residual {
namespace {

// Adds the terms from First on, with up to InFlight of them in registers at once.
template <Access How, int InFlight, int First = 0>
SIDELONG_DEVICE void sum_terms(const Terms& terms, std::int64_t row, int column, int count, Values& total) {
  constexpr int kEnd = std::min(First + InFlight, kMaxTerms);
  AnyOctet octets[kMaxTerms];
#pragma unroll
  for (int t = First; t < kEnd; ++t) {
    if (t == 0 || t < terms.count) AnyRow<How>::of(terms.list[t].tensor, row).load(octets[t], column, count);
  }
#pragma unroll
  for (int t = First; t < kEnd; ++t) {
    if (t > 0 && t >= terms.count) return;
    const float scale = terms.list[t].scale;
    octets[t].for_each(terms.list[t].tensor.type,
                       [&](int i, float x) { total[i] = t == 0 ? scale * x : fmaf(scale, x, total[i]); });
  }
  if constexpr (kEnd < kMaxTerms) sum_terms<How, InFlight, kEnd>(terms, row, column, count, total);
}

template <Access How>
__global__ __launch_bounds__(kAddThreads) void add_kernel(const __grid_constant__ Forward p, const Divisor octets) {
  std::int64_t row = cuda::grid_thread();
  const int column = static_cast<int>(octets.divide(row)) * kOctet;
  cuda::wait_for_previous_kernel();
  if (row >= p.rows) return;
  Values total;
  sum_terms<How, kMaxTerms>(p.terms, row, column, p.hidden - column, total);
  AnyRow<How>::of(p.total, row).store(total, column, p.hidden - column);
}

template <Access How>
SIDELONG_DEVICE RowAt<How> row_of(const Rows& tensor, std::int64_t row) {
  return {AnyRow<Access::kAny>::of(tensor, row).data, tensor.type, tensor.column_stride};
}

// One row of a term and of its gate.
template <Access How>
class GatedRow {
 public:
  struct Loaded {
    AnyOctet term = {};
    AnyOctet gate = {};
  };

  SIDELONG_DEVICE GatedRow(const ModulatedForward& p, int t, std::int64_t row)
      : term_(row_of<How>(p.terms.list[t].tensor, row)),
        gate_(row_of<How>(p.gates[t].tensor, row)),
        scale_(p.terms.list[t].scale),
        sigmoid_(p.gates[t].sigmoid) {}

  SIDELONG_DEVICE Loaded load(int column, int count) const {
    Loaded loaded;
    if (term_.data != nullptr) term_.load(loaded.term, column, count);
    if (gate_.data != nullptr) gate_.load_gate(loaded.gate, column, count);
    return loaded;
  }

  SIDELONG_DEVICE void add(const Loaded& loaded, Values& total) const {
    if (gate_.data != nullptr) {
      Values gate;
      get_factors(loaded.gate, gate_.type, sigmoid_, gate);
      loaded.term.for_each(term_.type, [&](int i, float x) { total[i] = fmaf(scale_ * gate[i], x, total[i]); });
    } else if (term_.data != nullptr) {
      loaded.term.for_each(term_.type, [&](int i, float x) { total[i] = fmaf(scale_, x, total[i]); });
    }
  }

 private:
  RowAt<How> term_;
  RowAt<How> gate_;
  const float& scale_;
  const bool& sigmoid_;
};

// What row_kernel does with a row of a plain call, or of a modulated one: `sum` gives an octet of the total, and
// the function that `norm` returns turns that into an octet of the norm.
template <class P, Access How>
class Row;

template <Access How>
class Row<Forward, How> {
 public:
  SIDELONG_DEVICE Row(const Forward& p, std::int64_t index) : p_(p), index_(index) {}

  SIDELONG_DEVICE AnyRow<How> of(const Rows& tensor) const { return AnyRow<How>::of(tensor, index_); }

  SIDELONG_DEVICE void sum(int column, int count, Values& x) const {
    // More would spill at 64 registers. The full terms come first, and there are seldom more of them than this.
    constexpr int kInFlight = 3;
    sum_terms<How, kInFlight>(p_.terms, index_, column, count, x);
  }

  SIDELONG_DEVICE auto norm(Standardizer standardize) const {
    return [&p = p_, standardize](int column, int count, Values& x) {
      normalize_plain<How>(p, standardize, column, count, x);
    };
  }

 private:
  const Forward& p_;
  std::int64_t index_;
};

template <Access How>
class Row<ModulatedForward, How> {
 public:
  SIDELONG_DEVICE Row(const ModulatedForward& p, std::int64_t index)
      : p_(p), index_(index), first_(p, 0, index), second_(p, 1, index) {}

  SIDELONG_DEVICE RowAt<How> of(const Rows& tensor) const { return row_of<How>(tensor, index_); }

  SIDELONG_DEVICE void sum(int column, int count, Values& x) const {
    const auto from_first = first_.load(column, count);
    const auto from_second = second_.load(column, count);
    first_.add(from_first, x);
    second_.add(from_second, x);
#pragma unroll 1
    for (int t = 2; t < p_.terms.count; ++t) {
      const GatedRow<How> later(p_, t, index_);
      later.add(later.load(column, count), x);
    }
  }

  SIDELONG_DEVICE auto norm(Standardizer standardize) const {
    return [&p = p_, standardize, weight = of(p_.weight), bias = of(p_.bias)](int column, int count, Values& x) {
      AnyOctet weights = {};
      AnyOctet biases = {};
      if (p.weight) weight.load(weights, column, count);
      if (p.bias) bias.load(biases, column, count);
#pragma unroll
      for (float& each : x) each = standardize(each);
      if (p.weight) {
        Values factors;
        get_factors(weights, p.weight.type, p.sigmoid_weight, factors);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) x[i] *= factors[i];
      }
      if (p.bias) biases.for_each(p.bias.type, [&](int i, float b) { x[i] += b; });
    };
  }

 private:
  const ModulatedForward& p_;
  std::int64_t index_;
  // Most calls have two terms, so theirs are the rows that are found once, and the loads that go out together.
  GatedRow<How> first_, second_;
};

// A thread's place for an octet of the total in shared memory, which is [octets][1 or 2 vectors][threads].
class KeptOctet {
 public:
  SIDELONG_DEVICE KeptOctet(DataType type, int index) : wide_(type == DataType::kFloat32) {
    extern __shared__ uint4 kept[];
    low_ = kept + index * (wide_ ? 2 : 1) * threads() + threadIdx.y * blockDim.x + threadIdx.x;
  }

  SIDELONG_DEVICE void store(const AnyOctet& octet) const {
    const auto& w = octet.words;
    low_[0] = {w[0], w[1], w[2], w[3]};
    if (wide_) low_[threads()] = {w[4], w[5], w[6], w[7]};
  }

  SIDELONG_DEVICE AnyOctet load() const {
    const uint4 low = low_[0];
    const uint4 high = wide_ ? low_[threads()] : uint4{};
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

 private:
  SIDELONG_DEVICE static unsigned threads() { return blockDim.x * blockDim.y; }

  bool wide_;
  uint4* low_;
};

template <class P, bool HasNorm, Access How>
__global__ __launch_bounds__(cuda::kMaxTeamThreads,
                             How == Access::kAligned ? 2 : 1) void row_kernel(const __grid_constant__ P p,
                                                                              const RowOrder order) {
  const auto [index, hidden] = TeamRow::of(p, order);
  const int start = static_cast<int>(threadIdx.x) * kOctet;
  const int step = static_cast<int>(blockDim.x) * kOctet;
  const Row<P, How> row(p, index);
  const auto total = row.of(p.total);
  cuda::wait_for_previous_kernel();

  ThreadMoments moments;
#pragma unroll 1
  for (int column = start, s = 0; column < hidden; column += step, ++s) {
    const int count = How == Access::kAligned ? kOctet : min(kOctet, hidden - column);
    Values x = {};
    row.sum(column, count, x);
    AnyOctet octet;
    octet.set(p.total.type, x);
    total.store(octet, column, count);
    if constexpr (HasNorm) {
      if (s < kTeamOctets) KeptOctet(p.total.type, s).store(octet);
      octet.get(p.total.type, x);
      moments.add(p, x, count, s == 0);
    }
  }
  if constexpr (HasNorm) {
    const auto normalize = row.norm(moments.finish(p, index, hidden > 0));
    const auto normed = row.of(p.normed);
#pragma unroll 1
    for (int column = start, s = 0; column < hidden; column += step, ++s) {
      const int count = hidden - column;
      AnyOctet octet;
      if (s < kTeamOctets) {
        octet = KeptOctet(p.total.type, s).load();
      } else {
        total.load(octet, column, count);
      }
      Values x;
      octet.get(p.total.type, x);
      normalize(column, count, x);
      normed.store(x, column, count);
    }
  }
}

template <Access How>
void launch_in(const ForwardPlan& plan, const cuda::Queue& queue) {
  const ModulatedForward& p = plan.problem;
  if (p.is_modulated) {
    cuda::launch(p.has_norm ? row_kernel<ModulatedForward, true, How> : row_kernel<ModulatedForward, false, How>,
                 plan.grid, queue, p, plan.order);
  } else if (p.has_norm) {
    cuda::launch(row_kernel<Forward, true, How>, plan.grid, queue, p, plan.order);
  } else {
    cuda::launch(add_kernel<How>, plan.grid, queue, p, Divisor(ceil_div(p.hidden, kOctet)));
  }
}

}  // namespace

void gpu_forward(const ForwardPlan& plan, const cuda::Queue& queue) {
  if (plan.form == Form::kNarrow) return launch_narrow_forward(plan, queue);
  (plan.form == Form::kAligned ? launch_in<Access::kAligned> : launch_in<Access::kAny>)(plan, queue);
}

}  // namespace sidelong::residual
