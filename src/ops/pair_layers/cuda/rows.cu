// The row kernels on a GPU. A team is some consecutive threads, and each holds an octet of columns. A team that adds up
// its parts lies within one warp.
#include <bit>

#include "cuda/rows/octets.cuh"
#include "cuda/runtime.cuh"
#include "ops/pair_layers/row_kernels.h"

namespace sidelong::layers {
namespace {

using namespace cuda;  // NOLINT(google-build-using-namespace)

constexpr int kBlockThreads = 256;

struct Floats {
  Values lanes;

  Floats() = default;
  SIDELONG_DEVICE Floats(float x) {  // NOLINT(google-explicit-constructor)
#pragma unroll
    for (float& lane : lanes) lane = x;
  }

  // Lane i is make(i).
  template <class Make>
  SIDELONG_DEVICE static Floats of(const Make& make) {
    Floats result;
#pragma unroll
    for (int i = 0; i < kOctet; ++i) result.lanes[i] = make(i);
    return result;
  }

  SIDELONG_DEVICE float operator[](int i) const { return lanes[i]; }
  SIDELONG_DEVICE Floats operator+(const Floats& x) const {
    return of([&](int i) { return lanes[i] + x[i]; });
  }
  SIDELONG_DEVICE Floats operator-(const Floats& x) const {
    return of([&](int i) { return lanes[i] - x[i]; });
  }
  SIDELONG_DEVICE Floats operator*(const Floats& x) const {
    return of([&](int i) { return lanes[i] * x[i]; });
  }
};

struct Threads {
  using Vector = Floats;
  static constexpr int kLanes = kOctet;
  std::int64_t member;
  std::int64_t members;

  SIDELONG_DEVICE static Floats load(const Line& line, std::int64_t first) {
    if (!line || first >= line.shape[0]) return 0;
    AnyOctet octet{};
    const void* from = element_address(line, line.offset(first));
    if (line.type == DataType::kFloat32) {
      load_words<4, Access::kAny>(octet.words, from, line.stride[0], count_from(line, first));
    } else {
      load_words<2, Access::kAny>(octet.words, from, line.stride[0], count_from(line, first));
    }
    Floats x;
    octet.get(line.type, x.lanes);
    return x;
  }

  SIDELONG_DEVICE static void store(const Line& line, std::int64_t first, const Floats& x) {
    if (!line || first >= line.shape[0]) return;
    AnyOctet octet;
    octet.set(line.type, x.lanes);
    void* to = element_address(line, line.offset(first));
    if (line.type == DataType::kFloat32) {
      store_words<4, Access::kAny>(octet.words, to, line.stride[0], count_from(line, first));
    } else {
      store_words<2, Access::kAny>(octet.words, to, line.stride[0], count_from(line, first));
    }
  }

  SIDELONG_DEVICE static float element(const Line& line, std::int64_t index) {
    if (!line) return 0;
    if (line.type == DataType::kBool) return *line.at<std::uint8_t>(index) != 0 ? 1 : 0;
    return cuda::load(line, line.offset(index));
  }

  // The other teams of the warp need not take part.
  SIDELONG_DEVICE float total(float x) const {
    const unsigned own_lanes = kFullWarp >> (kWarpSize - members) << (lane() - member);
    for (int distance = 1; distance < members; distance *= 2) x += __shfl_xor_sync(own_lanes, x, distance);
    return x;
  }
  SIDELONG_DEVICE Floats total(const Floats& x) const {
    return Floats::of([&](int i) { return total(x[i]); });
  }

  SIDELONG_DEVICE static float sum_lanes(const Floats& x) {
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
  }
  SIDELONG_DEVICE static Floats splat(float x) { return x; }
  SIDELONG_DEVICE static Floats sigmoid(const Floats& x) {
    return Floats::of([&](int i) { return cuda::sigmoid(x[i]); });
  }
  SIDELONG_DEVICE static Floats rsqrt(const Floats& x) {
    return Floats::of([&](int i) { return rsqrtf(x[i]); });
  }
  SIDELONG_DEVICE static Floats first(std::int64_t count, const Floats& x) {
    return Floats::of([&](int i) { return i < count ? x[i] : 0; });
  }
  SIDELONG_DEVICE static Floats where_positive(const Floats& test, const Floats& x) {
    return Floats::of([&](int i) { return test[i] <= 0 ? 0 : x[i]; });
  }
  SIDELONG_DEVICE static void prefetch(const Line& /*line*/) {}

 private:
  SIDELONG_DEVICE static int count_from(const Line& line, std::int64_t first) {
    return line.shape[0] - first < kOctet ? static_cast<int>(line.shape[0] - first) : kOctet;
  }
};

struct Teams {
  std::int64_t count;
  std::int64_t members;
  int task_step;  // from one team's task to the next
};

Teams teams_for(const Division& division) {
  const auto within_warp = [](std::int64_t parts) -> std::int64_t {
    return std::bit_ceil(static_cast<std::uint64_t>(std::min<std::int64_t>(parts, kWarpSize)));
  };
  // With 16 rows a thread, a team over 128 planes is a quarter of a warp, which then reads 64 bytes of each plane.
  constexpr int kRowsPerThread = 16;
  const std::int64_t octets = ceil_div(division.columns, kOctet);
  if (division.task == Division::Task::kColumns) {
    return {octets, within_warp(ceil_div(division.rows, kRowsPerThread)), kOctet};
  }
  return {division.rows, division.task == Division::Task::kSummedRow ? within_warp(octets) : octets, 1};
}

template <class AnyStep>
__global__ void __launch_bounds__(kBlockThreads)
    row_kernel(const __grid_constant__ AnyStep step, Teams teams, Divisor by_members) {
  std::int64_t team = grid_thread();
  const std::int64_t member = by_members.divide(team);
  if (team < teams.count) apply(step, team * teams.task_step, Threads{member, teams.members});
}

}  // namespace

void launch(const Step& step, const Queue& queue) {
  std::visit(
      [&]<class AnyStep>(const AnyStep& each) {
        const Teams teams = teams_for(each.division());
        const Grid grid{ceil_div(teams.count * teams.members, kBlockThreads), kBlockThreads};
        cuda::launch(row_kernel<AnyStep>, grid, queue, each, teams, Divisor(teams.members));
      },
      step);
}

}  // namespace sidelong::layers
