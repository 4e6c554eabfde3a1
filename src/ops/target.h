// Where a call runs, and how an operation's own plan becomes the public Plan.
#pragma once

#include <memory>

#include "core/kernel_names.h"
#include "core/workspace.h"
#include "cpu/level.h"
#include "cuda/device.h"

namespace sidelong {

class Target {
 public:
  // `elements` is about how many the call touches. Throws if the device cannot run the call.
  Target(std::string_view operation, Device device, const Context& context, double elements = kInfinity);

  std::string_view operation() const { return operation_; }
  const Hardware& hardware() const { return hardware_; }
  const Context& context() const { return context_; }
  cuda::Queue queue() const { return {device_.index, context_.stream, hardware_.multiprocessors}; }

  // Returns plan(hardware()), for a plan with a `grid`. Asking the device which clusters fit takes microseconds, so it
  // is asked only if that grid has clusters.
  template <class Planner>
  auto plan_with_clusters(const Planner& plan) {
    const auto hopeful = plan(hardware_);
    return hopeful.grid.clustered && lower_largest_cluster() ? plan(hardware_) : hopeful;
  }

  // Calls on_cpu.operator()<level>(), or on_gpu(queue) with the device current. That one must be generic, so that a
  // build without CUDA does not refer to what it calls.
  template <class OnCpu, class OnGpu>
  void run(const OnCpu& on_cpu, [[maybe_unused]] const OnGpu& on_gpu) const {
    if constexpr (cuda::kBuilt) {
      if (is_gpu(hardware_.family)) {
        const cuda::DeviceGuard guard(device_.index);
        return on_gpu(queue());
      }
    }
    cpu::with_level(hardware_.family, on_cpu);
  }

 private:
  // Returns whether the device allows less than hardware() said.
  bool lower_largest_cluster();

  std::string_view operation_;
  Device device_;
  Context context_;
  Hardware hardware_;
};

struct Plan::Pass {
  Pass(Target where, Family chosen, std::size_t bytes)
      : target(std::move(where)), family(chosen), workspace_bytes(bytes) {}
  virtual ~Pass() = default;
  virtual KernelNames kernels() const = 0;
  virtual void run(const Scratch& scratch) const = 0;

  Target target;
  Family family;
  std::size_t workspace_bytes;
};

// What each operation's plan has. A run gets a copy of it, whose placeholders it may replace.
template <class P>
concept OperationPlan = requires(const P plan, const Scratch& scratch, const Target& target) {
  { plan.family } -> std::convertible_to<Family>;
  { plan.workspace } -> std::convertible_to<WorkspaceLayout>;
  { kernels_of(plan) } -> std::same_as<KernelNames>;
  run_plan(plan, scratch, target);
};

template <OperationPlan P>
Plan publish(P plan, const Target& target) {
  struct Own final : Plan::Pass {
    Own(P&& planned, const Target& where)
        : Pass(where, planned.family, planned.workspace.bytes()), plan(std::move(planned)) {}
    KernelNames kernels() const override { return kernels_of(plan); }
    void run(const Scratch& scratch) const override { run_plan(plan, scratch, target); }

    P plan;
  };
  return Plan(std::make_shared<const Own>(std::move(plan), target));
}

}  // namespace sidelong
