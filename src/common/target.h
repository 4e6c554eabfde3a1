#pragma once

#include "common/hardware.h"
#include "cpu/convert.h"
#include "cuda/device.h"

namespace sidelong {

// Where a call runs.
struct Target {
  Hardware hardware;
  cuda::Queue queue;
  Kernel kernel;

  Target(std::string_view operation, Device device, const Context& context)
      : hardware(hardware_of(device)),
        queue{device.index, context.stream, hardware.multiprocessors, hardware.compute_capability >= 90},
        kernel(select_kernel(operation, hardware, context.kernel)) {}

  // Calls on_cpu.operator()<level>(), to reach the copy of a kernel that was compiled for that level, or
  // on_gpu(queue). That one must be generic, so that a build without CUDA does not refer to what it calls.
  template <class OnCpu, class OnGpu>
  void run(const OnCpu& on_cpu, [[maybe_unused]] const OnGpu& on_gpu) const {
    if constexpr (cuda::kBuilt) {
      if (is_gpu(kernel)) return on_gpu(queue);
    }
#ifdef __x86_64__
    if (kernel == Kernel::kAvx512) return on_cpu.template operator()<Kernel::kAvx512>();
    if (kernel == Kernel::kAvx2) return on_cpu.template operator()<Kernel::kAvx2>();
#endif
    on_cpu.template operator()<Kernel::kBaseline>();
  }

  // For the results of sums over nothing. An absent tensor is skipped.
  void fill(const Strided& tensor, float value) const {
    if (!tensor) return;
    run([&]<Kernel>() { cpu::fill(tensor, value); }, [&](const auto& on) { cuda::fill(tensor, value, on); });
  }
};

}  // namespace sidelong
