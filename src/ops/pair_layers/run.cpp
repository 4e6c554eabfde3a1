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
  void run(const Pack& step) override { launch_on_gpu(step); }
  void run(const FloatBias& step) override { launch_on_gpu(step); }
  void run(const FusedStep& step) override { launch_on_gpu(step, plan_.family, plan_.problem.product_type); }
  void run(const SumsStep& step) override {
    std::visit([&](const auto& each) { launch_on_gpu(each); }, step);
  }
  void run(const Product& step) override {
    target_.run([&]<Family Level>() { multiply_on_cpu<Level>(step); }, [](const auto& /*queue*/) {});
  }
  void run(const sidelong::Plan& core, Workspace workspace) override { core.run(workspace); }
  void multiply(const TensorView& a, const TensorView& b, const TensorView& c) override {
    target_.context().matrix_product(a, b, c);
  }
  void share(int workers, const std::function<void(int)>& work) override {
    workers > 1 ? target_.context().parallel_for(workers, work) : work(0);
  }

 private:
  void launch_on_gpu(const auto&... arguments) const {
    target_.run([]<Family>() {}, [&](const auto& queue) { launch(arguments..., queue); });
  }

  const Plan& plan_;
  const Target& target_;
};

std::string_view name_in(const auto& variant) {
  return std::visit([](const auto& each) { return each.kName; }, variant);
}

class Lister final : public Executor {
 public:
  explicit Lister(const Plan& plan) : plan_(plan) {}

  void run(const Step& step) override { names.emplace_back(name_in(step)); }
  void run(const Pack& step) override { names.emplace_back(step.kName); }
  void run(const FloatBias& step) override { names.emplace_back(step.name()); }
  void run(const Product& step) override { names.emplace_back(step.kName); }
  void run(const SumsStep& step) override { names.emplace_back(name_in(step)); }
  void run(const FusedStep& step) override {
    const Problem& p = plan_.problem;
    names.push_back(
        kernel_name(name_in(step), {name_of(plan_.family), to_string(p.product_type), std::to_string(p.width())}));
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

void unfold(const Problem& p, Executor& executor) {
  AddParts add;
  Unfold unfold;
  for (const int i : {0, 1}) {
    const Stack& stack = i == 0 ? p.input : p.output;
    if (!stack.needs_sums()) continue;
    if (!p.z) executor.run(Add{.before = {}, .term = {}, .sum = stack.sums});
    if (stack.parts > 1) add.parts[i] = row_major(stack.sums.data, stack.sums.type, stack.parts, stack.sums.count());
    unfold.stacks[i] = stack;
  }
  if (add.division().columns != 0) executor.run(add);
  if (unfold.division().columns != 0) executor.run(unfold);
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
  unfold(p, executor);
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
