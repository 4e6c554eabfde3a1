// Every block of pair attention fits the shared memory and the registers of the GPUs that run it.
#include "pair_problems.h"

namespace sidelong::pair {
namespace {

constexpr std::array kKernels = {Kernel::kForward, Kernel::kDq, Kernel::kDkv};

template <class L>
void expect_fits_hopper() {
  struct Ring {
    int at;
    int slots;
    int slot_bytes;
  };
  int free_from = L::kAlignment;  // after the header
  for (const auto& [at, slots, slot_bytes] :
       {Ring{L::kOwnedAt, L::kOwnedSlots, L::kOwnedBytes}, Ring{L::kResultsAt, L::kResultSlots, L::kResultBytes},
        Ring{L::kStagesAt, L::kStages, L::kStageBytes}, Ring{L::kBiasAt, L::kBiasSlots, L::kBiasTileBytes}}) {
    EXPECT_GE(at, free_from);
    EXPECT_GE(slots, 1);
    EXPECT_EQ(at % L::kAlignment, 0);
    EXPECT_EQ(slot_bytes % L::kAlignment, 0);
    free_from = at + slots * slot_bytes;
  }
  EXPECT_LE(free_from, kHopperSharedBytes);
  EXPECT_GE(L::kBiasSlots, L::kGroups);
  EXPECT_LE((L::kGroups * L::kConsumerRegisters + L::kProducerRegisters) * cuda::kGroupThreads, 1 << 16);
}

TEST(SharedMemory, HopperRingsAreAlignedAndApart) {
  for (const Kernel kernel : kKernels) {
    for (const int dim : {16, 32, 64}) {
      for (const bool wide_bias : {false, true}) {
        SCOPED_TRACE(testing::Message() << name_of(kernel) << ", dim " << dim << ", wide bias " << wide_bias);
        sm90::with_layout(kernel, dim, wide_bias, []<class L>() { expect_fits_hopper<L>(); });
      }
    }
  }
}

void expect_fits_consumer_card(const Problem& p) {
  for (const Kernel kernel : kKernels) {
    EXPECT_LE(sm80::block_of(kernel, p).shared_bytes(), kLeastSharedBytes) << name_of(kernel) << ", dim " << p.dim;
  }
}

// A block only grows with the rows, up to a limit that 1000 is far past. A single row has blocks of its own.
TEST(SharedMemory, EveryAmpereBlockFitsAConsumerCard) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (int dim = 1; dim <= kPaddedDims.back(); ++dim) {
      for (const int rows : {1, 1000}) {
        Problem p = problem(type, {.rows = rows, .queries = 1000, .keys = 1000, .dim = dim});
        for (const int form : {0, 1, 2, 3}) {
          p.pair_bias.type = form % 2 == 0 ? type : DataType::kFloat32;
          p.allow_tf32 = form / 2 == 0;
          expect_fits_consumer_card(p);
        }
      }
    }
  }
}

}  // namespace
}  // namespace sidelong::pair
