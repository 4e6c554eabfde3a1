// The fused kernels' products on wgmma. A slot of the weights' ring is the P sheets of one product. If the ring holds
// all of a kernel's sheets, they are loaded once and stay. Otherwise they pass through for each round of tiles.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "ops/pair_layers/sm90/inputs.cuh"

namespace sidelong::layers::sm90 {

template <class T, int P>
class Engine : public Reader<T> {
 public:
  const float *const input_bias, *const output_bias;

  SIDELONG_DEVICE Engine(const Reader<T>& reader, const Fused& step, const float* biases, const Slots& slots,
                         cuda::SharedAddress sheets)
      : Reader<T>(reader),
        input_bias(biases),
        output_bias(biases + step.input_bias.shape[0]),
        slots_(slots),
        sheets_(cuda::Operand::at(sheets)),
        streams_(slots.count * P < step.weights.count) {
#pragma unroll 1
    for (; !streams_ && slots_.slot < slots.count; ++slots_.slot) slots_.wait_until_full();
    // Each product advances first, so start just before the first lap.
    slots_.slot = slots.count - 1, slots_.parity = 1;
  }

  SIDELONG_DEVICE void multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    take_sheets();
    cuda::pin(sums);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue<false>(sums, inputs[p], p);
    cuda::mma_commit();
    cuda::mma_wait();
    cuda::pin(sums);
  }

  SIDELONG_DEVICE void spread(PanelSums (&sums)[P], const PanelWords& input) {
    take_sheets();
    add_to_all<false>(sums, input);
  }

  SIDELONG_DEVICE void spread_back(PanelSums (&sums)[P], const PanelWords& grad) const { add_to_all<true>(sums, grad); }

 private:
  // The last product's sheets are released only now, since spread_back may have wanted them.
  SIDELONG_DEVICE void take_sheets() {
    slots_.empty().arrive(releases_);
    slots_.advance();
    if (!streams_) return;
    releases_ = cuda::lane() == 0;
    slots_.wait_until_full();
  }

  template <bool Back>
  SIDELONG_DEVICE void add_to_all(PanelSums (&sums)[P], const PanelWords& input) const {
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue<Back>(sums[p], input, p);
    cuda::mma_commit();
    cuda::mma_wait();
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
  }

  // It sums over the sheet's lines, or if Back, along them.
  template <bool Back>
  SIDELONG_DEVICE void issue(PanelSums& sums, const PanelWords& input, int sheet) const {
    constexpr int kStepBytes = cuda::kWgmmaDepth * (Back ? sizeof(T) : kLineBytes);
    const cuda::Operand slot = sheets_ + slots_.slot * P * kSheetBytes;
#pragma unroll
    for (int k = 0; k < kPanel / cuda::kWgmmaDepth; ++k) {
      const std::uint64_t b = (slot + (sheet * kSheetBytes + k * kStepBytes)).descriptor<8 * kLineBytes, kLineBytes>();
      Back ? cuda::wgmma_transposed<T>(sums, input + 4 * k, b) : cuda::wgmma<T>(sums, true, input + 4 * k, b);
    }
  }

  Slots slots_;  // at the last product's
  cuda::Operand sheets_;
  bool streams_;
  bool releases_ = false;  // in one lane of each warp, once it holds sheets that stream
};

// By one thread.
template <int P>
SIDELONG_DEVICE void copy_sheets(const Sheets& weights, Slots& slots, cuda::SharedAddress memory) {
#pragma unroll 1
  for (int sheet = 0; sheet < weights.count; sheet += P, slots.advance()) {
    slots.claim(P * kSheetBytes);
    cuda::load_bytes(memory + slots.slot * P * kSheetBytes, weights.data + sheet * kSheetBytes, P * kSheetBytes,
                     slots.full());
  }
}

}  // namespace sidelong::layers::sm90
