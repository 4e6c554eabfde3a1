#include "core/hardware.h"

#include <array>
#include <string>

#include "core/check.h"

namespace sidelong {

std::string_view name_of(Family family) {
  constexpr std::array kNames = {"baseline", "avx2", "avx512", "sm80", "sm90", "rows"};
  return kNames.at(static_cast<std::size_t>(family));
}

Hardware describe_gpu(int compute_capability) {
  const bool is_hopper = compute_capability == 90;
  const bool is_large = is_hopper || compute_capability / 10 == 10;  // the H100's and the B200's kind
  const bool since_hopper = compute_capability >= 90;
  return {.family = is_hopper ? Family::kSm90 : Family::kSm80,
          .compute_capability = compute_capability,
          .multiprocessors = 132,
          .shared_bytes = is_large ? kHopperSharedBytes : kLeastSharedBytes,
          .largest_cluster = is_large       ? kLargestCluster
                             : since_hopper ? kPortableCluster
                                            : 1,
          .has_wgmma = is_hopper,
          .has_dependent_launch = since_hopper};
}

std::vector<Family> families_of(const Hardware& hardware) {
  std::vector<Family> families;
  if (is_gpu(hardware.family)) {
    if (hardware.has_wgmma) families.push_back(Family::kSm90);
    if (hardware.compute_capability >= 80) families.push_back(Family::kSm80);
    return families;
  }
  for (const Family level : {Family::kAvx512, Family::kAvx2, Family::kBaseline}) {
    if (level <= hardware.family) families.push_back(level);
  }
  return families;
}

Hardware restrict_to(std::string_view name, Hardware hardware, std::string_view operation) {
  if (const int capability = hardware.compute_capability; is_gpu(hardware.family) && capability < 80) {
    if (capability == 0) {
      reject(operation, "the tensors",
             "be on the CPU, as this build has no GPU kernels (reinstall with the CUDA toolkit's nvcc on PATH)",
             "CUDA tensors");
    }
    reject(operation, "the GPU", "have compute capability 8.0 or more",
           std::to_string(capability / 10) + "." + std::to_string(capability % 10));
  }
  if (name.empty()) return hardware;

  std::string names;
  for (const Family family : families_of(hardware)) {
    names.append(names.empty() ? "" : ", ").append(name_of(family));
    if (name != name_of(family)) continue;
    if (family == Family::kSm80) {
      const int multiprocessors = hardware.multiprocessors;
      hardware = describe_gpu(80);
      hardware.multiprocessors = multiprocessors;
    }
    hardware.family = family;
    hardware.is_forced = true;
    return hardware;
  }
  reject(operation, "the forced kernel", "be one that the tensors' device runs (" + names + ")", name);
}

}  // namespace sidelong
