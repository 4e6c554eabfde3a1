// The row kernels on a CPU, where a team is one thread.
#include <bit>
#include <cstring>

#include "cpu/convert.h"
#include "cpu/simd.h"
#include "ops/pair_layers/row_kernels.h"

namespace sidelong::layers {
namespace {

namespace simd = cpu::SIDELONG_LEVEL;

struct Thread {
  using Vector = simd::Vector;
  static constexpr int kLanes = simd::kLanes;
  static constexpr int member = 0;
  static constexpr int members = 1;

  // `first` is always a multiple of kLanes.
  static Vector load(const Line& line, std::int64_t first) {
    if (first < in_vectors(line, DataType::kFloat32)) [[likely]] {
      return simd::load(line.at<float>() + first);
    }
    if (!line) return Vector{};
    if (first < in_vectors(line, DataType::kBFloat16)) {
      Halves halves;
      std::memcpy(&halves, line.at<cpu::BFloat16>() + first, sizeof halves);
      return std::bit_cast<Vector>(__builtin_convertvector(halves, simd::Bits) << 16);
    }
    if (repeats(line, first) && line.type == DataType::kFloat32) return splat(*line.at<float>());
    return load_each(line, first);
  }

  static void store(const Line& line, std::int64_t first, Vector x) {
    if (first < in_vectors(line, DataType::kFloat32)) [[likely]] {
      return simd::store(line.at<float>() + first, x);
    }
    if (first < in_vectors(line, DataType::kBFloat16)) {
      const auto bits = std::bit_cast<simd::Bits>(x);
      const simd::Bits nearest = (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
      const auto halves = __builtin_convertvector((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : nearest, Halves);
      std::memcpy(line.at<cpu::BFloat16>() + first, &halves, sizeof halves);
    } else if (line) {
      store_each(line, first, x);
    }
  }

  static float element(const Line& line, std::int64_t index) {
    if (!line) return 0;
    if (line.type == DataType::kBool) return *line.at<std::uint8_t>(index) != 0 ? 1 : 0;
    float value = 0;
    cpu::with_elements(line, line.offset(index), [&](const auto* at) { value = cpu::widen(*at); });
    return value;
  }

  template <class Value>
  static Value total(Value x) {
    return x;
  }

  static float sum_lanes(Vector x) { return simd::sum_lanes(x); }
  static Vector splat(float x) { return simd::splat(x); }
  static Vector sigmoid(Vector x) { return simd::sigmoid(x); }
  static Vector where_positive(Vector test, Vector x) { return test <= 0 ? Vector{} : x; }

  static Vector rsqrt(Vector x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
    return 1 / x;
  }

  static Vector first(std::int64_t count, Vector x) {
    return count >= kLanes ? x : simd::lane_numbers() < static_cast<unsigned>(count) ? x : Vector{};
  }

  static void prefetch(const Line& line) {
    constexpr std::int64_t kCacheLine = 64, kMost = 1024;  // the processor follows a longer row by itself
    if (!line || line.stride[0] != 1) return;
    const std::int64_t bytes = std::min(line.shape[0] * size_of(line.type), kMost);
    for (std::int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<std::byte*>(line.data) + i);
  }

 private:
  using Halves = std::uint16_t __attribute__((vector_size(kLanes * sizeof(std::uint16_t))));

  // How many of a line's elements can be moved as whole vectors of this type. It has no branch, so that the compiler
  // takes it out of a loop, where one comparison then remains for each load or store.
  static std::int64_t in_vectors(const Line& line, DataType type) {
    return (line.shape[0] & -kLanes) * ((line.data != nullptr) & (line.type == type) & (line.stride[0] == 1));
  }

  // Whether one element fills the vector, as a dropout's scale for a whole pair does.
  static bool repeats(const Line& line, std::int64_t first) {
    return line.stride[0] == 0 && first + kLanes <= line.shape[0];
  }

  // Calls move(element, lane). The loop vectorises if the elements fill a vector and are adjacent.
  template <class Move>
  static void for_each_lane(const Line& line, std::int64_t first, const Move& move) {
    cpu::with_elements(line, line.offset(first), [&](auto* data) {
      if (line.stride[0] == 1 && first + kLanes <= line.shape[0]) {
        for (int lane = 0; lane < kLanes; ++lane) move(data[lane], lane);
      } else {
        const std::int64_t count = std::min<std::int64_t>(kLanes, line.shape[0] - first);
        for (int lane = 0; lane < count; ++lane) move(data[line.offset(lane)], lane);
      }
    });
  }

  [[gnu::noinline]] static Vector load_each(Line line, std::int64_t first) {
    if (repeats(line, first)) return splat(element(line, 0));
    float values[kLanes] = {};
    for_each_lane(line, first, [&](auto element, int lane) { values[lane] = cpu::widen(element); });
    return simd::load(values);
  }

  [[gnu::noinline]] static void store_each(Line line, std::int64_t first, Vector x) {
    float values[kLanes];
    simd::store(values, x);
    for_each_lane(line, first, [&](auto& element, int lane) { cpu::narrow(values[lane], element); });
  }
};

// The step is copied, so that the compiler knows that no store changes it.
template <class AnyStep>
[[gnu::flatten]] void run_tasks(const AnyStep step) {
  const Division division = step.division();
  constexpr bool kByColumns = AnyStep::kTask == Task::kColumns;
  const std::int64_t end = kByColumns ? division.columns : division.rows;
  for (std::int64_t task = 0; task < end; task += kByColumns ? Thread::kLanes : 1) apply(step, task, Thread{});
}

}  // namespace

template <>
void run_on_cpu<Family::SIDELONG_FAMILY>(const Step& step) {
  std::visit([](const auto& each) { run_tasks(each); }, step);
}

}  // namespace sidelong::layers
