// The choice of kernel is a pure function, so these tests describe hardware that the machine need not have.
#include "pair_problems.h"
#include "sidelong/softmax.h"

namespace sidelong::pair {
namespace {

using enum DataType;

Family choose(const Problem& p, const Hardware& hardware, std::string_view forced = "") {
  return choose_family(p, restrict_to(forced, hardware, "pair_attention"));
}

Family choose_on_gpu(DataType type, int dim, int capability, std::string_view forced = "") {
  return choose(problem(type, {.dim = dim}), describe_gpu(capability), forced);
}

TEST(KernelChoice, CpuTakesItsHighestLevel) {
  for (const Family level : {Family::kBaseline, Family::kAvx2, Family::kAvx512}) {
    EXPECT_EQ(choose(problem(kFloat32, {.dim = 128}), {.family = level}), level);
  }
}

TEST(KernelChoice, OnlyLevelsThatTheCpuRunsCanBeForced) {
  const Hardware avx2{.family = Family::kAvx2};
  EXPECT_EQ(choose(problem(kFloat16, {}), avx2, "baseline"), Family::kBaseline);
  EXPECT_THAT([&] { choose(problem(kFloat16, {}), avx2, "avx512"); }, is_rejected_with("(avx2, baseline), got avx512"));
}

TEST(KernelChoice, HopperTakesSixteenBitTypes) {
  EXPECT_EQ(choose_on_gpu(kFloat16, 1, 90), Family::kSm90);
  EXPECT_EQ(choose_on_gpu(kBFloat16, 16, 90), Family::kSm90);
}

TEST(KernelChoice, AmpereTakesTheRest) {
  EXPECT_EQ(choose_on_gpu(kFloat32, 16, 90), Family::kSm80);
  EXPECT_EQ(choose_on_gpu(kFloat16, 65, 90), Family::kSm80);
  EXPECT_EQ(choose_on_gpu(kFloat16, 16, 90, "sm80"), Family::kSm80);
  for (const int capability : {80, 86, 89, 100, 120})
    EXPECT_EQ(choose_on_gpu(kBFloat16, 32, capability), Family::kSm80);
}

TEST(KernelChoice, AmpereTakesABiasThatServesOneRow) {
  const Hardware hopper = describe_gpu(90);
  Problem p = problem(kBFloat16, {.rows = 1});
  EXPECT_EQ(choose(p, hopper), Family::kSm80);
  EXPECT_EQ(choose(p, hopper, "sm90"), Family::kSm90);
  p.pair_bias.shape[0] = 1;
  EXPECT_EQ(choose(p, hopper), Family::kSm90);  // the batch shares it
  p.batch = 1;
  EXPECT_EQ(choose(p, hopper), Family::kSm80);
}

TEST(KernelChoice, OtherGpuCallsSayWhatIsMissing) {
  EXPECT_THAT([] { choose_on_gpu(kFloat32, 16, 90, "sm90"); }, is_rejected_with("sm90 is forced, got float32 with 16"));
  EXPECT_THAT([] { choose_on_gpu(kFloat16, 16, 86, "sm90"); }, is_rejected_with("(sm80), got sm90"));
  EXPECT_THAT([] { choose_on_gpu(kFloat16, 16, 75); }, is_rejected_with("8.0 or more, got 7.5"));
  EXPECT_THAT([] { choose_on_gpu(kFloat16, 16, 0); }, is_rejected_with("this build has no GPU kernels"));
}

TEST(KernelChoice, MoreBlocksThanTheGpuCanNumberIsAnError) {
  const Problem p = problem(kFloat16, {.rows = std::int64_t{1} << 40});
  EXPECT_THAT([&] { choose(p, describe_gpu(90)); }, is_rejected_with("at most 2^29 tiles"));
}

TEST(KernelChoice, BlackwellKeepsClustersAndDependentLaunch) {
  std::vector<float> row(1 << 16);
  const TensorView x = view_of(row, {1, 1 << 16});
  const auto softmax_on = [&](int capability) { return plan_softmax({x}, {}, {x}, {.described_gpu = capability}); };
  EXPECT_THAT(softmax_on(80).kernels(), testing::ElementsAre("softmax_forward<float32, general>"));
  for (const int capability : {100, 120}) {
    EXPECT_EQ(softmax_on(capability).family(), "sm80");
    EXPECT_THAT(softmax_on(capability).kernels(), testing::ElementsAre(testing::HasSubstr("direct, cluster of")));
    const Plan backward = plan(backward_of(problem(kBFloat16, {})), describe_gpu(capability));
    EXPECT_TRUE(std::get<sm80::Plan>(backward.own).frame.has_dependent_launch);
  }
  EXPECT_THAT([&] { softmax_on(100).run(); }, is_rejected_with("described_gpu must be 0 in a plan that runs"));
}

}  // namespace
}  // namespace sidelong::pair
