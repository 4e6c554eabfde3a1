// The fused kernels' products on wgmma. A slot of the weights' ring is the P sheets of one product. If the ring holds
// all of a kernel's sheets, they are loaded once and stay. Otherwise they pass through for each round of tiles.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "ops/pair_layers/sm90/output_sums.cuh"

namespace sidelong::layers::sm90 {

// If it Chains, it has the registers to start a product before the last ones have ended. If it MayStream, only the
// launch knows whether the sheets stay.
template <class T, int P, bool Chains, bool MayStream>
class Engine : public Reader<T> {
 public:
  static constexpr bool kSumsOutput = false, kChains = Chains;
  const float *const input_bias, *const output_bias;

  SIDELONG_DEVICE Engine(const Reader<T>& reader, const Fused& step, const float* biases, const Slots& slots,
                         cuda::SharedAddress sheets)
      : Reader<T>(reader),
        input_bias(biases),
        output_bias(biases + step.input_bias.shape[0]),
        slots_(slots),
        sheets_(cuda::Operand::at(sheets)),
        streams_(MayStream && slots.count * P < step.weights.count) {
#pragma unroll 1
    for (; !streams_ && slots_.slot < slots.count; ++slots_.slot) slots_.wait_until_full();
    // Each product advances first, so start just before the first lap.
    slots_.slot = slots.count - 1, slots_.parity = 1;
  }

  SIDELONG_DEVICE void multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    start_multiply(sums, inputs);
    settle(sums);
  }

  SIDELONG_DEVICE void start_multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    take_sheets();
    cuda::pin(sums);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue<false>(sums, inputs[p], p);
    cuda::mma_commit();
    look_ahead();
  }

  SIDELONG_DEVICE void spread(PanelSums (&sums)[P], const PanelWords& input) {
    take_sheets();
    issue_spread<false>(sums, input);
    look_ahead();
    settle(sums);
  }

  SIDELONG_DEVICE void start_spread_back(PanelSums (&sums)[P], const PanelWords& grad) const {
    issue_spread<true>(sums, grad);
    if constexpr (!Chains) settle(sums);
  }

  // In place of a tile's products, since the other consumers' sheets wait for every release.
  SIDELONG_DEVICE void skip(const Sheets& weights) {
#pragma unroll 1
    for (int sheet = 0; streams_ && sheet < weights.count; sheet += P) take_sheets();
  }

  SIDELONG_DEVICE static void settle(PanelSums& sums) { cuda::mma_wait(), cuda::pin(sums); }
  SIDELONG_DEVICE static void settle(PanelSums (&sums)[P]) {
    cuda::mma_wait();
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
  }

 private:
  // How many products later a slot is released. The last one's sheets may serve start_spread_back. In a chain, that
  // may still run.
  static constexpr int kLag = Chains ? 2 : 1;

  SIDELONG_DEVICE void take_sheets() {
    slots_.advance();
    if (!streams_) return;
    const bool is_elected = cuda::is_elected();
    slots_.behind(kLag).empty().arrive(is_elected && taken_ == kLag);
    taken_ = min(taken_ + 1, kLag);
    if (!next_is_full_) slots_.wait_until_full();
    next_is_full_ = false;
  }

  // A barrier takes a hundred cycles to answer, so it is asked while a product runs.
  SIDELONG_DEVICE void look_ahead() {
    if constexpr (!MayStream) return;
    next_is_full_ = slots_.next().is_full();
  }

  template <bool Back>
  SIDELONG_DEVICE void issue_spread(PanelSums (&sums)[P], const PanelWords& input) const {
#pragma unroll
    for (PanelSums& each : sums) cuda::pin(each);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) issue<Back>(sums[p], input, p);
    cuda::mma_commit();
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
  bool next_is_full_ = false;
  int taken_ = 0;  // slots, up to kLag
};

template <class T, int P>
class SummingEngine : public Engine<T, P, false, false> {
 public:
  static constexpr bool kSumsOutput = true;

  SIDELONG_DEVICE SummingEngine(const Engine<T, P, false, false>& engine, const OutputSums<T>& sums)
      : Engine<T, P, false, false>(engine), sums_(sums) {}

  SIDELONG_DEVICE void add_to_output_sums(const PanelWords (&grad)[P], const PanelWords (&input)[P]) {
    sums_.stage(grad, input);
  }

 private:
  OutputSums<T> sums_;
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
