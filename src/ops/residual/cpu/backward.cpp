// The residual's backward pass on a CPU. Each thread takes one run of rows and keeps its own sums over them, in
// float64, and these are added in order at the end.
#include "cpu/stretches.h"
#include "ops/residual/plan.h"

namespace sidelong::residual::SIDELONG_LEVEL {
namespace {

using namespace cpu::SIDELONG_LEVEL;  // NOLINT(google-build-using-namespace)

class Row {
 public:
  // `sums` is [kColumnSums][hidden].
  Row(const Backward& p, std::int64_t row, double* sums) : p_(p), row_(row), sums_(sums) {}

  void run() {
    if (p_.weight) find_means();
    if (p_.full.count == 0 && p_.biases.count == 0) return;
    for_each_stretch(row_, 0, p_.hidden, [this](const Stretch& stretch) {
      if (!p_.weight) {
        read(p_.grad_total, stretch, grads_);
      } else {
        undo_norm(stretch);
      }
      for (const Term& term : p_.full.all()) write(term.tensor, stretch, grads_, term.scale);
      add_to(kOfTotal, stretch, [this](int i) { return grads_.values[i]; });
    });
  }

 private:
  template <class Value>
  void add_to(Column column, const Stretch& stretch, const Value& value) const {
    if (!p_.wants(column)) return;
    for_each_column(sums_ + column * p_.hidden + stretch.first, 1, stretch.count,
                    [&](double& sum, int i) { sum += value(i); });
  }

  float inverse_deviation() const { return p_.stats.row<float>(row_)[p_.stats.column_stride]; }

  void read_standardized(const Stretch& stretch) {
    for_each_column(p_.total, stretch,
                    [this, mean = *p_.stats.row<float>(row_), inverse = inverse_deviation()](auto x, int i) {
                      standard_.values[i] = (cpu::widen(x) - mean) * inverse;
                    });
    standard_.pad(stretch.count, 0);
    read(p_.grad_normed, stretch, grads_);
  }

  void apply_weight(const Stretch& stretch) {
    for_each_column(p_.weight, stretch, [this](auto weight, int i) { grads_.values[i] *= cpu::widen(weight); });
  }

  void find_means() {
    double total = 0;
    double along = 0;
    for_each_stretch(row_, 0, p_.hidden, [&](const Stretch& stretch) {
      read_standardized(stretch);
      add_to(kOfWeight, stretch, [this](int i) { return grads_.values[i] * standard_.values[i]; });
      add_to(kOfBias, stretch, [this](int i) { return grads_.values[i]; });
      apply_weight(stretch);
      total += sum_over(stretch.count, [this](int i) { return grads_.vector(i); });
      along += sum_over(stretch.count, [this](int i) { return grads_.vector(i) * standard_.vector(i); });
    });
    mean_ = p_.rms ? 0 : static_cast<float>(total / p_.hidden);
    mean_along_ = static_cast<float>(along / p_.hidden);
  }

  void undo_norm(const Stretch& stretch) {
    if (p_.hidden > kStretch) {
      read_standardized(stretch);
      apply_weight(stretch);
    }
    const float inverse = inverse_deviation();
    for (int i = 0; i < stretch.count; i += kLanes) {
      grads_.set(i, (grads_.vector(i) - mean_ - standard_.vector(i) * mean_along_) * inverse);
    }
    if (p_.grad_total) {
      for_each_column(p_.grad_total, stretch, [this](auto grad, int i) { grads_.values[i] += cpu::widen(grad); });
    }
  }

  Buffer standard_;  // the total, less its mean, over its deviation
  Buffer grads_;
  const Backward& p_;
  std::int64_t row_;
  double* sums_;
  float mean_ = 0;        // of the weighted gradient
  float mean_along_ = 0;  // of that times standard_
};

void backward(const BackwardPlan& plan, const Context& context) {
  const Backward& p = plan.problem;
  const int parts = plan.parts;
  const std::int64_t part_size = plan.part_size;
  double* const sums = plan.part_sums;
  cpu::for_each_task(context, parts, [&](std::int64_t part, int /*worker*/) {
    std::fill_n(sums + part * part_size, part_size, 0.0);
    for (std::int64_t row = p.rows * part / parts; row < p.rows * (part + 1) / parts; ++row) {
      Row(p, row, sums + part * part_size).run();
    }
  });
  for (int part = 1; part < parts; ++part) {
    for (std::int64_t i = 0; i < part_size; ++i) sums[i] += sums[part * part_size + i];
  }
  const auto write_sum = [&](const Rows& to, Column column, float scale) {
    if (!to) return;
    for_each_column(to, {0, 0, p.hidden}, [&](auto& element, int i) {
      cpu::narrow(static_cast<float>(sums[column * p.hidden + i] * scale), element);
    });
  };
  for (const Term& term : p.biases.all()) write_sum(term.tensor, kOfTotal, term.scale);
  write_sum(p.grad_weight, kOfWeight, 1);
  write_sum(p.grad_bias, kOfBias, 1);
}

}  // namespace
}  // namespace sidelong::residual::SIDELONG_LEVEL

template <>
void sidelong::residual::cpu_backward<sidelong::Family::SIDELONG_FAMILY>(const BackwardPlan& plan,
                                                                         const Context& context) {
  SIDELONG_LEVEL::backward(plan, context);
}
