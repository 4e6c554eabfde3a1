#include "ops/pair_layers/strip.h"

#include <algorithm>

#include "cpu/parallel.h"

namespace sidelong::layers {
namespace {

Matrix second_grad(std::initializer_list<Strip::Source> sources) {
  return sources.size() > 1 ? std::data(sources)[1].grad : Matrix{};
}

Matrix matrix_at(const Strided<3>& batch, std::int64_t entry) {
  return {element_address(batch, batch.offset(entry)),
          batch.type,
          {batch.shape[1], batch.shape[2]},
          {batch.stride[1], batch.stride[2]}};
}

float* product_room(const Plan& plan, int worker) {
  return reinterpret_cast<float*>(plan.scratch + worker * plan.worker_bytes + plan.buffers.product);
}

}  // namespace

void Strip::multiply(const Matrix& a, const Matrix& b, const Matrix& c) const {
  if (plan_.has_own_product()) return executor_.run(Product{a, b, c, false, product_room(plan_, worker_)});
  const Device device = plan_.problem.device;
  executor_.multiply(view_of(a, device), view_of(b, device), view_of(c, device));
}

Matrix Strip::rows(std::size_t buffer, std::int64_t channels) const {
  const std::int64_t stride = round_up(channels, kColumnMultiple);
  return columns_of(row_major(address(buffer), plan_.problem.product_type, pairs.count(), stride), 0, channels);
}

Matrix Strip::planes(std::size_t buffer, std::int64_t channels) const {
  return row_major(address(buffer), plan_.problem.product_type, channels, pairs.count());
}

void Strip::normalize(bool gather_mask) const {
  const Problem& p = plan_.problem;
  const Matrix padded = rows(plan_.buffers.normed, p.input.folded.shape[1]);
  run(Normalize{pairs, p.normalization, p.z, p.mask, padded, gather_mask ? mask() : Line{}, p.input.late_weight});
}

Matrix Strip::normed() const {
  return rows(plan_.buffers.normed, plan_.problem.input.ones_column() + plan_.ones_columns);
}

Line Strip::mask() const { return plan_.problem.mask ? mask_room() : Line{}; }

Line Strip::mask_room() const { return {address(plan_.buffers.mask), DataType::kFloat32, {pairs.count()}, {1}}; }

Matrix Strip::input_weights(Span span) const {
  const Stack& input = plan_.problem.input;
  return columns_of(input.rows_for(span, input.folded), 0, normed().shape[1]);
}

Matrix Strip::output_weights() const { return columns_of(plan_.problem.output.folded, 0, plan_.problem.hidden()); }

void Strip::project(Span span, const Matrix& to) const { multiply(normed(), transposed(input_weights(span)), to); }

void Strip::project_to_planes(Span span, const Matrix& to) const {
  multiply(input_weights(span), transposed(normed()), to);
}

Update Strip::blank_update() const {
  const Problem& p = plan_.problem;
  return {.values = rows(plan_.buffers.update, p.width()), .bias = p.output.bias, .dropout_scale = p.dropout_scale};
}

Update Strip::project_hidden(const Matrix& hidden) const {
  const Update update = blank_update();
  multiply(hidden, transposed(output_weights()), update.values);
  return update;
}

void Strip::finish(const Update& update) const {
  const Problem& p = plan_.problem;
  run(Finish{pairs, update, p.residual ? p.z : PairTensor{}, p.out});
}

void Strip::add_to_sums(const Stack& stack, Span span, std::int64_t first_column, const Matrix& grad,
                        const Matrix& input) const {
  const Matrix own = rows_of(stack.sums, worker_ * stack.rows, stack.rows);
  const Matrix sums = columns_of(stack.rows_for(span, own), first_column, input.shape[1]);
  if (plan_.has_own_product()) {
    return executor_.run(Product{transposed(grad), input, sums, !is_first_, product_room(plan_, worker_)});
  }
  if (is_first_ && plan_.partial_type == sums.type) return multiply(transposed(grad), input, sums);
  const Matrix partial{address(plan_.buffers.partial),
                       plan_.partial_type,
                       {sums.shape[0], sums.shape[1]},
                       {round_up(sums.shape[1], kColumnMultiple), 1}};
  multiply(transposed(grad), input, partial);
  run(Add{is_first_ ? Matrix{} : sums, partial, sums});
}

void Strip::add_own_sums(const Stack& stack, const Matrix& grad, const Matrix& more, const Matrix& input) const {
  if (stack.needs_sums()) run(WeightSums{SumsShape(stack), {grad, more}, input, sums_of(stack)});
}

GatedSums Strip::gated_sums() const {
  const Problem& p = plan_.problem;
  return {plan_.slice_sheets(), p.input.bias, static_cast<int>(p.hidden()), normed(), sums_of(p.input)};
}

void Strip::add_output_gradient(const Matrix& grad, const Matrix& hidden) const {
  const Problem& p = plan_.problem;
  if (plan_.has_own_sums()) return add_own_sums(p.output, grad, {}, hidden);
  if (!p.output.needs_sums()) return;
  const bool has_ones = hidden.shape[1] > p.hidden();
  if (has_ones || p.output.needs_weight_sums()) add_to_sums(p.output, {0, 0}, 0, grad, hidden);
  if (!has_ones && p.output.needs_bias_sums()) {
    const Matrix ones = columns_of(normed(), p.input.ones_column(), plan_.ones_columns);
    add_to_sums(p.output, {0, 0}, p.output.ones_column(), grad, ones);
  }
}

// One product for each run of projections that are not frozen.
void Strip::add_input_gradients(std::initializer_list<Source> sources) const {
  const Stack& input = plan_.problem.input;
  if (plan_.has_own_sums()) return add_own_sums(input, sources.begin()->grad, second_grad(sources), normed());
  for (const auto& [span, grad] : sources) {
    for (int first = span.first; first <= span.last; ++first) {
      if (!input.needs_sums(input.projections[first])) continue;
      Span learning{first, first};
      while (learning.last < span.last && input.needs_sums(input.projections[learning.last + 1])) ++learning.last;
      const std::int64_t first_channel = input.first_row_of(learning) - input.first_row_of(span);
      add_to_sums(input, learning, 0, columns_of(grad, first_channel, input.rows_in(learning)), normed());
      first = learning.last;
    }
  }
}

void Strip::pass_back(std::initializer_list<Source> sources) const {
  const Problem& p = plan_.problem;
  add_input_gradients(sources);
  if (!p.grad_z) return;
  NormalizeBackward step{pairs, p.normalization, p.z, p.residual ? p.grad_out : PairTensor{}, p.grad_z, {}};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const auto& [span, grad] = std::data(sources)[i];
    step.grads[i] = rows(plan_.buffers.grads[i], p.width());
    multiply(grad, columns_of(input_weights(span), 0, p.width()), step.grads[i]);
  }
  run(step);
}

Fused Strip::fused(const Sheets& weights) const {
  const Problem& p = plan_.problem;
  const PairTensor& residual = p.is_backward ? p.grad_out : p.z;
  const auto late_weight_at = [](const Stack& stack) {
    return stack.late_weight ? static_cast<int>(stack.bias.shape[0] - stack.width) : 0;
  };
  return {.tiles = Tiling(p.z, band_, pairs),
          .weights = weights,
          .how = p.normalization,
          .hidden = static_cast<int>(p.hidden()),
          .input_bias = p.input.bias,
          .output_bias = p.output.bias,
          .input_weight_at = late_weight_at(p.input),
          .output_weight_at = late_weight_at(p.output),
          .z = p.z,
          .mask = p.mask,
          .dropout_scale = p.dropout_scale,
          .out = p.out,
          .grad_out = p.grad_out,
          .grad_z = p.grad_z,
          .residual = p.residual ? residual : PairTensor{}};
}

Fused Strip::fused_front() const {
  Fused step = fused(plan_.front_sheets());
  if (!fits_in_registers(plan_.problem)) step.grad_z = {};
  return step;
}

void Strip::end_fused_front(std::initializer_list<Source> sources) const {
  if (plan_.problem.grad_z && !fits_in_registers(plan_.problem)) {
    run(ProjectBackward{fused(plan_.last_sheets()), {sources.begin()->grad, second_grad(sources)}, {}, {}, {}});
  }
  add_input_gradients(sources);
}

Matrix Strip::grad_projected_if_needed(std::int64_t channels) const {
  const Problem& p = plan_.problem;
  return present_if((p.input.needs_sums() && !plan_.has_gated_sums) || (p.grad_z && !fits_in_registers(p)),
                    rows(plan_.buffers.projected, channels));
}

Matrix Strip::normed_if_needed() const { return present_if(plan_.problem.input.needs_sums(), normed()); }

void for_each_strip(const Plan& plan, Executor& executor, const Band& band,
                    const std::function<void(const Strip&)>& visit) {
  const std::int64_t size = plan.strip_pairs;
  const int workers = cpu::count_workers(plan.workers, (band.pairs() + size - 1) / size);
  const auto start = [&](std::int64_t pair) {
    if (pair >= band.pairs()) return band.pairs();
    return plan.is_fused() ? tile_start(band, pair) : pair;
  };
  executor.share(workers, [&](int worker) {
    for (std::int64_t first = worker * size; first < band.pairs(); first += workers * size) {
      const Pairs pairs(plan.problem.z, band, start(first), start(first + size) - start(first));
      visit(Strip(plan, executor, band, pairs, worker, first == worker * size));
    }
  });
}

void multiply_batches(const Plan& plan, Executor& executor, const Strided<3>& a, const Strided<3>& b,
                      const Strided<3>& c) {
  const Device device = plan.problem.device;
  if (!plan.has_own_product()) return executor.multiply(view_of(a, device), view_of(b, device), view_of(c, device));
  // Each worker takes an equal share of all the rows, so there may be fewer matrices than workers.
  const std::int64_t rows = c.shape[1], all_rows = c.shape[0] * rows, share = ceil_div(all_rows, plan.workers);
  executor.share(plan.workers, [&](int worker) {
    for (std::int64_t row = worker * share, end = std::min(row + share, all_rows); row < end;) {
      const std::int64_t entry = row / rows, first = row % rows, count = std::min(rows - first, end - row);
      const auto own = [&](const Strided<3>& batch) { return rows_of(matrix_at(batch, entry), first, count); };
      executor.run(Product{own(a), matrix_at(b, entry), own(c), false, product_room(plan, worker)});
      row += count;
    }
  });
}

}  // namespace sidelong::layers
