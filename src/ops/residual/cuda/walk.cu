// The backward pass of a modulated call (walk.h). A team takes a chunk, and a thread owns the same columns in every
// row: one octet, unless the row is wider than a block. Its sums are in shared memory, or in the workspace if they do
// not fit there. Undoing a norm takes two means over the row, so the team passes over a row twice. A thread keeps its
// last octet in registers between the passes, and reads any others again.
//
// The aligned form is for one octet a thread, sums in shared memory, and groups of two axes at most. A row that is
// wider than a block then takes several, which with a norm are a cluster. narrow_walk.cu has the usual call in 16 bits.
#include <bit>

#include "ops/residual/cuda/walk.cuh"

namespace sidelong::residual {
namespace {

// An octet of every tensor.
template <Access How>
struct Place {
  const Walk& walk;
  std::int64_t group;
  std::int64_t row;
  int column;
  float4* sums;      // the team's in this block, as [walk.sums][2 halves][octets()]
  GroupPlace place;  // in the aligned form

  SIDELONG_DEVICE int count() const { return walk.hidden - column; }
  SIDELONG_DEVICE DataType type(int slot) const { return walk.operands[slot].type; }
  SIDELONG_DEVICE RowAt<How> row_of(int slot) const {
    const Operand& operand = walk.operands[slot];
    return {How == Access::kAligned ? place.locate(operand, row) : walk.locate(operand, group, row), operand.type,
            operand.column_stride};
  }

  // These leave `octet` alone if the tensor is absent.
  SIDELONG_DEVICE void load(int slot, AnyOctet& octet) const {
    if (walk.operands[slot]) row_of(slot).load(octet, column, count());
  }
  SIDELONG_DEVICE void load_gated(int t, AnyOctet& gate, AnyOctet& term) const {
    if (!walk.operands[kGate + t]) return;
    load(kTerm + t, term);
    row_of(kGate + t).load_gate(gate, column, count());
  }

  SIDELONG_DEVICE unsigned octets() const {
    return How == Access::kAligned ? blockDim.x : ceil_div(walk.hidden, kOctet);
  }
  SIDELONG_DEVICE float4& sum(int which, int half) const {
    return sums[(2 * which + half) * octets() + (How == Access::kAligned ? threadIdx.x : column / kOctet)];
  }

  // Writes to a gradient, or adds to the gradient's sum.
  SIDELONG_DEVICE void emit(int slot, const Values& values) const {
    const int which = walk.operands[slot].sum;
    if (which < 0) {
      row_of(slot).store(values, column, count());
      return;
    }
#pragma unroll
    for (int i = 0; i < kOctet; i += 4) {
      float4& to = sum(which, i / 4);
      to = {to.x + values[i], to.y + values[i + 1], to.z + values[i + 2], to.w + values[i + 3]};
    }
  }
};

// What a row's work reads, but for the later terms, so that a row waits for memory once. An absent tensor is zeros.
struct Loaded {
  AnyOctet total = {}, grad_normed = {}, weight = {};
  AnyOctet grad_total = {}, gate = {}, term = {};
  float mean = 0, inverse = 0;

  template <class At>
  SIDELONG_DEVICE void for_first_pass(const At& at) {
    at.load(kTotal, total);
    at.load(kGradNormed, grad_normed);
    at.load(kWeight, weight);
    const auto* stats = reinterpret_cast<const float*>(at.row_of(kStats).data);
    mean = stats[0];
    inverse = stats[at.walk.operands[kStats].column_stride];
  }

  template <class At>
  SIDELONG_DEVICE void for_second_pass(const At& at) {
    at.load(kGradTotal, grad_total);
    at.load_gated(0, gate, term);
  }
};

// An octet on its way back through the norm.
struct NormOctet {
  Values standard = {};
  Values grad = {};  // of the standardized total

  template <class At>
  SIDELONG_DEVICE void read(const At& at, const Loaded& loaded, bool emits) {
    const Walk& walk = at.walk;
    loaded.total.for_each(at.type(kTotal), [&](int i, float x) { standard[i] = (x - loaded.mean) * loaded.inverse; });
    loaded.grad_normed.get(at.type(kGradNormed), grad);
    if (emits && walk.operands[kGradBias]) at.emit(kGradBias, grad);
    if (!walk.operands[kWeight]) return;

    Values factors;
    get_factors(loaded.weight, at.type(kWeight), walk.sigmoid_weight, factors);
    if (emits && walk.operands[kGradWeight]) {
      Values product;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) product[i] = grad[i] * standard[i];
      if (walk.sigmoid_weight) apply_sigmoid_slope(factors, product);
      at.emit(kGradWeight, product);
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) grad[i] *= factors[i];
  }
};

// `grad` is that of the total.
template <class At>
SIDELONG_DEVICE void emit_term(const At& at, int t, const Values& grad, const AnyOctet& gate, const AnyOctet& term) {
  const Walk& walk = at.walk;
  Values scaled;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) scaled[i] = walk.scales[t] * grad[i];
  if (walk.operands[kGate + t]) {
    Values factors;
    get_factors(gate, at.type(kGate + t), walk.sigmoid_gates[t], factors);
    if (walk.operands[kGradGate + t]) {
      Values product;
      term.for_each(at.type(kTerm + t), [&](int i, float x) { product[i] = scaled[i] * x; });
      if (walk.sigmoid_gates[t]) apply_sigmoid_slope(factors, product);
      at.emit(kGradGate + t, product);
    }
#pragma unroll
    for (int i = 0; i < kOctet; ++i) scaled[i] *= factors[i];
  }
  if (walk.operands[kGradTerm + t]) at.emit(kGradTerm + t, scaled);
}

template <bool HasNorm, Access How>
__global__ __launch_bounds__(walk_resident_threads(How == Access::kAligned ? Form::kAligned : Form::kGeneral, HasNorm),
                             1) void walk_kernel(const __grid_constant__ Walk walk, const Divisor chunks,
                                                 float4* workspace_sums) {
  constexpr bool kOneOctet = How == Access::kAligned;
  extern __shared__ float4 shared_sums[];
  cuda::TeamReducer<Sums> reduce(HasNorm && kOneOctet && gridDim.y > 1);
  std::int64_t group = Team::index();
  const std::int64_t chunk = chunks.divide(group);
  const int start = Team::rank() * kOctet;
  const int step = static_cast<int>(blockDim.x) * kOctet;
  int last = start;
  while (!kOneOctet && last + step < walk.hidden) last += step;
  Place<How> at{walk, group, chunk, start, shared_sums, GroupPlace::of(walk, group)};
  const std::int64_t team_sums = std::int64_t{2} * walk.sums * at.octets();
  at.sums += threadIdx.y * team_sums;
  if (!kOneOctet && workspace_sums != nullptr) at.sums = workspace_sums + Team::index() * team_sums;
  const bool has_columns = group < walk.groups && start < walk.hidden;
  // Moves `at` from one end of the thread's octets to the other.
  const auto for_each_octet = [&](bool backwards, auto visit) {
#pragma unroll 1
    for (at.column = backwards ? last : start;; at.column += backwards ? -step : step) {
      visit();
      if (kOneOctet || at.column == (backwards ? start : last)) break;
    }
  };

  cuda::wait_for_previous_kernel();
  for (int which = 0; has_columns && which < walk.sums; ++which) {
    for_each_octet(false, [&] { at.sum(which, 0) = at.sum(which, 1) = {}; });
  }

  // All teams of a block take the same number of steps, as they share its barrier.
#pragma unroll 1
  for (; at.row - chunk < walk.run; at.row += walk.chunks) {
    const bool works = has_columns && at.row < walk.run;
    at.place.forget_addresses();
    Loaded loaded;
    NormOctet octet;
    Sums over_row;
    at.column = last;
    if (works) loaded.for_second_pass(at);
    if (HasNorm && works) {
      for_each_octet(false, [&] {
        loaded.for_first_pass(at);
        octet.read(at, loaded, true);
#pragma unroll
        for (int i = 0; i < kOctet; ++i) {
          over_row.plain += octet.grad[i];
          over_row.along = fmaf(octet.grad[i], octet.standard[i], over_row.along);
        }
      });
    }
    if (HasNorm) over_row = reduce(over_row);
    if (!works) continue;
    const float per_column = cuda::fast_reciprocal(static_cast<float>(walk.hidden));
    const float mean = walk.rms ? 0 : over_row.plain * per_column;
    const float along = over_row.along * per_column;

    for_each_octet(true, [&] {
      if (at.column != last) {
        loaded.for_second_pass(at);
        if (HasNorm) loaded.for_first_pass(at), octet.read(at, loaded, false);
      }
      Values grad;
      loaded.grad_total.get(at.type(kGradTotal), grad);
#pragma unroll
      for (int i = 0; HasNorm && i < kOctet; ++i) {
        grad[i] = fmaf(octet.grad[i] - mean - octet.standard[i] * along, loaded.inverse, grad[i]);
      }
      emit_term(at, 0, grad, loaded.gate, loaded.term);
      const auto emit_later = [&](int t) {
        AnyOctet gate = {};
        AnyOctet term = {};
        at.load_gated(t, gate, term);
        emit_term(at, t, grad, gate, term);
      };
      // The usual second term has a copy of the code, in which its operands' places are constants.
      if (kOneOctet && walk.terms > 1) emit_later(1);
#pragma unroll 1
      for (int t = kOneOctet ? 2 : 1; t < walk.terms; ++t) emit_later(t);
    });
  }

  at.row = chunk;
#pragma unroll 1
  for (int slot = kFirstOutput; has_columns && walk.sums > 0 && slot < kSlots; ++slot) {
    const int which = walk.operands[slot].sum;
    if (which < 0) continue;
    for_each_octet(false, [&] {
      const float4 low = at.sum(which, 0);
      const float4 high = at.sum(which, 1);
      const Values values = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      at.row_of(slot).store(values, at.column, at.count());
    });
  }
}

template <bool HasNorm>
auto instance_for(const WalkPlan& plan) {
  return plan.form == Form::kAligned ? walk_kernel<HasNorm, Access::kAligned> : walk_kernel<HasNorm, Access::kAny>;
}

// A block takes some columns of one row, along x, and its threads along y share the addends.
__global__ __launch_bounds__(kMaxReductionThreads) void reduction_kernel(const __grid_constant__ Reduction reduction,
                                                                         const Divisor blocks_in_row) {
  __shared__ float sums[kMaxReductionThreads];
  std::int64_t row = blockIdx.x;
  const auto column = static_cast<int>(blocks_in_row.divide(row) * blockDim.x + threadIdx.x);
  const bool exists = column < reduction.columns;
  const float* first = reduction.first.row<float>(row) + column;
  cuda::wait_for_previous_kernel();
  float sum = 0;
#pragma unroll 4
  for (std::int64_t k = threadIdx.y; exists && k < reduction.count; k += blockDim.y) {
    sum += first[reduction.addends.offset(k)];
  }
  const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) sums[thread] = sum;
    __syncthreads();
    if (threadIdx.y < half) sum += sums[thread + half * blockDim.x];
  }
  if (exists && threadIdx.y == 0) {
    cuda::store(reduction.out, reduction.out.offset(row) + column * reduction.out.column_stride, sum);
  }
}

void launch_reduction(const Reduction& reduction, bool dependent, const cuda::Queue& queue) {
  constexpr int kUsualThreads = 256;
  constexpr int kAddendsEach = 4;
  const int widest = static_cast<int>(std::bit_ceil<unsigned>(reduction.columns));
  const int tallest = kMaxReductionThreads / std::min(widest, cuda::kWarpSize);
  const auto height =
      static_cast<int>(std::min<std::uint64_t>(std::bit_ceil<std::uint64_t>(reduction.count / kAddendsEach), tallest));
  const int width = std::min(widest, std::max(cuda::kWarpSize, kUsualThreads / height));
  const int blocks_in_row = ceil_div(reduction.columns, width);
  const cuda::Grid grid{
      .blocks = reduction.rows * blocks_in_row, .threads = width, .threads_y = height, .dependent = dependent};
  cuda::launch(reduction_kernel, grid, queue, reduction, Divisor(blocks_in_row));
}

}  // namespace

void gpu_walk(const WalkPlan& plan, const cuda::Queue& queue) {
  const Walk& walk = plan.walk;
  if (plan.form == Form::kNarrow) {
    launch_narrow_walk(plan, queue);
  } else if (walk.groups > 0) {
    cuda::launch(walk.has_norm ? instance_for<true>(plan) : instance_for<false>(plan), plan.grid, queue, walk,
                 Divisor(walk.chunks), reinterpret_cast<float4*>(plan.sums));
  }
  for (const Reduction& reduction : plan.reductions) launch_reduction(reduction, plan.grid.dependent, queue);
}

}  // namespace sidelong::residual
