// The frame that all the layers' passes share, and the two executors.
#include <algorithm>

#include "core/check.h"
#include "ops/pair_layers/executor.h"

namespace sidelong::layers {
namespace {

class Launcher final : public Executor {
 public:
  Launcher(const Plan& plan, const Target& target) : plan_(plan), target_(target) {}

  void run(const Step& step) override {
    target_.run([&]<Family Level>() { run_on_cpu<Level>(step); }, [&](const auto& queue) { launch(step, queue); });
  }
  void run(const Pack& step) override {
    target_.run([]<Family>() {}, [&](const auto& queue) { launch(step, queue); });
  }
  void run(const FusedStep& step) override {
    target_.run([]<Family>() {},
                [&](const auto& queue) { launch(step, plan_.family, plan_.problem.product_type, queue); });
  }
  void run(const WeightSums& step) override {
    target_.run([]<Family>() {}, [&](const auto& queue) { launch(step, queue); });
  }
  void run(const sidelong::Plan& core, Workspace workspace) override { core.run(workspace); }
  void multiply(const TensorView& a, const TensorView& b, const TensorView& c) override {
    target_.context().matrix_product(a, b, c);
  }
  void share(int workers, const std::function<void(int)>& work) override {
    workers > 1 ? target_.context().parallel_for(workers, work) : work(0);
  }

 private:
  const Plan& plan_;
  const Target& target_;
};

class Lister final : public Executor {
 public:
  explicit Lister(const Plan& plan) : plan_(plan) {}

  void run(const Step& step) override {
    names.emplace_back(std::visit([](const auto& each) { return each.kName; }, step));
  }
  void run(const Pack& step) override { names.emplace_back(step.kName); }
  void run(const WeightSums& step) override { names.emplace_back(step.kName); }
  void run(const FusedStep& step) override {
    const std::string_view name = std::visit([](const auto& each) { return each.kName; }, step);
    const Problem& p = plan_.problem;
    names.push_back(kernel_name(name, {name_of(plan_.family), to_string(p.product_type), std::to_string(p.width())}));
  }
  void run(const sidelong::Plan& core, Workspace /*workspace*/) override {
    for (std::string& name : core.kernels()) names.push_back(std::move(name));
  }
  void multiply(const TensorView& /*a*/, const TensorView& /*b*/, const TensorView& /*c*/) override {
    names.emplace_back("matrix_product");
  }
  void share(int workers, const std::function<void(int)>& work) override {
    for (int worker = 0; worker < workers; ++worker) work(worker);
  }

  KernelNames names;

 private:
  const Plan& plan_;
};

void unfold(const Plan& plan, const Stack& stack, Executor& executor) {
  if (!stack.needs_sums()) return;
  if (!plan.problem.z) executor.run(Add{.before = {}, .term = {}, .sum = stack.sums});
  if (stack.parts > 1)
    executor.run(AddParts{row_major(stack.sums.data, stack.sums.type, stack.parts, stack.sums.count())});
  executor.run(Unfold{stack});
  if (stack.norm.grad_weight || stack.norm.grad_bias) executor.run(UnfoldNorm{stack});
}

void run_pass(const Plan& plan, Executor& executor) {
  const Problem& p = plan.problem;
  if (p.z) {
    if (plan.is_fused()) {
      Pack pack{p.input, p.output, plan.packed, {}};
      std::ranges::copy(plan.sheets.sources, pack.sources);
      executor.run(pack);
    } else {
      executor.run(Fold{p.input});
      if (p.output.count != 0) executor.run(Fold{p.output});
    }
    constexpr std::array kPasses = {run_multiplication, run_attention, run_transition, run_pair_bias};
    kPasses.at(static_cast<std::size_t>(p.kind))(plan, executor);
  }
  unfold(plan, p.input, executor);
  unfold(plan, p.output, executor);
}

}  // namespace

KernelNames kernels_of(const Plan& plan) {
  Lister lister(plan);
  run_pass(plan, lister);
  return std::move(lister.names);
}

void run_plan(Plan plan, const Scratch& scratch, const Target& target) {
  locate(plan, scratch);
  Launcher launcher(plan, target);
  run_pass(plan, launcher);
}

}  // namespace sidelong::layers
