// The types that every sidelong operation takes.
//
// The library knows no framework, allocates no device memory, never synchronises and keeps no mutable
// global state. A bad argument throws std::invalid_argument before anything is written; a failure of the
// CUDA runtime throws std::runtime_error. Fill structs by field name: later releases may append fields.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace sidelong {

// Operations compute on the three float types. The others serve as masks or indices, or are named in errors.
enum class DataType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kBool,
  kFloat64,
  kUInt8,
  kInt32,
  kInt64,
  kOther,
};

enum class DeviceType : std::uint8_t { kCpu, kCuda, kOther };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;
  friend bool operator==(const Device&, const Device&) = default;
};

inline constexpr int kMaxRank = 8;

// Memory that the caller owns. Strides count elements and may be zero in an input.
struct TensorView {
  void* data = nullptr;
  DataType type = DataType::kFloat32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};
};

// Calls body(0) to body(count - 1), on any threads and in any order, and returns when all have returned.
using ParallelFor = std::function<void(int count, const std::function<void(int)>& body)>;

// Writes c = a b, for matrices or for batches of them (rank 2 or 3), with sums in float32. One of each matrix's strides
// is 1. All three have one float type, except that on a GPU c may be float32. There the work must go on the context's
// stream. On a CPU it may also be called from the bodies of parallel_for, and should then stay on its thread.
using MatrixProduct = std::function<void(const TensorView& a, const TensorView& b, const TensorView& c)>;

// Where and how a call runs.
struct Context {
  void* stream = nullptr;      // GPU: a cudaStream_t of the tensors' device
  int threads = 1;             // CPU: how many bodies parallel_for can run at once
  ParallelFor parallel_for{};  // CPU: when empty, the calling thread does all the work
  bool deterministic = false;  // gradients are bitwise equal from run to run
  std::string_view kernel{};   // a name from available_kernels(); when empty, the fastest that fits
  bool allow_tf32 = false;     // GPU: matrix products may round float32 operands to 11 bits
  // If not 0, plan for a GPU of this compute capability (90 for 9.0), wherever the tensors are. The plan cannot run.
  int described_gpu = 0;
  MatrixProduct matrix_product{};  // the pair layers need it; cuBLAS or oneDNN serves
};

// Scratch memory on the tensors' device, with any contents and alignment. Each operation reports its size.
using Workspace = std::span<std::byte>;

// One pass of an operation, checked and planned on the host: its kernels, their schedules and the workspace's layout.
// It holds the tensors' addresses and a copy of the context, and may be run any number of times.
//
// Each pass has a function `plan_X`. Where there are also `X_workspace` and `X`, each of them plans anew.
class Plan {
 public:
  struct Pass;  // private to the library
  explicit Plan(std::shared_ptr<const Pass> pass) : pass_(std::move(pass)) {}

  // A name from available_kernels(), or "rows" (see pair_layers.h).
  std::string_view family() const;
  // Every kernel that run() starts, in order, as "name<variant>". The names may change between releases.
  std::vector<std::string> kernels() const;
  std::size_t workspace_bytes() const;
  void run(Workspace workspace = {}) const;

 private:
  std::shared_ptr<const Pass> pass_;
};

// The kernel families that this build can run on a device, the fastest first.
std::vector<std::string_view> available_kernels(Device device);

// The version, the compilers and the kernel families of this build, as one line.
std::string build_description();

}  // namespace sidelong
