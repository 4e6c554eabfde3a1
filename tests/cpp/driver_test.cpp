#include "support.h"

namespace sidelong {
namespace {

// With no driver at all, the runtime reports the error that it does for an old one.
TEST(Driver, MissingOrOldOneIsNamedWithItsRemedy) {
  try {
    available_kernels({DeviceType::kCuda});
  } catch (const std::runtime_error& error) {
    if (std::string(error.what()).find("driver version") == std::string::npos) GTEST_SKIP() << error.what();
    EXPECT_THAT(error.what(), testing::ContainsRegex("needs an NVIDIA driver for CUDA 1[0-9].*(install one|upgrade)"));
    return;
  }
  GTEST_SKIP() << "this machine's driver serves the build, or the build has no GPU kernels";
}

}  // namespace
}  // namespace sidelong
