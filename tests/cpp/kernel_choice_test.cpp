// The choice of kernel is a pure function, so these tests describe hardware that the machine need not have.
#include "pair_attention/choose.h"
#include "pair_attention/sm80/config.h"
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

TEST(KernelChoice, AmpereTakesTheRest) {
  EXPECT_EQ(choose_kernel(problem(DataType::kFloat32, 16), gpu(90), ""), Kernel::kSm80);
  EXPECT_EQ(choose_kernel(problem(DataType::kFloat16, 65), gpu(90), ""), Kernel::kSm80);
  EXPECT_EQ(choose_kernel(problem(DataType::kFloat16, 16), gpu(90), "sm80"), Kernel::kSm80);
  for (const int capability : {80, 86, 89, 100, 120}) {
    EXPECT_EQ(choose_kernel(problem(DataType::kBFloat16, 32), gpu(capability), ""), Kernel::kSm80);
  }
}

TEST(KernelChoice, AmpereTakesABiasThatServesOneRow) {
  Problem p = problem(DataType::kBFloat16, 32);
  p.rows = 1;
  p.pair_bias.shape[0] = 1;
  EXPECT_EQ(choose_kernel(p, gpu(90), ""), Kernel::kSm90);  // the batch shares it
  p.pair_bias.shape[0] = p.batch;
  EXPECT_EQ(choose_kernel(p, gpu(90), ""), Kernel::kSm80);
  EXPECT_EQ(choose_kernel(p, gpu(90), "sm90"), Kernel::kSm90);
  p.batch = p.pair_bias.shape[0] = 1;
  EXPECT_EQ(choose_kernel(p, gpu(90), ""), Kernel::kSm80);
}

TEST(KernelChoice, OtherGpuCallsSayWhatIsMissing) {
  const auto choosing = [](DataType type, int dim, int capability, std::string_view forced = "") {
    return [=] { choose_kernel(problem(type, dim), gpu(capability), forced); };
  };
  EXPECT_THAT(choosing(DataType::kFloat32, 16, 90, "sm90"), is_rejected_with("sm90 is forced, got float32 with 16"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 86, "sm90"), is_rejected_with("(sm80), got sm90"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 75), is_rejected_with("8.0 or more, got 7.5"));
  EXPECT_THAT(choosing(DataType::kFloat16, 16, 0), is_rejected_with("this build has no GPU kernels"));
}

// A block only grows with the rows and the lengths, up to limits that these are far past.
TEST(KernelChoice, EveryAmpereBlockFitsAConsumerCard) {
  constexpr int kSharedBytes = 99 * 1024;  // of compute capability 8.6, 8.9 and 12.0
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (int dim = 1; dim <= kPaddedDims.back(); ++dim) {
      Problem p = problem(type, dim);
      p.rows = p.queries = p.keys = 1000;
      p.pair_bias.data = &p;
      ASSERT_EQ(choose_kernel(p, gpu(86), ""), Kernel::kSm80);
      for (const int form : {0, 1, 2, 3}) {
        p.pair_bias.type = form % 2 == 0 ? type : DataType::kFloat32;
        p.allow_tf32 = form / 2 == 0;
        for (const Sweep sweep : {Sweep::kForward, Sweep::kQueries, Sweep::kKeys}) {
          EXPECT_LE(sm80::block_of(sweep, p).shared_bytes(), kSharedBytes) << "dim " << dim << ", form " << form;
        }
      }
    }
  }
}

TEST(KernelChoice, MoreBlocksThanTheGpuCanNumberIsAnError) {
  Problem p = problem(DataType::kFloat16, 16);
  p.rows = std::int64_t{1} << 40;
  EXPECT_THAT([&] { choose_kernel(p, gpu(90), ""); }, is_rejected_with("at most 2^29 tiles"));
}

}  // namespace
}  // namespace sidelong::pair
