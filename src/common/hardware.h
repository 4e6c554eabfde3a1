// The kernel families, and the facts about a device that decide between them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "sidelong/core.h"

namespace sidelong {

// The CPU levels come first, in ascending order: a processor that runs one runs those before it. kSm80
// runs on every GPU from compute capability 8.0, and kSm90 on 9.0 alone.
enum class Kernel : std::uint8_t { kBaseline, kAvx2, kAvx512, kSm80, kSm90 };

inline bool is_gpu(Kernel kernel) { return kernel >= Kernel::kSm80; }

std::string_view name_of(Kernel kernel);

struct Hardware {
  DeviceType type = DeviceType::kCpu;
  Kernel cpu_level = Kernel::kBaseline;
  int compute_capability = 0;  // 90 for 9.0; 0 in a build without CUDA
  int multiprocessors = 0;
};

Hardware hardware_of(Device device);

// As "9.0".
std::string capability_of(const Hardware& hardware);

// The families that the hardware runs, the fastest first.
std::vector<Kernel> kernels_for(const Hardware& hardware);

// The family called `name`, or the fastest if `name` is empty. Throws if the hardware cannot run it.
Kernel select_kernel(std::string_view operation, const Hardware& hardware, std::string_view name);

}  // namespace sidelong
