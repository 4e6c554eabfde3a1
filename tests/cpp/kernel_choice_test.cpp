// The choice of kernel is a pure function, so these tests describe hardware that the machine need not have.
#include "pair_attention/choose.h"
#include "support.h"

namespace sidelong::pair {
namespace {

Problem problem(DataType type, int dim) {
  Problem p;
  p.batch = p.rows = p.heads = p.queries = p.keys = 4;
  p.dim = dim;
  p.q.type = type;
  return p;
}

Hardware gpu(int capability) { return {.type = DeviceType::kCuda, .compute_capability = capability}; }

TEST(KernelChoice, CpuTakesItsHighestLevel) {
  for (const Kernel level : {Kernel::kBaseline, Kernel::kAvx2, Kernel::kAvx512}) {
    EXPECT_EQ(choose_kernel(problem(DataType::kFloat32, 128), {.cpu_level = level}, ""), level);
  }
}

TEST(KernelChoice, OnlyLevelsThatTheCpuRunsCanBeForced) {
  const Hardware avx2{.cpu_level = Kernel::kAvx2};
  EXPECT_EQ(choose_kernel(problem(DataType::kFloat16, 8), avx2, "baseline"), Kernel::kBaseline);
  EXPECT_THAT([&] { choose_kernel(problem(DataType::kFloat16, 8), avx2, "avx512"); },
              is_rejected_with("(avx2, baseline), got avx512"));
}

TEST(KernelChoice, HopperTakesSixteenBitTypes) {
  EXPECT_EQ(choose_kernel(problem(DataType::kFloat16, 1), gpu(90), ""), Kernel::kSm90);
  EXPECT_EQ(choose_kernel(problem(DataType::kBFloat16, 16), gpu(90), ""), Kernel::kSm90);
}

TEST(KernelChoice, OtherGpuCallsSayWhatIsMissing) {
  const auto choosing = [](DataType type, int dim, int capability) {
    return [=] { choose_kernel(problem(type, dim), gpu(capability), ""); };
  };
  EXPECT_THAT(choosing(DataType::kFloat32, 16, 90), is_rejected_with("no float32 GPU kernel"));
  EXPECT_THAT(choosing(DataType::kFloat16, 65, 90), is_rejected_with("no wider GPU kernel yet, got 65"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 80), is_rejected_with("compute capability 9.0"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 120), is_rejected_with("got sm80 on 12.0"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 75), is_rejected_with("8.0 or more, got 7.5"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 0), is_rejected_with("this build has no GPU kernels"));
}

TEST(KernelChoice, MoreBlocksThanTheGpuCanNumberIsAnError) {
  Problem p = problem(DataType::kFloat16, 16);
  p.rows = std::int64_t{1} << 40;
  EXPECT_THAT([&] { choose_kernel(p, gpu(90), ""); }, is_rejected_with("at most 2^29 tiles"));
}

}  // namespace
}  // namespace sidelong::pair
