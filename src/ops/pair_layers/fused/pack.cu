// Packs the weights into sheets, and finds the instance of a fused kernel.
#include "cuda/runtime.cuh"
#include "ops/pair_layers/fused/steps.h"
#include "ops/pair_layers/fused/tile.cuh"

namespace sidelong::layers {
namespace {

constexpr int kChunksPerLine = kPanel / kOctet;

// A sheet is 64 lines of 128 bytes: a line for each input, with its 64 outputs. Chunk c of line k lies at c ^ (k % 8),
// which is the swizzle that wgmma reads, and which spares ldmatrix its bank conflicts. A thread writes one chunk.
__global__ void __launch_bounds__(kPanel* kChunksPerLine) pack_kernel(const __grid_constant__ Pack step) {
  const SheetSource source = step.sources[blockIdx.x];
  const Matrix& weights = source.from_output_stack ? step.output : step.input;
  const int line = static_cast<int>(threadIdx.x) / kChunksPerLine, chunk = threadIdx.x % kChunksPerLine;
  const int input = (source.first_input + line / kUnit) * kUnit + channel_at(line % kUnit);
  const int unit = chunk * kOctet < kUnit ? source.outputs[0] : source.outputs[1];
  std::uint32_t words[kOctet / 2] = {};
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    const int output = unit * kUnit + channel_at((chunk * kOctet + i) % kUnit);
    const int row = source.is_transposed ? input : output, column = source.is_transposed ? output : input;
    const std::uint32_t bits = row < weights.shape[0] ? *weights.at<std::uint16_t>(row, column) : 0;
    words[i / 2] |= bits << (i % 2 * 16);
  }
  auto* sheet = reinterpret_cast<uint4*>(step.packed.data + std::size_t{blockIdx.x} * kSheetBytes);
  sheet[line * kChunksPerLine + (chunk ^ line % kChunksPerLine)] = {words[0], words[1], words[2], words[3]};
}

template <Family Kernels, DataType Type>
void launch_for_width(const FusedStep& step, const cuda::Queue& queue) {
  const std::int64_t width = std::visit([](const Fused& each) { return each.z.shape[3]; }, step);
  if (width == 64) launch_instance<Kernels, Type, 64>(step, queue);
  if (width == 128) launch_instance<Kernels, Type, 128>(step, queue);
  if constexpr (Kernels == Family::kSm90) {
    if (width == 256) launch_instance<Kernels, Type, 256>(step, queue);
  }
}

template <Family Kernels>
void launch_for_type(const FusedStep& step, DataType type, const cuda::Queue& queue) {
  (type == DataType::kFloat16 ? launch_for_width<Kernels, DataType::kFloat16>
                              : launch_for_width<Kernels, DataType::kBFloat16>)(step, queue);
}

}  // namespace

void launch(const Pack& step, const cuda::Queue& queue) {
  cuda::launch(pack_kernel, {step.packed.count, kPanel * kChunksPerLine}, queue, step);
}

void launch(const FusedStep& step, Family family, DataType product_type, const cuda::Queue& queue) {
  (family == Family::kSm90 ? launch_for_type<Family::kSm90> : launch_for_type<Family::kSm80>)(step, product_type,
                                                                                              queue);
}

}  // namespace sidelong::layers
