// Packs the weights into sheets, and finds the instance of a fused kernel.
#include "cuda/runtime.cuh"
#include "ops/pair_layers/fused/steps.h"
#include "ops/pair_layers/fused/tile.cuh"

namespace sidelong::layers {
namespace {

constexpr int kChunksPerLine = kPanel / kOctet;
constexpr int kPackThreads = kPanel * kChunksPerLine, kPackWarps = kPackThreads / cuda::kWarpSize;

SIDELONG_DEVICE float element_or(const Line& line, int index, float absent) {
  return line ? cuda::load(line, line.offset(index)) : absent;
}

// Sets x[i] to the element at offset(i), for the first `count`. The kernel's time is that of its waits for memory, and
// with one branch on the type these loads make one.
template <class Tensor, class Offset>
SIDELONG_DEVICE void gather(float (&x)[kOctet], int count, const Tensor& from, const Offset& offset) {
  if (!from || count <= 0) return;
  cuda::with_float_type(from.type, [&]<class E>() {
    E elements[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) elements[i] = static_cast<const E*>(from.data)[offset(i < count ? i : 0)];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) x[i] = i < count ? static_cast<float>(elements[i]) : x[i];
  });
}

// A sheet is 64 lines of 128 bytes: a line for each input, with its 64 outputs. Chunk c of line k lies at c ^ (k % 8),
// which is the swizzle that wgmma reads, and which spares ldmatrix its bank conflicts. A thread writes one chunk.
template <class T>
SIDELONG_DEVICE void pack_sheet(const Pack& step, int index) {
  const SheetSource source = step.sources[index];
  const Stack& stack = source.from_output_stack ? step.output : step.input;
  const int line = static_cast<int>(threadIdx.x) / kChunksPerLine, chunk = threadIdx.x % kChunksPerLine;
  const auto channel = [&](int column) { return source.is_plain ? column % kUnit : channel_at(column % kUnit); };
  const int input = (source.first_input + line / kUnit) * kUnit + channel(line);
  const int unit = chunk * kOctet < kUnit ? source.outputs[0] : source.outputs[1];
  const Projection& projection = stack.projection_at(source.is_transposed ? input : unit * kUnit);
  const auto output = [&](int i) { return unit * kUnit + channel(chunk * kOctet + i); };
  const auto row = [&](int i) { return source.is_transposed ? input : output(i); };
  const auto column = [&](int i) { return source.is_transposed ? output(i) : input; };
  int count = 0;  // of the chunk's elements that the stack has; their rows ascend
#pragma unroll
  for (int i = 0; i < kOctet; ++i) count += row(i) < stack.rows ? 1 : 0;
  const Matrix& weight = projection.weight;
  float values[kOctet] = {}, gains[kOctet] = {1, 1, 1, 1, 1, 1, 1, 1};
  gather(values, count, weight, [&](int i) { return weight.offset(row(i) - projection.first_row, column(i)); });
  gather(gains, count, stack.norm.weight, [&](int i) { return stack.norm.weight.offset(column(i)); });
#pragma unroll
  for (int i = 0; i < kOctet; ++i) values[i] *= gains[i];
  auto* sheet = reinterpret_cast<uint4*>(step.packed.data + static_cast<std::size_t>(index) * kSheetBytes);
  const auto word = [&](int i) { return cuda::pack<T>(values[2 * i], values[2 * i + 1]); };
  sheet[line * kChunksPerLine + (chunk ^ line % kChunksPerLine)] = {word(0), word(1), word(2), word(3)};
}

// By a warp.
SIDELONG_DEVICE void fold_bias(const Stack& stack, int row) {
  float bias = 0;
  if (row < stack.rows) {
    const Projection& projection = stack.projection_at(row);
    const int own_row = row - static_cast<int>(projection.first_row);
    const Line weights = row_of(projection.weight, own_row);
    const int count = stack.norm.bias ? static_cast<int>(stack.width) / cuda::kWarpSize : 0;  // a norm has up to 256
    const auto column = [](int i) { return i * cuda::kWarpSize + cuda::lane(); };
    float values[kOctet] = {}, shifts[kOctet] = {};
    gather(values, count, weights, [&](int i) { return weights.offset(column(i)); });
    gather(shifts, count, stack.norm.bias, [&](int i) { return stack.norm.bias.offset(column(i)); });
#pragma unroll
    for (int i = 0; i < kOctet; ++i) bias += values[i] * shifts[i];
    bias = cuda::sum_across(bias, cuda::kWarpSize) + element_or(projection.bias, own_row, 0);
  } else if (const auto from_end = static_cast<int>(stack.bias.shape[0]) - row;
             from_end <= stack.late_weight.shape[0]) {
    bias = element_or(stack.late_weight, static_cast<int>(stack.width) - from_end, 1);
  }
  if (cuda::lane() == 0) *stack.bias.at<float>(row) = bias;
}

template <class T>
__global__ void __launch_bounds__(kPackThreads) pack_kernel(const __grid_constant__ Pack step) {
  const int block = static_cast<int>(blockIdx.x), input_rows = static_cast<int>(step.input.bias.shape[0]);
  if (block < step.packed.count) return pack_sheet<T>(step, block);
  const int row = (block - step.packed.count) * kPackWarps + static_cast<int>(threadIdx.x) / cuda::kWarpSize;
  fold_bias(row < input_rows ? step.input : step.output, row < input_rows ? row : row - input_rows);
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
  const std::int64_t blocks = step.packed.count + (step.input.bias.shape[0] + step.output.bias.shape[0]) / kPackWarps;
  const bool is_half = step.input.folded.type == DataType::kFloat16;
  cuda::launch(is_half ? pack_kernel<cuda::Half> : pack_kernel<cuda::BFloat16>, {blocks, kPackThreads}, queue, step);
}

void launch(const FusedStep& step, Family family, DataType product_type, const cuda::Queue& queue) {
  (family == Family::kSm90 ? launch_for_type<Family::kSm90> : launch_for_type<Family::kSm80>)(step, product_type,
                                                                                              queue);
}

}  // namespace sidelong::layers
