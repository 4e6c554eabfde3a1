// The residual's forward pass. A thread loads an octet of every term before it uses any.
//
// Alone, the sum gives each octet a thread. With a norm a team takes a row, and keeps the rounded total in shared
// memory until the row's moments are known; what does not fit there is read back from L2. The
// usual case, one 16-bit type throughout, has a narrow kernel that loads the whole row at once into registers.
#include "ops/residual/cuda/moments.cuh"

namespace sidelong::residual {
namespace {

// More would spill at 64 registers. The full terms come first, and there are seldom more of them than this.
constexpr int kNormTermsInFlight = 3;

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

// Writes an octet of the norm from an octet of the total.
template <Access How, class Output>
SIDELONG_DEVICE void write_normed(const Forward& p, Standardizer standardize, Values& x, int column,
                                  const Output& normed) {
  const int count = p.hidden - column;
  AnyOctet weight;
  AnyOctet bias;
  AnyRow<How>::of_vector(p.weight).load(weight, column, count);
  if (p.bias) AnyRow<How>::of_vector(p.bias).load(bias, column, count);
  weight.for_each(p.weight.type, [&](int i, float w) { x[i] = standardize(x[i]) * w; });
  if (p.bias) bias.for_each(p.bias.type, [&](int i, float b) { x[i] += b; });
  normed.store(x, column, count);
}

template <Access How>
__global__ __launch_bounds__(cuda::kMaxTeamThreads,
                             How == Access::kAligned ? 2 : 1) void norm_kernel(const __grid_constant__ Forward p) {
  extern __shared__ uint4 kept[];  // [kTeamOctets][1 or 2 vectors][threads]
  const bool exists = Team::index() < p.rows;
  const std::int64_t row = exists ? Team::index() : 0;
  const int hidden = exists ? p.hidden : 0;
  const int step = Team::size() * kOctet;
  const bool wide = p.total.type == DataType::kFloat32;
  const unsigned threads = blockDim.x * blockDim.y;
  const auto kept_octet = [&](int index) {
    return kept + index * (wide ? 2 : 1) * threads + threadIdx.y * blockDim.x + threadIdx.x;
  };

  cuda::wait_for_previous_kernel();
  ThreadMoments moments;
  const auto total = AnyRow<How>::of(p.total, row);
  for (int column = Team::rank() * kOctet, index = 0; column < hidden; column += step, ++index) {
    const int count = How == Access::kAligned ? kOctet : min(kOctet, hidden - column);
    Values x;
    sum_terms<How, kNormTermsInFlight>(p.terms, row, column, count, x);
    AnyOctet octet;
    octet.set(p.total.type, x);
    total.store(octet, column, count);
    if (const auto& w = octet.words; index < kTeamOctets) {
      kept_octet(index)[0] = {w[0], w[1], w[2], w[3]};
      if (wide) kept_octet(index)[threads] = {w[4], w[5], w[6], w[7]};
    }
    octet.get(p.total.type, x);
    moments.add(p, x, count, index == 0);
  }
  const Standardizer standardize = moments.finish(p);

  const auto normed = AnyRow<How>::of(p.normed, row);
  for (int column = Team::rank() * kOctet, index = 0; column < hidden; column += step, ++index) {
    AnyOctet octet;
    if (index < kTeamOctets) {
      const uint4 low = kept_octet(index)[0];
      const uint4 high = wide ? kept_octet(index)[threads] : uint4{};
      octet = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      total.load(octet, column, hidden - column);
    }
    Values x;
    octet.get(p.total.type, x);
    write_normed<How>(p, standardize, x, column, normed);
  }
}

// For a row that fits its team, with the outputs and the first two terms in the 16-bit type T.
template <class T>
__global__ __launch_bounds__(cuda::kMaxTeamThreads, 2) void narrow_norm_kernel(const __grid_constant__ Forward p) {
  using Row = cuda::TypedRow<T, Access::kAligned>;
  const bool exists = Team::index() < p.rows;
  const std::int64_t row = exists ? Team::index() : 0;
  const int hidden = exists ? p.hidden : 0;
  const Term& first = p.terms.list[0];
  const Term& second = p.terms.list[1];

  cuda::Octet<T> kept[kTeamOctets];  // the first term, then the total
  cuda::Octet<T> added[kTeamOctets];
  const Row first_row = Row::of(first.tensor, row);
  const Row second_row = Row::of(second.tensor, row);
  cuda::wait_for_previous_kernel();
  for_each_team_octet(hidden, [&](int s, int column) {
    first_row.load(kept[s], column);
    second_row.load(added[s], column);
  });

  ThreadMoments moments;
  for_each_team_octet(hidden, [&](int s, int column) {
    Values x;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x[i] = fmaf(second.scale, added[s][i], first.scale * kept[s][i]);
#pragma unroll 1
    for (int t = 2; t < p.terms.count; ++t) {
      const Term& term = p.terms.list[t];
      AnyOctet octet;
      AnyRow<Access::kAligned>::of(term.tensor, row).load(octet, column, kOctet);
      octet.for_each(term.tensor.type, [&](int i, float value) { x[i] = fmaf(term.scale, value, x[i]); });
    }
    cuda::round_to_words<T>(kept[s].words, x);
    kept[s].get(x);
    moments.add(p, x, kOctet, s == 0);
    kept[s].forget_conversions();
  });
  const Standardizer standardize = moments.finish(p);

  const Row total = Row::of(p.total, row);
  const Row normed = Row::of(p.normed, row);
  for_each_team_octet(hidden, [&](int s, int column) {
    total.store(kept[s], column);
    Values x;
    kept[s].get(x);
    write_normed<Access::kAligned>(p, standardize, x, column, normed);
  });
}

}  // namespace

void gpu_forward(const ForwardPlan& plan, const cuda::Queue& queue) {
  const Forward& p = plan.problem;
  const bool aligned = plan.form == Form::kAligned;
  if (!p.weight) {
    cuda::launch(aligned ? add_kernel<Access::kAligned> : add_kernel<Access::kAny>, plan.grid, queue, p,
                 Divisor(ceil_div(p.hidden, kOctet)));
  } else if (plan.form == Form::kNarrow) {
    const bool half = p.total.type == DataType::kFloat16;
    cuda::launch(half ? narrow_norm_kernel<cuda::Half> : narrow_norm_kernel<cuda::BFloat16>, plan.grid, queue, p);
  } else {
    cuda::launch(aligned ? norm_kernel<Access::kAligned> : norm_kernel<Access::kAny>, plan.grid, queue, p);
  }
}

}  // namespace sidelong::residual
