// The triangle attention layer, and the pair bias, which is its first stage alone.
#include "ops/pair_layers/attention_core.h"
#include "ops/pair_layers/strip.h"

namespace sidelong::layers {
namespace {

constexpr Span kTokens{kQuery, kAttentionGate};

Update blank_bias(const Plan& plan, const Strip& strip, Span span) {
  return {.values = strip.rows(plan.buffers.projected, plan.problem.input.rows_in(span))};
}

void write_bias(const Plan& plan, const Strip& strip, int projection, const PairTensor& bias) {
  const Update update = blank_bias(plan, strip, {projection, projection});
  strip.project({projection, projection}, update.values);
  strip.run(Finish{strip.pairs, update, {}, bias});
}

Strip::Source read_bias_gradient(const Plan& plan, const Strip& strip, int projection, const PairTensor& grad) {
  const Update update = blank_bias(plan, strip, {projection, projection});
  strip.run(FinishBackward{strip.pairs, update, grad, {}});
  return {{projection, projection}, update.values};
}

void run_core(const Plan& plan, Executor& executor, const Band& band) {
  executor.run(plan_core(plan, band), {plan.core_workspace, plan.core_bytes});
}

// A row attends within itself, under the whole bias. So once that is made, each band of z may be overwritten.
void forward(const Plan& plan, Executor& executor) {
  const AttentionTensors& tensors = plan.attention;
  const Band whole = whole_band(plan.problem);
  const auto front = [&](const Band& band, bool makes_tokens, bool makes_bias) {
    for_each_strip(plan, executor, band, [&](const Strip& strip) {
      strip.normalize();
      if (makes_tokens) strip.project(kTokens, strip.own_rows(tensors.projected));
      if (makes_bias) write_bias(plan, strip, kAttentionBias, tensors.bias);
    });
  };
  const bool is_one_band = plan.band_rows == whole.rows;
  if (!is_one_band) front(whole, false, true);
  for (std::int64_t row = 0; row < whole.rows; row += plan.band_rows) {
    const Band band = plan.band_at(row);
    front(band, true, is_one_band);
    run_core(plan, executor, band);
    for_each_strip(plan, executor, band,
                   [&](const Strip& strip) { strip.finish(strip.project_hidden(strip.own_rows(tensors.attended))); });
  }
}

void backward(const Plan& plan, Executor& executor) {
  const Problem& p = plan.problem;
  const Band whole = whole_band(p);
  const AttentionTensors& grads = plan.grad_attention;

  for_each_strip(plan, executor, whole, [&](const Strip& strip) {
    const Update update = strip.blank_update();
    strip.run(FinishBackward{strip.pairs, update, p.grad_out, {}});
    if (p.output.needs_bias_sums()) strip.normalize();  // for its column of ones
    strip.add_output_gradient(update.values, strip.own_rows(plan.attention.attended));
    if (p.needs_input_gradients())
      strip.multiply(update.values, strip.output_weights(), strip.own_rows(grads.attended));
  });
  if (!p.needs_input_gradients()) return;

  run_core(plan, executor, whole);

  for_each_strip(plan, executor, whole, [&](const Strip& strip) {
    if (p.input.needs_sums()) strip.normalize();
    strip.pass_back(
        {{kTokens, strip.own_rows(grads.projected)}, read_bias_gradient(plan, strip, kAttentionBias, grads.bias)});
  });
}

}  // namespace

void run_attention(const Plan& plan, Executor& executor) {
  (plan.problem.is_backward ? backward : forward)(plan, executor);
}

void run_pair_bias(const Plan& plan, Executor& executor) {
  const Problem& p = plan.problem;
  for_each_strip(plan, executor, whole_band(p), [&](const Strip& strip) {
    if (!p.is_backward || p.input.needs_sums()) strip.normalize();
    if (p.is_backward) {
      strip.pass_back({read_bias_gradient(plan, strip, 0, p.grad_out)});
    } else {
      write_bias(plan, strip, 0, p.out);
    }
  });
}

}  // namespace sidelong::layers
