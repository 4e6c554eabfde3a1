#include "cuda/runtime.cuh"

#include <stdexcept>
#include <string>

namespace sidelong::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("sidelong: CUDA error: ") + cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  // Also when the device is unchanged: a new thread has no context, and the driver's own calls need one.
  check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Hardware hardware_of(int device) {
  const auto attribute = [device](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  return {.type = DeviceType::kCuda,
          .compute_capability =
              10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor),
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount)};
}

}  // namespace sidelong::cuda
