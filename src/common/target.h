#pragma once

#include "common/hardware.h"
#include "cpu/convert.h"
#include "cuda/device.h"

namespace sidelong {

// Where a call runs.
struct Target {
  Hardware hardware;
  cuda::Queue queue;

  Target(Device device, const Context& context)
      : hardware(hardware_of(device)), queue{device.index, context.stream, hardware.multiprocessors} {}

  // For the results of sums over nothing. An absent tensor is skipped.
  void fill(const Strided& tensor, float value) const {
    if (!tensor) return;
    if (hardware.type == DeviceType::kCpu) {
      cpu::fill(tensor, value);
    } else if constexpr (cuda::kBuilt) {
      cuda::fill(tensor, value, queue);
    }
  }
};

}  // namespace sidelong
