// Triangle multiplication. The front makes a and b as planes, which are one [n, n] matrix for each channel. Each
// channel's two planes are multiplied, and the tail turns the planes of y into the update.
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {
namespace {

// The planes of a band as a batch of [rows, columns] matrices, one for each channel and entry, or their transposes.
Strided<3> as_batch(const Matrix& planes, const Band& band, bool transpose = false) {
  Strided<3> batch{planes.data,
                   planes.type,
                   {planes.shape[0] * band.batch, band.rows, band.columns},
                   {band.rows * band.columns, band.columns, 1}};
  if (transpose) std::swap(batch.shape[1], batch.shape[2]), std::swap(batch.stride[1], batch.stride[2]);
  return batch;
}

// The last band may be shorter than the room for it.
Matrix for_band(const Matrix& room, const Band& band) {
  return row_major(room.data, room.type, room.shape[0], band.pairs());
}

Matrix projected_planes(const Plan& plan, const Strip& strip, Span span) {
  return plan.problem.input.rows_for(span, strip.planes(plan.buffers.projected, 4 * plan.problem.hidden()));
}

GatePlanes gate_of(const Plan& plan, const Strip& strip, int values, const Matrix& gated) {
  const int gates = values == kA ? kAGate : kBGate;
  return {projected_planes(plan, strip, {values, values}), projected_planes(plan, strip, {gates, gates}), strip.mask(),
          strip.own_columns(gated)};
}

// Either of a and b may be absent.
void front(const Plan& plan, Executor& executor, const Band& band, const Matrix& a, const Matrix& b) {
  const Span span{a ? kA : kBGate, b ? kB : kAGate};
  for_each_strip(plan, executor, band, [&](const Strip& strip) {
    if (plan.is_fused()) {
      const int half = plan.sheets.in_front / 2;  // a's sheets, and then b's
      const Sheets weights = plan.packed.part(a ? 0 : half, a && b ? 2 * half : half);
      return strip.run(MultiplicationFront{strip.fused(weights), {strip.own_columns(a), strip.own_columns(b)}});
    }
    strip.normalize(true);
    strip.project_to_planes(span, projected_planes(plan, strip, span));
    if (a) strip.run(gate_of(plan, strip, kA, a));
    if (b) strip.run(gate_of(plan, strip, kB, b));
  });
}

// Leaves the normed y in `hidden`, as planes.
Update make_update(const Plan& plan, const Strip& strip, const Matrix& y, const Matrix& hidden) {
  strip.run(NormalizePlanes{plan.problem.normalization, strip.own_columns(y), hidden, plan.problem.output.late_weight});
  Update update = strip.project_hidden(transposed(hidden));
  update.gates = strip.rows(plan.buffers.projected, plan.problem.width());
  strip.normalize();
  strip.project({kOutputGate, kOutputGate}, update.gates);
  return update;
}

// A band of y needs all of b but only its own band of a. So once b is made, each band of z may be overwritten.
void forward(const Plan& plan, Executor& executor) {
  const Band whole = whole_band(plan.problem);
  const Matrix& b = plan.planes.b;
  const bool is_one_band = plan.band_rows == whole.rows;
  if (!is_one_band) front(plan, executor, whole, {}, b);
  for (std::int64_t row = 0; row < whole.rows; row += plan.band_rows) {
    const Band band = plan.band_at(row);
    const Matrix a = for_band(plan.planes.a, band), y = for_band(plan.planes.y, band);
    front(plan, executor, band, a, is_one_band ? b : Matrix{});
    multiply_batches(plan, executor, as_batch(a, band), as_batch(b, whole, true), as_batch(y, band));
    for_each_strip(plan, executor, band, [&](const Strip& strip) {
      if (plan.is_fused()) return strip.run(MultiplicationTail{strip.fused(plan.tail_sheets()), strip.own_columns(y)});
      strip.finish(make_update(plan, strip, y, strip.planes(plan.buffers.hidden, plan.problem.hidden())));
    });
  }
}

void tail_backward(const Plan& plan, const Strip& strip) {
  const Problem& p = plan.problem;
  const Matrix y = strip.own_columns(plan.planes.y), grad_y = strip.own_columns(plan.grad_planes.y);
  const Matrix grad_gate = strip.own_rows(plan.grad_output_gate);
  if (plan.is_fused()) {
    const bool sums_later = p.output.needs_sums() && !plan.tail_sums_output;
    const Matrix normed = present_if(sums_later, strip.rows(plan.buffers.hidden, p.hidden() + plan.ones_columns));
    const Matrix grad_update = present_if(sums_later, strip.blank_update().values);
    const SumParts sums = plan.tail_sums_output ? strip.sums_of(p.output) : SumParts{};
    strip.run(
        MultiplicationTailBackward{strip.fused(plan.tail_sheets()), y, grad_y, grad_gate, normed, grad_update, sums});
    if (sums_later) strip.add_output_gradient(grad_update, normed);
    return;
  }
  const Matrix hidden = strip.planes(plan.buffers.hidden, p.hidden());
  const Update update = make_update(plan, strip, plan.planes.y, hidden);
  strip.run(FinishBackward{strip.pairs, update, p.grad_out, grad_gate});
  strip.add_output_gradient(update.values, transposed(hidden));
  if (!p.needs_input_gradients()) return;
  strip.multiply(transposed(strip.output_weights()), transposed(update.values), hidden);
  strip.run(NormalizePlanesBackward{p.normalization, y, hidden, grad_y});
}

void front_backward(const Plan& plan, const Strip& strip) {
  const Matrix grad_a = strip.own_columns(plan.grad_planes.a), grad_b = strip.own_columns(plan.grad_planes.b);
  const Strip::Source output_gate{{kOutputGate, kOutputGate}, strip.own_rows(plan.grad_output_gate)};
  if (plan.is_fused()) {
    const Matrix grad = strip.grad_projected_if_needed(4 * plan.problem.hidden());
    const Line mask = plan.has_gated_sums ? strip.mask_room() : Line{};
    strip.run(MultiplicationFrontBackward{
        strip.fused_front(), {grad_a, grad_b}, output_gate.grad, grad, strip.normed_if_needed(), mask});
    if (plan.has_gated_sums) {
      return strip.run(MultiplicationSums{strip.gated_sums(), mask, {grad_a, grad_b}, output_gate.grad});
    }
    return strip.end_fused_front({{{kA, kB}, grad}, output_gate});
  }
  strip.normalize(true);
  strip.project_to_planes({kAGate, kBGate}, projected_planes(plan, strip, {kAGate, kBGate}));
  strip.run(GatePlanesBackward{gate_of(plan, strip, kA, plan.planes.a), grad_a});
  strip.run(GatePlanesBackward{gate_of(plan, strip, kB, plan.planes.b), grad_b});
  strip.pass_back({{{kA, kB}, transposed(projected_planes(plan, strip, {kA, kB}))}, output_gate});
}

void backward(const Plan& plan, Executor& executor) {
  const Band whole = whole_band(plan.problem);
  const Planes &saved = plan.planes, &grads = plan.grad_planes;
  for_each_strip(plan, executor, whole, [&](const Strip& strip) { tail_backward(plan, strip); });
  if (!plan.problem.needs_input_gradients()) return;
  multiply_batches(plan, executor, as_batch(grads.y, whole), as_batch(saved.b, whole), as_batch(grads.a, whole));
  multiply_batches(plan, executor, as_batch(grads.y, whole, true), as_batch(saved.a, whole), as_batch(grads.b, whole));
  for_each_strip(plan, executor, whole, [&](const Strip& strip) { front_backward(plan, strip); });
}

}  // namespace

void run_multiplication(const Plan& plan, Executor& executor) {
  (plan.problem.is_backward ? backward : forward)(plan, executor);
}

}  // namespace sidelong::layers
