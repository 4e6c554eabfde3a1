#include "ops/pair_layers/plan.h"

#include <algorithm>
#include <utility>

#include "core/even_part.h"
#include "cpu/parallel.h"
#include "cuda/rows/alignment.h"
#include "ops/pair_layers/attention_core.h"
#include "ops/pair_layers/cpu/product.h"
#include "ops/pair_layers/float_bias.h"
#include "ops/pair_layers/fused/fits.h"
#include "ops/pair_layers/sm90/sums.h"

namespace sidelong::layers {
namespace {

// In place, the multiplication holds all of b, and a and y for one band: 1.25 pair tensors with this many bands.
constexpr int kBandsInPlace = 8;
// Out of place, bands only keep a large input's workspace in check. Each band reads all of b, or of the bias, again.
constexpr int kMostBandRows = 1024;

// A CPU's strip should stay in L2, yet be long enough for each product's packing of the weights not to matter. Its
// planes' stride must not be a power of two, or a column of them would fall into one set of the cache.
constexpr int kCpuStripPairs = 576;
// A GPU's is as long as its temporaries allow, since each strip costs launches and the sums' parts. In place, they are
// also at most a share of z, unless the strip would then not fill the device.
constexpr std::int64_t kGpuStripBytes = std::int64_t{768} << 20;
constexpr std::int64_t kFewestGpuStripPairs = 1 << 13;
constexpr int kShareInPlace = 5;
constexpr int kStripMultiple = kPlaneMultiple * kPlaneMultiple;

// The size of a strip that has all the pairs. It is never 0.
std::int64_t one_strip(const Problem& p) {
  return round_up(std::max<std::int64_t>(whole_band(p).pairs(), 1), kStripMultiple);
}

// Sets `buffers` and `worker_bytes`, for strips of so many pairs.
void lay_out_strip_buffers(Plan& plan, std::int64_t pairs) {
  const Problem& p = plan.problem;
  plan.worker_bytes = 0;
  if (plan.is_float_bias || (plan.is_fused() && !p.is_backward)) return;  // these keep their temporaries on the chip
  const auto take = [&](std::int64_t bytes) {
    return std::exchange(plan.worker_bytes, plan.worker_bytes + round_up(bytes, kWorkspaceAlignment));
  };
  const auto channels = [&](std::int64_t count) {
    return take(pairs * round_up(count, kColumnMultiple) * size_of(p.product_type));
  };
  const bool is_attention = p.kind == Kind::kAttention;  // its projections and their result are whole tensors
  StripBuffers& buffers = plan.buffers;
  const bool sums_as_it_goes = plan.tail_sums_output || (plan.has_gated_sums && p.kind == Kind::kTransition);
  buffers.hidden = channels(is_attention || sums_as_it_goes ? 0 : p.hidden() + plan.ones_columns);
  buffers.update = channels(plan.tail_sums_output ? 0 : p.output.rows);
  // A triangle layer's fused tail is done before its front starts, so they share their room. But the library takes the
  // ones for attention's output bias from `normed`.
  const bool shares = plan.is_fused() && (p.kind == Kind::kMultiplication || (is_attention && plan.has_own_sums()));
  const std::size_t tail_bytes = plan.worker_bytes;
  if (shares) plan.worker_bytes = 0;  // the front's buffers start where the tail's do
  buffers.normed = channels(p.input.ones_column() + (plan.has_own_sums() ? 0 : kColumnMultiple));
  buffers.projected = channels(plan.has_gated_sums               ? 0
                               : is_attention                    ? p.heads()
                               : p.kind == Kind::kMultiplication ? std::max(4 * p.hidden(), p.width())
                                                                 : p.input.rows);
  plan.worker_bytes = std::max(plan.worker_bytes, tail_bytes);
  if (!plan.is_fused() || plan.has_gated_sums) buffers.mask = take(pairs * size_of(DataType::kFloat32));
  if (!plan.is_fused()) {
    for (std::size_t& grad : buffers.grads) grad = channels(p.grad_z ? p.width() : 0);
  }
  if (plan.has_own_product()) buffers.product = take(Product::kRoom * sizeof(float));
  if (plan.has_own_sums() || plan.has_own_product()) return;
  buffers.partial = take(std::max(p.input.sums.count(), p.output.sums.count()) * size_of(plan.partial_type));
}

std::int64_t gpu_strip_pairs(Plan& plan) {
  const Problem& p = plan.problem;
  // A trial layout tells what a pair needs. The sums have no size yet, so it has only what grows with the pairs.
  constexpr int kProbe = kWorkspaceAlignment;
  lay_out_strip_buffers(plan, kProbe);
  const std::int64_t bytes_a_pair = static_cast<std::int64_t>(plan.worker_bytes) / kProbe;
  if (bytes_a_pair == 0) return std::min(one_strip(p), kMostFusedStripPairs);
  const std::int64_t share = p.z.count() * size_of(p.product_type) / kShareInPlace;
  const std::int64_t most = (p.is_in_place ? std::min(share, kGpuStripBytes) : kGpuStripBytes) / bytes_a_pair;
  return even_part(plan.band_at(0).pairs(), std::max(most, kFewestGpuStripPairs), kStripMultiple);
}

void divide(Plan& plan, const Hardware& hardware) {
  const Problem& p = plan.problem;
  const Band whole = whole_band(p);
  plan.band_rows = whole.rows;
  if (!p.has_saved && (p.kind == Kind::kMultiplication || p.kind == Kind::kAttention)) {
    const std::int64_t most = p.is_in_place ? ceil_div(whole.rows, kBandsInPlace) : kMostBandRows;
    plan.band_rows = std::min(whole.rows, even_part(whole.rows, most, kPlaneMultiple));
  }
  if (is_gpu(hardware.family)) {
    plan.strip_pairs = gpu_strip_pairs(plan);
  } else {
    plan.strip_pairs = std::min<std::int64_t>(kCpuStripPairs, one_strip(p));
    plan.workers = cpu::count_workers(hardware.threads, ceil_div(whole.pairs(), kCpuStripPairs));
  }
}

Matrix reserve(Plan& plan, DataType type, std::int64_t rows, std::int64_t columns) {
  return row_major(plan.workspace.reserve<std::byte>(rows * columns * size_of(type)), type, rows, columns);
}

// How many blocks take the same pairs, in Hopper's kernel for a stack's sums.
int blocks_in_part(const Plan& plan, const Stack& stack) {
  if (plan.tail_sums_output && &stack == &plan.problem.output) return 1;
  return plan.has_gated_sums ? count_slices(plan.problem) : SumsShape(stack).blocks_in_part();
}

// Attention is left out: its backward pass must make the very logits whose statistics the forward pass saved.
bool takes_late_weight(const Problem& p, const Stack& stack) {
  return !p.is_backward && (p.kind == Kind::kMultiplication || p.kind == Kind::kTransition) &&
         p.product_type != DataType::kFloat32 && stack.projections[0].weight.type == p.product_type;
}

void reserve_stack(Plan& plan, Stack& stack, const Hardware& hardware) {
  if (stack.count == 0) return;
  if (takes_late_weight(plan.problem, stack)) std::swap(stack.late_weight, stack.norm.weight);
  const std::int64_t columns = stack.ones_column() + kColumnMultiple;
  stack.folded = reserve(plan, plan.problem.product_type, stack.rows, columns);
  // A fused kernel reads whole panels of the bias.
  const std::int64_t late = plan.is_fused() ? stack.late_weight.shape[0] : 0;
  stack.bias = row_of(reserve(plan, DataType::kFloat32, 1, round_up(stack.rows, kPanel) + late), 0);
  if (stack.needs_sums()) {
    const std::int64_t pairs = std::min(plan.strip_pairs, whole_band(plan.problem).pairs());
    stack.parts =
        plan.has_own_sums() ? count_parts(pairs, hardware.multiprocessors, blocks_in_part(plan, stack)) : plan.workers;
    if (plan.is_float_bias) stack.parts = FloatBias(plan.problem).blocks(hardware.multiprocessors);
    stack.sums = rows_of(reserve(plan, DataType::kFloat32, stack.parts * stack.rows, columns), 0, stack.rows);
  }
}

void reserve_planes(Plan& plan) {
  const Problem& p = plan.problem;
  const std::int64_t pairs = whole_band(p).pairs();
  const auto planes = [&](std::int64_t count) { return reserve(plan, plane_type(p), p.hidden(), count); };
  const std::int64_t in_band = plan.band_at(0).pairs();
  plan.planes = p.has_saved ? lay_out_saved(p).planes : Planes{planes(in_band), planes(pairs), planes(in_band)};
  if (p.is_backward && p.needs_input_gradients()) {
    plan.grad_planes = {planes(pairs), planes(pairs), planes(pairs)};
    plan.grad_output_gate = reserve(plan, p.product_type, pairs, p.width());
  }
}

void reserve_attention(Plan& plan) {
  const Problem& p = plan.problem;
  const auto tensors = [&](DataType bias_type) {
    const std::int64_t in_band = plan.band_at(0).pairs();
    return AttentionTensors{reserve(plan, p.product_type, in_band, 4 * p.hidden()),
                            reserve(plan, p.product_type, in_band, p.hidden()),
                            bias_at(reserve(plan, bias_type, whole_band(p).pairs(), p.heads()).data, bias_type, p)};
  };
  plan.attention = p.has_saved ? lay_out_saved(p).attention : tensors(p.product_type);
  if (p.is_backward && !p.needs_input_gradients()) return;
  if (p.is_backward) plan.grad_attention = tensors(DataType::kFloat32);
  if (plan.tail_finds_delta)
    plan.grad_attention.stats = plan.workspace.reserve<float>(whole_band(p).pairs() * p.heads());
  for (std::int64_t row = 0; p.z && row < p.z.shape[1]; row += plan.band_rows) {
    plan.core_bytes = std::max(plan.core_bytes, plan_core(plan, plan.band_at(row)).workspace_bytes());
  }
}

void choose_backward_kernels(Plan& plan) {
  const Problem& p = plan.problem;
  plan.tail_finds_delta = p.kind == Kind::kAttention && p.hidden() == p.heads() * kUnit && p.needs_input_gradients();
  if (!plan.has_own_sums() || p.width() != kSummedWidth) return;
  const bool is_multiplication = p.kind == Kind::kMultiplication;
  const bool is_swiglu = p.kind == Kind::kTransition && p.input.count > kHiddenGate;
  plan.tail_sums_output =
      p.output.needs_sums() && p.hidden() == kSummedWidth && (is_multiplication || plan.tail_finds_delta);
  plan.has_gated_sums = p.input.needs_all_sums() &&
                        (is_multiplication || (is_swiglu && p.output.needs_sums() && !p.output.needs_bias_sums()));
}

}  // namespace

Band Plan::band_at(std::int64_t first_row) const {
  const Band whole = whole_band(problem);
  return {whole.batch, first_row, std::min(band_rows, whole.rows - first_row), whole.columns};
}

Family choose_family(const Problem& problem, const Hardware& hardware) {
  if (!is_gpu(hardware.family)) return hardware.family;
  if (!fits_fused_kernels(problem, hardware)) return Family::kRows;
  return hardware.has_wgmma ? Family::kSm90 : Family::kSm80;
}

Plan plan(const Problem& problem, const Target& target) {
  const Hardware& hardware = target.hardware();
  Plan plan{problem, target.context(), choose_family(problem, hardware)};
  // Forcing sm90 would only make the core refuse what sm80 can run.
  if (hardware.is_forced && hardware.family != Family::kSm90) plan.context.kernel = name_of(hardware.family);
  if (is_gpu(hardware.family)) {
    plan.is_float_bias = fits_float_bias(problem);
    plan.ones_columns =
        plan.has_own_sums() ? 0 : cuda::kOctet;  // aligned for cuBLAS, and all that a fused kernel writes
  } else {
    plan.partial_type = problem.product_type;
  }
  if (plan.is_fused() && problem.kind == Kind::kTransition) lengthen_rows(plan.problem);
  if (plan.is_fused() && problem.is_backward) choose_backward_kernels(plan);
  divide(plan, hardware);
  reserve_stack(plan, plan.problem.input, hardware);
  reserve_stack(plan, plan.problem.output, hardware);
  lay_out_strip_buffers(plan, plan.strip_pairs + (plan.is_fused() ? kTilePairs : 0));
  if (plan.is_fused()) {
    plan.sheets = order_sheets(problem, plan.has_gated_sums);
    const int count = static_cast<int>(plan.sheets.sources.size());
    plan.packed = {plan.workspace.reserve<std::byte>(count * kSheetBytes), count};
  }
  if (problem.kind == Kind::kMultiplication) reserve_planes(plan);
  if (problem.kind == Kind::kAttention) reserve_attention(plan);
  const std::size_t scratch_bytes = std::max(plan.workers * plan.worker_bytes, plan.core_bytes);
  plan.scratch = plan.workspace.reserve<std::byte>(static_cast<std::int64_t>(scratch_bytes));
  return plan;
}

void locate(Plan& plan, const Scratch& scratch) {
  for (Stack* stack : {&plan.problem.input, &plan.problem.output}) {
    scratch.locate(stack->folded, stack->bias, stack->sums);
  }
  for (Planes* planes : {&plan.planes, &plan.grad_planes}) scratch.locate(planes->a, planes->b, planes->y);
  for (AttentionTensors* tensors : {&plan.attention, &plan.grad_attention}) {
    scratch.locate(tensors->projected, tensors->attended, tensors->bias);
  }
  scratch.locate(plan.scratch, plan.grad_output_gate, plan.grad_attention.stats, plan.packed);
}

}  // namespace sidelong::layers
