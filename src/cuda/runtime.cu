#include "cuda/runtime.cuh"

#include <stdexcept>
#include <string>

namespace sidelong::cuda {
namespace {

class Launch {
 public:
  Launch(const Grid& grid, const Queue& queue) {
    if (grid.clustered) {
      add(cudaLaunchAttributeClusterDimension).clusterDim = {1, static_cast<unsigned>(grid.blocks_y), 1};
    }
    if (grid.early) add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    config_.gridDim = dim3(static_cast<unsigned>(grid.blocks), grid.blocks_y);
    config_.blockDim = dim3(grid.threads, grid.threads_y);
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(queue.stream);
    config_.attrs = attributes_;
  }
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  const cudaLaunchConfig_t& config() const { return config_; }

 private:
  cudaLaunchAttributeValue& add(cudaLaunchAttributeID id) {
    attributes_[config_.numAttrs].id = id;
    return attributes_[config_.numAttrs++].val;
  }

  cudaLaunchAttribute attributes_[2]{};
  cudaLaunchConfig_t config_{};
};

// Always the same limit for a kernel, so that threads that launch it with different sizes do not race.
void allow_all_shared_memory(const void* kernel, int wanted, int device) {
  int most = 0;
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  cudaFuncAttributes attributes{};
  // A kernel that wants it all has no arrays of its own to ask about.
  if (wanted < most) check(cudaFuncGetAttributes(&attributes, kernel));
  most -= static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
}

}  // namespace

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

std::int64_t resident_blocks(const void* kernel, const Grid& grid, const Queue& queue) {
  int count = 0;
  if (grid.clustered) {
    Grid one_cluster = grid;
    one_cluster.blocks = 1;
    check(cudaOccupancyMaxActiveClusters(&count, kernel, &Launch(one_cluster, queue).config()));
  } else {
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, grid.threads * grid.threads_y,
                                                        grid.shared_bytes));
    count = count * queue.multiprocessors / grid.blocks_y;
  }
  return std::max(count, 1);
}

void launch(const void* kernel, const Grid& grid, const Queue& queue, void** arguments) {
  constexpr int kDefaultSharedBytes = 47 * 1024;  // a kernel's own arrays count towards the limit of 48
  if (grid.shared_bytes > kDefaultSharedBytes) allow_all_shared_memory(kernel, grid.shared_bytes, queue.device);
  if (grid.clustered && grid.blocks_y > kMaxClusterBlocks) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  }
  check(cudaLaunchKernelExC(&Launch(grid, queue).config(), kernel, arguments));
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
