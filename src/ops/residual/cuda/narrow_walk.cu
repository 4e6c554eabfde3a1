// The backward pass of the usual modulated call: its streams have one 16-bit type T, every term is a full one, and only
// the first may have a gate. In 16 bits walk.cu is bound by its instructions, and this kernel has a third as many.
//
// A team takes a chunk, and a thread owns one octet of columns, which it loads a row ahead. It keeps the gate, the
// weight and the sums for the gradients in registers. So a factor that is the same along the run is loaded, and goes
// through its sigmoid, once a chunk, and the sigmoid's slope multiplies the finished sum.
#include "ops/residual/cuda/walk.cuh"

namespace sidelong::residual {
namespace {

// A gate or a weight. One that is absent is ones.
struct Factor {
  AnyOctet next = {};
  Values values = {1, 1, 1, 1, 1, 1, 1, 1};
};

// `ByRow`: some factor may have a gradient for each row.
template <bool HasNorm, bool ByRow, class T>
class Walker {
 public:
  SIDELONG_DEVICE Walker(const Walk& walk, std::int64_t group)
      : walk_(walk), place_(GroupPlace::of(walk, group)), column_(Team::rank() * kOctet) {}

  SIDELONG_DEVICE void prefetch(unsigned row) const {
    if (has(kGradTotal)) cuda::prefetch(stream(kGradTotal, row).data);
    if (HasNorm) cuda::prefetch(stream(kTotal, row).data), cuda::prefetch(stream(kGradNormed, row).data);
    if (has(kTerm)) cuda::prefetch(stream(kTerm, row).data);
  }

  SIDELONG_DEVICE void load(unsigned row, bool is_first) {
    if (has(kGradTotal)) stream(kGradTotal, row).load(next_.grad_total, 0);
    if constexpr (HasNorm) {
      stream(kTotal, row).load(next_.total, 0);
      stream(kGradNormed, row).load(next_.grad_normed, 0);
      const auto* stats = reinterpret_cast<const float*>(place_.locate(walk_.operands[kStats], row));
      next_.mean = stats[0];
      next_.inverse = stats[walk_.operands[kStats].column_stride];
      if (is_new(kWeight, is_first)) any_row(kWeight, row).load(weight_.next, column_, kOctet);
    }
    if (has(kTerm)) stream(kTerm, row).load(next_.term, 0);
    if (is_new(kGate, is_first)) any_row(kGate, row).load_gate(gate_.next, column_, kOctet);
  }

  // Moves on to the row that was loaded last.
  SIDELONG_DEVICE void advance(bool is_first) {
    place_.forget_addresses();
    now_ = next_;
    if (is_new(kGate, is_first)) get_factors(gate_.next, type(kGate), walk_.sigmoid_gates[0], gate_.values);
    if constexpr (HasNorm) {
      if (is_new(kWeight, is_first)) get_factors(weight_.next, type(kWeight), walk_.sigmoid_weight, weight_.values);
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        standard_[i] = (now_.total[i] - now_.mean) * now_.inverse;
        grad_[i] = now_.grad_normed[i];
      }
    }
  }

  // Back through the weight and the bias.
  SIDELONG_DEVICE Sums begin_row(unsigned row) {
    Sums over_row;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      grad_bias_[i] += grad_[i];
      grad_weight_[i] = fmaf(grad_[i], standard_[i], grad_weight_[i]);
      grad_[i] *= weight_.values[i];
      over_row.plain += grad_[i];
      over_row.along = fmaf(grad_[i], standard_[i], over_row.along);
    }
    if (ByRow) write_norm_gradients(row, false);
    return over_row;
  }

  // Back through the norm, and on to the terms and the gate.
  SIDELONG_DEVICE void end_row(unsigned row, Sums over_row) {
    Values grad;
    now_.grad_total.get(grad);
    if constexpr (HasNorm) {
      const float per_column = cuda::fast_reciprocal(static_cast<float>(walk_.hidden));
      const float mean = walk_.rms ? 0 : over_row.plain * per_column;
      const float along = over_row.along * per_column;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) grad[i] = fmaf(grad_[i] - mean - standard_[i] * along, now_.inverse, grad[i]);
    }
    Values scaled;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      scaled[i] = walk_.scales[0] * grad[i];
      grad_gate_[i] = fmaf(scaled[i], now_.term[i], grad_gate_[i]);
      scaled[i] *= gate_.values[i];
    }
    if (has(kGradTerm)) stream(kGradTerm, row).store(scaled, 0);
    if (ByRow) write_gate_gradient(row, false);
#pragma unroll
    for (int t = 1; t < kMaxTerms; ++t) {
      if (t >= walk_.terms) break;
#pragma unroll
      for (int i = 0; i < kOctet; ++i) scaled[i] = walk_.scales[t] * grad[i];
      stream(kGradTerm + t, row).store(scaled, 0);
    }
  }

  SIDELONG_DEVICE void write_sums(unsigned chunk) {
    if (HasNorm) write_norm_gradients(chunk, true);
    write_gate_gradient(chunk, true);
  }

 private:
  // An absent one is zeros.
  struct Streams {
    cuda::Octet<T> total = {}, grad_normed = {}, grad_total = {}, term = {};
    float mean = 0, inverse = 0;
  };

  SIDELONG_DEVICE bool has(int slot) const { return static_cast<bool>(walk_.operands[slot]); }
  SIDELONG_DEVICE DataType type(int slot) const { return walk_.operands[slot].type; }
  SIDELONG_DEVICE bool is_new(int slot, bool is_first) const {
    return is_first ? has(slot) : static_cast<unsigned>(walk_.operands[slot].run_step) != 0;
  }
  // From the thread's column on.
  SIDELONG_DEVICE cuda::TypedRow<T, Access::kAligned> stream(int slot, unsigned row) const {
    return {reinterpret_cast<T*>(place_.locate(walk_.operands[slot], row)) + static_cast<unsigned>(column_), 1};
  }
  SIDELONG_DEVICE RowAt<Access::kAligned> any_row(int slot, unsigned row) const {
    return {place_.locate(walk_.operands[slot], row), type(slot), walk_.operands[slot].column_stride};
  }

  SIDELONG_DEVICE void write_norm_gradients(unsigned row, bool summed) {
    write(kGradWeight, row, summed, grad_weight_, walk_.sigmoid_weight, weight_.values);
    write(kGradBias, row, summed, grad_bias_, false, {});
  }
  SIDELONG_DEVICE void write_gate_gradient(unsigned row, bool summed) {
    write(kGradGate, row, summed, grad_gate_, walk_.sigmoid_gates[0], gate_.values);
  }

  // Writes a gradient and starts it afresh, if whether the walk sums it is as `summed` says.
  SIDELONG_DEVICE void write(int slot, unsigned row, bool summed, Values& gradient, bool through_sigmoid,
                             const Values& factors) const {
    if (!has(slot) || (walk_.operands[slot].sum >= 0) != summed) return;
    if (through_sigmoid) apply_sigmoid_slope(factors, gradient);
    any_row(slot, row).store(gradient, column_, kOctet);
#pragma unroll
    for (float& each : gradient) each = 0;
  }

  const Walk& walk_;
  GroupPlace place_;
  int column_;
  Streams now_, next_;
  Factor gate_, weight_;
  Values standard_ = {};
  Values grad_ = {};  // of the norm's output, and then of the standardized total
  Values grad_gate_ = {}, grad_weight_ = {}, grad_bias_ = {};
};

template <bool HasNorm, bool ByRow, class T>
__global__ __launch_bounds__(walk_resident_threads(Form::kNarrow, HasNorm),
                             1) void narrow_walk_kernel(const __grid_constant__ Walk walk, const Divisor chunks) {
  cuda::TeamReducer<Sums> reduce(HasNorm && gridDim.y > 1);
  std::int64_t group = Team::index();
  auto row = static_cast<unsigned>(chunks.divide(group));
  const auto step = static_cast<unsigned>(walk.chunks);
  const auto run = static_cast<unsigned>(walk.run);
  const unsigned end = group < walk.groups && Team::rank() * kOctet < walk.hidden ? run : 0;
  // One row in flight does not cover the latency of memory if it has few tensors, or its team only a few rows to go.
  const bool prefetches = !HasNorm || (walk.sums == 0 && gridDim.y == 1);
  Walker<HasNorm, ByRow, T> walker(walk, group);
  cuda::wait_for_previous_kernel();
  if (row < end) walker.load(row, true);

  // All teams of a block take the same number of steps, as they share its barrier.
#pragma unroll 1
  for (unsigned done = 0; done < run; done += step, row += step) {
    if (row < end) walker.advance(done == 0);
    if (row + step < end) walker.load(row + step, false);
    if (prefetches && row + 2 * step < end) walker.prefetch(row + 2 * step);
    Sums over_row;
    if (HasNorm && row < end) over_row = walker.begin_row(row);
    if (HasNorm) over_row = reduce(over_row);
    if (row < end) walker.end_row(row, over_row);
  }
  if (end > 0) walker.write_sums(row % step);
}

template <class T>
auto instance_for(const Walk& walk) {
  const bool by_row = std::ranges::any_of(std::array<Slot, 3>{kGradGate, kGradWeight, kGradBias}, [&walk](Slot slot) {
    return walk.operands[slot] && walk.operands[slot].sum < 0;
  });
  if (!walk.has_norm) return narrow_walk_kernel<false, true, T>;
  return by_row ? narrow_walk_kernel<true, true, T> : narrow_walk_kernel<true, false, T>;
}

}  // namespace

void launch_narrow_walk(const WalkPlan& plan, const cuda::Queue& queue) {
  const Walk& walk = plan.walk;
  const bool half = stream_type(walk) == DataType::kFloat16;
  cuda::launch(half ? instance_for<cuda::Half>(walk) : instance_for<cuda::BFloat16>(walk), plan.grid, queue, walk,
               Divisor(walk.chunks));
}

}  // namespace sidelong::residual
