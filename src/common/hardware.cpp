#include "common/hardware.h"

#include <array>
#include <string>

#include "common/check.h"
#include "cuda/device.h"

namespace sidelong {
namespace {

Kernel detect_cpu_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
    return Kernel::kBaseline;
  }
  const bool avx512 =
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return avx512 ? Kernel::kAvx512 : Kernel::kAvx2;
#else
  return Kernel::kBaseline;
#endif
}

}  // namespace

std::string_view name_of(Kernel kernel) {
  constexpr std::array kNames = {"baseline", "avx2", "avx512", "sm80", "sm90"};
  return kNames.at(static_cast<std::size_t>(kernel));
}

Hardware hardware_of(Device device) {
  if (device.type == DeviceType::kCpu) {
    static const Kernel level = detect_cpu_level();
    return {.cpu_level = level};
  }
  if constexpr (cuda::kBuilt) {
    if (device.type == DeviceType::kCuda) return cuda::hardware_of(device.index);
  }
  return {.type = device.type};
}

std::string capability_of(const Hardware& hardware) {
  return std::to_string(hardware.compute_capability / 10) + "." + std::to_string(hardware.compute_capability % 10);
}

std::vector<Kernel> kernels_for(const Hardware& hardware) {
  std::vector<Kernel> kernels;
  if (hardware.type == DeviceType::kCpu) {
    for (const Kernel level : {Kernel::kAvx512, Kernel::kAvx2, Kernel::kBaseline}) {
      if (level <= hardware.cpu_level) kernels.push_back(level);
    }
  } else {
    if (hardware.compute_capability == 90) kernels.push_back(Kernel::kSm90);
    if (hardware.compute_capability >= 80) kernels.push_back(Kernel::kSm80);
  }
  return kernels;
}

Kernel select_kernel(std::string_view operation, const Hardware& hardware, std::string_view name) {
  const std::vector<Kernel> kernels = kernels_for(hardware);
  if (kernels.empty()) {
    if (hardware.compute_capability == 0) {
      reject(operation, "the tensors",
             "be on the CPU, as this build has no GPU kernels (reinstall with the CUDA toolkit's nvcc on PATH)",
             "CUDA tensors");
    }
    reject(operation, "the GPU", "have compute capability 8.0 or more", capability_of(hardware));
  }
  std::string names;
  for (const Kernel kernel : kernels) {
    if (name.empty() || name == name_of(kernel)) return kernel;
    names.append(names.empty() ? "" : ", ").append(name_of(kernel));
  }
  reject(operation, "the forced kernel", "be one that the tensors' device runs (" + names + ")", name);
}

std::vector<std::string_view> available_kernels(Device device) {
  std::vector<std::string_view> names;
  for (const Kernel kernel : kernels_for(hardware_of(device))) names.push_back(name_of(kernel));
  return names;
}

std::string build_description() { return SIDELONG_BUILD_DESCRIPTION; }

}  // namespace sidelong
