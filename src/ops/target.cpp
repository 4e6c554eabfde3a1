#include "ops/target.h"

#include "core/check.h"
#include "cpu/parallel.h"

namespace sidelong {
namespace {

Hardware hardware_of(Device device) {
  if (device.type == DeviceType::kCpu) {
    static const Family level = cpu::detect_level();
    return {.family = level};
  }
  if constexpr (cuda::kBuilt) {
    if (device.type == DeviceType::kCuda) return cuda::hardware_of(device.index);
  }
  return describe_gpu(0);
}

}  // namespace

Target::Target(std::string_view operation, Device device, const Context& context, double elements)
    : operation_(operation),
      device_(device),
      context_(context),
      hardware_(restrict_to(context.kernel,
                            context.described_gpu != 0 ? describe_gpu(context.described_gpu) : hardware_of(device),
                            operation)) {
  context_.kernel = {};  // the caller's string may not outlive the plan
  if (!context.parallel_for || elements < cpu::kSmallestTask) context_.threads = 1;
  hardware_.threads = context_.threads;
}

bool Target::lower_largest_cluster() {
  const int hoped = hardware_.largest_cluster;
  if constexpr (cuda::kBuilt) {
    if (context_.described_gpu == 0) hardware_.largest_cluster = std::min(hoped, cuda::largest_cluster(queue()));
  }
  return hardware_.largest_cluster < hoped;
}

std::string_view Plan::family() const { return name_of(pass_->family); }
std::vector<std::string> Plan::kernels() const { return pass_->kernels(); }
std::size_t Plan::workspace_bytes() const { return pass_->workspace_bytes; }

void Plan::run(Workspace workspace) const {
  const Target& target = pass_->target;
  if (const int described = target.context().described_gpu; described != 0) {
    reject(target.operation(), "described_gpu", "be 0 in a plan that runs", std::to_string(described));
  }
  if (workspace.size() < workspace_bytes()) {
    reject(target.operation(), "workspace", "hold " + std::to_string(workspace_bytes()) + " bytes",
           std::to_string(workspace.size()));
  }
  pass_->run(Scratch(workspace));
}

std::vector<std::string_view> available_kernels(Device device) {
  std::vector<std::string_view> names;
  for (const Family family : families_of(hardware_of(device))) names.push_back(name_of(family));
  return names;
}

std::string build_description() { return SIDELONG_BUILD_DESCRIPTION; }

}  // namespace sidelong
