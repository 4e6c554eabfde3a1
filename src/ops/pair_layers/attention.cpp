// The triangle attention layer, and the pair bias, which is its first stage alone.
#include "ops/pair_layers/attention_core.h"
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {
namespace {

constexpr Span kTokens{kQuery, kAttentionGate};

// The bias is the last projection of either layer.
Span bias_span(const Plan& plan) { return {plan.problem.input.count - 1, plan.problem.input.count - 1}; }

Matrix strip_bias(const Plan& plan, const Strip& strip) {
  return strip.rows(plan.buffers.projected, plan.problem.input.rows_in(bias_span(plan)));
}

// Either of `projected`, which has the band's pairs, and `bias` may be absent.
void front(const Plan& plan, const Strip& strip, const Matrix& projected, const PairTensor& bias) {
  if (plan.is_fused()) {
    const int for_bias = static_cast<int>(plan.problem.width()) / kPanel, for_tokens = plan.sheets.in_front - for_bias;
    const Sheets weights =
        plan.packed.part(projected ? 0 : for_tokens, (projected ? for_tokens : 0) + (bias ? for_bias : 0));
    return strip.run(AttentionFront{strip.fused(weights), strip.own_rows(projected), bias});
  }
  strip.normalize();
  if (projected) strip.project(kTokens, strip.own_rows(projected));
  if (!bias) return;
  const Update update{.values = strip_bias(plan, strip)};
  strip.project(bias_span(plan), update.values);
  strip.run(Finish{strip.pairs, update, {}, bias});
}

void front_backward(const Plan& plan, const Strip& strip, const Matrix& grad_projected, const PairTensor& grad_bias) {
  const Strip::Source tokens{kTokens, strip.own_rows(grad_projected)}, bias{bias_span(plan), strip_bias(plan, strip)};
  if (plan.is_fused()) {
    strip.run(ProjectBackward{
        strip.fused(plan.last_sheets()), {tokens.grad}, grad_bias, bias.grad, strip.normed_if_needed()});
    return grad_projected ? strip.add_input_gradients({tokens, bias}) : strip.add_input_gradients({bias});
  }
  if (plan.problem.input.needs_sums()) strip.normalize();
  strip.run(FinishBackward{strip.pairs, {.values = bias.grad}, grad_bias, {}});
  grad_projected ? strip.pass_back({tokens, bias}) : strip.pass_back({bias});
}

void tail(const Plan& plan, const Strip& strip) {
  const Matrix attended = strip.own_rows(plan.attention.attended);
  if (!plan.is_fused()) return strip.finish(strip.project_hidden(attended));
  strip.run(ProjectOutput{strip.fused(plan.tail_sheets()), attended});
}

void add_gate(AttentionTailBackward& step, const Plan& plan, const Strip& strip) {
  const std::int64_t hidden = plan.problem.hidden();
  const auto gate_in = [&](const Matrix& m) { return columns_of(strip.own_rows(m), kAttentionGate * hidden, hidden); };
  step.gate = gate_in(plan.attention.projected);
  step.grad_gate = gate_in(plan.grad_attention.projected);
  step.attended = strip.own_rows(plan.attention.attended);
  step.delta = delta_of(plan);
}

void tail_backward(const Plan& plan, const Strip& strip) {
  const Problem& p = plan.problem;
  const Update update = strip.blank_update();
  const Matrix grad_attended = strip.own_rows(plan.grad_attention.attended);
  if (plan.is_fused()) {
    const Matrix grad_update = present_if(p.output.needs_sums() && !plan.tail_sums_output, update.values);
    AttentionTailBackward step{strip.fused(plan.tail_sheets()), grad_attended, grad_update};
    if (plan.tail_finds_delta) add_gate(step, plan, strip);
    if (plan.tail_sums_output) step.output_sums = strip.sums_of(p.output);
    strip.run(step);
    if (plan.tail_sums_output) return;
  } else {
    strip.run(FinishBackward{strip.pairs, update, p.grad_out, {}});
    if (grad_attended) strip.multiply(update.values, strip.output_weights(), grad_attended);
  }
  // Only its column of ones is read. That is wasteful, but few models give this output a bias.
  if (p.output.needs_bias_sums() && !plan.has_own_sums()) strip.normalize();
  strip.add_output_gradient(update.values, strip.own_rows(plan.attention.attended));
}

void run_core(const Plan& plan, Executor& executor, const Band& band) {
  executor.run(plan_core(plan, band), {plan.scratch, plan.core_bytes});
}

// A row attends within itself, under the whole bias. So once that is made, each band of z may be overwritten.
void forward(const Plan& plan, Executor& executor) {
  const AttentionTensors& tensors = plan.attention;
  const Band whole = whole_band(plan.problem);
  const bool is_one_band = plan.band_rows == whole.rows;
  if (!is_one_band)
    for_each_strip(plan, executor, whole, [&](const Strip& strip) { front(plan, strip, {}, tensors.bias); });
  for (std::int64_t row = 0; row < whole.rows; row += plan.band_rows) {
    const Band band = plan.band_at(row);
    for_each_strip(plan, executor, band, [&](const Strip& strip) {
      front(plan, strip, tensors.projected, is_one_band ? tensors.bias : PairTensor{});
    });
    run_core(plan, executor, band);
    for_each_strip(plan, executor, band, [&](const Strip& strip) { tail(plan, strip); });
  }
}

void backward(const Plan& plan, Executor& executor) {
  const Band whole = whole_band(plan.problem);
  const AttentionTensors& grads = plan.grad_attention;
  for_each_strip(plan, executor, whole, [&](const Strip& strip) { tail_backward(plan, strip); });
  if (!plan.problem.needs_input_gradients()) return;
  run_core(plan, executor, whole);
  for_each_strip(plan, executor, whole,
                 [&](const Strip& strip) { front_backward(plan, strip, grads.projected, grads.bias); });
}

}  // namespace

void run_attention(const Plan& plan, Executor& executor) {
  (plan.problem.is_backward ? backward : forward)(plan, executor);
}

void run_pair_bias(const Plan& plan, Executor& executor) {
  const Problem& p = plan.problem;
  if (plan.is_float_bias) return executor.run(FloatBias(p));
  for_each_strip(plan, executor, whole_band(p), [&](const Strip& strip) {
    p.is_backward ? front_backward(plan, strip, {}, p.grad_out) : front(plan, strip, {}, p.out);
  });
}

}  // namespace sidelong::layers
