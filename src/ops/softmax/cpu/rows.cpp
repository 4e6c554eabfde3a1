// Softmax on a CPU. A row's visible keys go through a buffer a stretch at a time. The last stretch is still
// there when the row's sum is known, and any before it are read again.
#include <cmath>

#include "cpu/stretches.h"
#include "ops/softmax/plan.h"

namespace sidelong::masked::SIDELONG_LEVEL {
namespace {

using namespace cpu::SIDELONG_LEVEL;  // NOLINT(google-build-using-namespace)

void write_hidden(const Problem& p, const Rows& to, std::int64_t row, Visible visible) {
  write_zeros(to, {row, 0, visible.first});
  write_zeros(to, {row, visible.end, p.keys - visible.end});
}

void read_logits(const Problem& p, const Stretch& stretch, Buffer& logits) {
  read(p.x, stretch, logits, p.scale);
  if (const float cap = p.softcap; cap != 0) {
    for (int i = 0; i < stretch.count; i += kLanes) logits.set(i, cap * tanh(logits.vector(i) / cap));
  }
  if (p.mask && p.mask.type == DataType::kBool) {
    const std::int64_t stride = p.mask.column_stride;
    for_each_column(p.mask.row<std::uint8_t>(stretch.row) + stretch.first * stride, stride, stretch.count,
                    [&logits, true_hides = p.true_hides](std::uint8_t flag, int i) {
                      logits.values[i] = (flag != 0) == true_hides ? -kInfinity : logits.values[i];
                    });
  } else if (p.mask) {
    for_each_column(p.mask, stretch, [&logits](auto element, int i) {
      const float added = cpu::widen(element);
      logits.values[i] = added == -kInfinity ? added : logits.values[i] + added;
    });
  }
  logits.pad(stretch.count, -kInfinity);
}

// Returns the sum.
float exponentiate(Buffer& buffer, int count, float largest) {
  const float row_max = largest == -kInfinity ? 0 : largest;
  return sum_over(count, [&buffer, row_max](int i) {
    const Vector weight = exp(buffer.vector(i) - row_max);
    buffer.set(i, weight);
    return weight;
  });
}

void forward_row(const Problem& p, std::int64_t row) {
  const Visible visible = p.visible(row);
  float sink = -kInfinity;
  if (p.sinks) cpu::with_elements(p.sinks, p.sinks.offset(row), [&](auto* element) { sink = cpu::widen(*element); });

  Buffer buffer;
  Stretch last{row, visible.first, 0};
  float largest = sink;
  double sum = 0;
  for_each_stretch(row, visible.first, visible.end, [&](const Stretch& stretch) {
    read_logits(p, stretch, buffer);
    Vector found = splat(largest);
    for (int i = 0; i < stretch.count; i += kLanes) found = max(buffer.vector(i), found);
    const float raised = max_lanes(found);
    if (sum != 0) sum *= std::exp(largest - raised);
    largest = raised;
    sum += exponentiate(buffer, stretch.count, largest);
    last = stretch;
  });
  const float sink_weight = sink == -kInfinity ? 0 : std::exp(sink - largest);
  sum += sink_weight;
  const float inverse = sum == 0 ? 0 : static_cast<float>(1 / sum);
  if (p.sink_weights) *p.sink_weights.row<float>(row) = sink_weight * inverse;

  const auto write_weights = [&](const Stretch& stretch) {
    if (!std::isnan(inverse)) return write(p.out, stretch, buffer, inverse);
    read_logits(p, stretch, buffer);
    for (int i = 0; i < stretch.count; i += kLanes)
      buffer.set(i, buffer.vector(i) == -kInfinity ? Vector{} : splat(inverse));
    write(p.out, stretch, buffer);
  };
  write_weights(last);
  for_each_stretch(row, visible.first, last.first, [&](const Stretch& stretch) {
    read_logits(p, stretch, buffer);
    exponentiate(buffer, stretch.count, largest);
    write_weights(stretch);
  });
  write_hidden(p, p.out, row, visible);
}

// A weight of zero marks a hidden key, whose gradient is zero whatever arrives for it.
void backward_row(const Problem& p, const Gradients& g, std::int64_t row) {
  const Visible visible = p.visible(row);
  Buffer weights;
  Buffer grads;
  const auto read_both = [&](const Stretch& stretch) {
    read(p.out, stretch, weights);
    read(g.out, stretch, grads);
  };
  Stretch last{row, visible.first, 0};
  double total = 0;
  for_each_stretch(row, visible.first, visible.end, [&](const Stretch& stretch) {
    read_both(stretch);
    total += sum_over(stretch.count,
                      [&](int i) { return weights.vector(i) * (weights.vector(i) == 0 ? Vector{} : grads.vector(i)); });
    last = stretch;
  });
  const auto mean = static_cast<float>(total);
  if (g.sinks) *g.sinks.row<float>(row) = -mean * *p.sink_weights.row<float>(row);

  const auto write_gradients = [&](const Stretch& stretch) {
    for (int i = 0; i < stretch.count; i += kLanes) {
      grads.set(i, weights.vector(i) == 0 ? Vector{} : weights.vector(i) * (grads.vector(i) - mean));
    }
    if (g.mask) write(g.mask, stretch, grads);
    if (!g.x) return;
    if (const float cap = p.softcap; cap != 0) {
      Buffer& logits = weights;
      read(p.x, stretch, logits, p.scale);
      for (int i = 0; i < stretch.count; i += kLanes) {
        const Vector capped = tanh(logits.vector(i) / cap);
        grads.set(i, grads.vector(i) == 0 ? Vector{} : grads.vector(i) * (1 - capped * capped));
      }
    }
    write(g.x, stretch, grads, p.scale);
  };
  write_gradients(last);
  for_each_stretch(row, visible.first, last.first, [&](const Stretch& stretch) {
    read_both(stretch);
    write_gradients(stretch);
  });
  if (g.x) write_hidden(p, g.x, row, visible);
  if (g.mask) write_hidden(p, g.mask, row, visible);
}

}  // namespace
}  // namespace sidelong::masked::SIDELONG_LEVEL

namespace sidelong::masked {

template <>
void cpu_forward<Family::SIDELONG_FAMILY>(const Problem& problem, const Context& context) {
  cpu::SIDELONG_LEVEL::for_each_row(context, problem.rows, problem.keys,
                                    [&](std::int64_t row) { SIDELONG_LEVEL::forward_row(problem, row); });
}

template <>
void cpu_backward<Family::SIDELONG_FAMILY>(const Problem& problem, const Gradients& gradients, const Context& context) {
  cpu::SIDELONG_LEVEL::for_each_row(context, problem.rows, problem.keys,
                                    [&](std::int64_t row) { SIDELONG_LEVEL::backward_row(problem, gradients, row); });
}

}  // namespace sidelong::masked
