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
    if (grid.dependent)
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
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

std::string name_of_version(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string remedy_for_old_driver() {
  int supported = 0;
  cudaDriverGetVersion(&supported);
  const std::string built = ". This build needs an NVIDIA driver for CUDA " + name_of_version(CUDART_VERSION);
  if (supported == 0) return built + ", and none is installed: install one";
  return built + ", and the installed one is for " + name_of_version(supported) +
         ": upgrade the driver, or reinstall sidelong with an nvcc no newer than that on PATH";
}

__global__ void empty_kernel() {}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  const bool old_driver = status == cudaErrorInsufficientDriver || status == cudaErrorCallRequiresNewerDriver ||
                          status == cudaErrorUnsupportedPtxVersion;
  throw std::runtime_error(std::string("sidelong: CUDA error: ") + cudaGetErrorString(status) +
                           (old_driver ? remedy_for_old_driver() : ""));
}

void* find_driver_function(const char* name) {
  constexpr int kCudaVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCudaVersion, cudaEnableDefault));
  if (function == nullptr) check(cudaErrorInsufficientDriver);
  return function;
}

DeviceGuard::DeviceGuard(int device) {
  static const auto get_context = reinterpret_cast<decltype(&cuCtxGetCurrent)>(find_driver_function("cuCtxGetCurrent"));
  static void* const set_context = find_driver_function("cuCtxSetCurrent");
  int current = 0;
  check(cudaGetDevice(&current));
  CUcontext previous = nullptr;
  get_context(&previous);
  // A new thread has no context, and the driver's own calls need one.
  if (previous != nullptr && current == device) return;
  check(cudaSetDevice(device));
  replaced_ = previous;
  set_context_ = set_context;
}

DeviceGuard::~DeviceGuard() {
  if (replaced_ != nullptr)
    reinterpret_cast<decltype(&cuCtxSetCurrent)>(set_context_)(static_cast<CUcontext>(replaced_));
}

int largest_cluster(const Queue& queue) {
  const DeviceGuard guard(queue.device);
  const auto* kernel = reinterpret_cast<const void*>(empty_kernel);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  const Grid grid{.blocks = 1, .threads = 512, .blocks_y = kLargestCluster};
  int blocks = 0;
  check(cudaOccupancyMaxPotentialClusterSize(&blocks, kernel, &Launch(grid, queue).config()));
  return std::clamp(blocks, 1, kLargestCluster);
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
  if (grid.clustered && grid.blocks_y > kPortableCluster) {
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
  Hardware hardware =
      describe_gpu(10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor));
  hardware.multiprocessors = attribute(cudaDevAttrMultiProcessorCount);
  hardware.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return hardware;
}

}  // namespace sidelong::cuda
