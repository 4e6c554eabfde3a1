// The kernel families, and the facts about a device that a plan may use.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "sidelong/core.h"

namespace sidelong {

// The CPU levels come first, in ascending order: a processor that runs one runs those before it. kSm80 runs on every
// GPU from compute capability 8.0, and kSm90 on those with wgmma. kRows is no hardware's own: it is a pair layer's
// path on any GPU that has no fused kernels for the call.
enum class Family : std::uint8_t { kBaseline, kAvx2, kAvx512, kSm80, kSm90, kRows };

inline bool is_gpu(Family family) { return family >= Family::kSm80; }

std::string_view name_of(Family family);

inline constexpr int kPortableCluster = 8;             // blocks that every GPU with clusters allows
inline constexpr int kLargestCluster = 16;             // that any does
inline constexpr int kLeastSharedBytes = 99 * 1024;    // for a block, of compute capability 8.6, 8.9 and 12.0
inline constexpr int kHopperSharedBytes = 227 * 1024;  // of 9.0 and 10.0

// A plan reads the capabilities. The family is only the name that callers see and force.
struct Hardware {
  Family family = Family::kBaseline;
  bool is_forced = false;
  int threads = 1;  // CPU: how many can work at once

  int compute_capability = 0;  // 90 for 9.0; 0 for a GPU in a build without CUDA
  int multiprocessors = 0;
  int shared_bytes = 0;     // the most that a block can have
  int largest_cluster = 1;  // in blocks
  bool has_wgmma = false;
  bool has_dependent_launch = false;
};

// The capabilities that follow from a compute capability. The number of multiprocessors is an H100's.
Hardware describe_gpu(int compute_capability);

// The families that the hardware runs, the fastest first.
std::vector<Family> families_of(const Hardware& hardware);

// The hardware as a call sees it that forces the family `name`, or none if `name` is empty. Forcing sm80 takes away all
// that the least of those GPUs lacks, so any GPU can test their plans. Throws if the hardware cannot run the call.
Hardware restrict_to(std::string_view name, Hardware hardware, std::string_view operation);

}  // namespace sidelong
