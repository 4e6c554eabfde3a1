// The fused kernels' products on wgmma. A slot of the weights' ring is the P sheets of one product. If the ring holds
// all of a kernel's sheets, they are loaded once and stay. Otherwise they pass through for each round of tiles.
#pragma once

#include "cuda/arch/wgmma.cuh"
#include "ops/pair_layers/fused/stages.cuh"
#include "ops/pair_layers/sm90/output_sums.cuh"

namespace sidelong::layers::sm90 {

// R is the kernel's Roles.
template <class T, int P, class R>
class Engine : public Reader<T> {
 public:
  static constexpr bool kSumsOutput = false, kChains = R::kChains;
  const float *const input_bias, *const output_bias;

  SIDELONG_DEVICE Engine(const Reader<T>& reader, const Fused& step, const float* biases, const Slots& slots,
                         cuda::SharedAddress sheets, cuda::SharedAddress aside)
      : Reader<T>(reader),
        input_bias(biases),
        output_bias(biases + step.input_bias.shape[0]),
        slots_(slots),
        sheets_(cuda::Operand::at(sheets)),
        aside_(cuda::Operand::at(aside)),
        aside_at_(aside),
        streams_(R::kMayStream && slots.count * P < step.weights.count) {
#pragma unroll 1
    for (; !streams_ && slots_.slot < slots.count; ++slots_.slot) slots_.wait_until_full();
    // Each product advances first, so start just before the first lap.
    slots_.slot = slots.count - 1, slots_.parity = 1;
  }

  SIDELONG_DEVICE void multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    start_multiply(sums, inputs);
    settle(sums);
    release_early();
  }

  SIDELONG_DEVICE void start_multiply(PanelSums& sums, const PanelWords (&inputs)[P]) {
    take_sheets();
    cuda::pin(sums);
    cuda::mma_begin();
#pragma unroll
    for (int p = 0; p < P; ++p) p < R::kPanelsAside ? issue_from_aside(sums, p) : issue<false>(sums, inputs[p], p);
    cuda::mma_commit();
    look_ahead();
  }

  SIDELONG_DEVICE void spread(PanelSums (&sums)[P], const PanelWords& input) {
    take_sheets();
    issue_spread<false>(sums, input);
    look_ahead();
    settle(sums);
    release_early();
  }

  SIDELONG_DEVICE void start_spread_back(PanelSums (&sums)[P], const PanelWords& grad) const {
    issue_spread<true>(sums, grad);
    if constexpr (!kChains) settle(sums);
  }

  // Moves the first panels to shared memory, where the products then read them.
  SIDELONG_DEVICE void set_aside(const PanelWords (&inputs)[P]) const {
#pragma unroll
    for (int p = 0; p < R::kPanelsAside; ++p) stage_panel(aside_at_ + p * kSlotBytes, inputs[p]);
    cuda::publish_shared();
    cuda::sync_group(1 + static_cast<int>(threadIdx.x) / cuda::kGroupThreads);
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
  static constexpr int kLag = kChains ? 2 : 1;

  SIDELONG_DEVICE void take_sheets() {
    slots_.advance();
    if (!streams_) return;
    const bool is_elected = cuda::is_elected();
    slots_.behind(kLag).empty().arrive(is_elected && taken_ == kLag);
    taken_ = min(taken_ + 1, kLag);
    if (!next_is_full_) slots_.wait_until_full();
    next_is_full_ = false;
  }

  // The widest kernels have few slots, and no start_spread_back.
  SIDELONG_DEVICE void release_early() {
    if constexpr (kFitsInRegisters<P>) return;
    const bool is_elected = cuda::is_elected();
    slots_.empty().arrive(is_elected && streams_);
    taken_ = 0;
  }

  // A barrier takes a hundred cycles to answer, so it is asked while a product runs.
  SIDELONG_DEVICE void look_ahead() {
    if constexpr (!R::kMayStream) return;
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
#pragma unroll
    for (int k = 0; k < kPanel / cuda::kWgmmaDepth; ++k) {
      const std::uint64_t b = describe<Back>(slot(), sheet, k);
      Back ? cuda::wgmma_transposed<T>(sums, input + 4 * k, b) : cuda::wgmma<T>(sums, true, input + 4 * k, b);
    }
  }

  SIDELONG_DEVICE void issue_from_aside(PanelSums& sums, int panel) const {
#pragma unroll
    for (int k = 0; k < kPanel / cuda::kWgmmaDepth; ++k) {
      cuda::wgmma_plain<T>(sums, describe<true>(aside_, panel, k), describe<false>(slot(), panel, k));
    }
  }

  SIDELONG_DEVICE cuda::Operand slot() const { return sheets_ + slots_.slot * P * kSheetBytes; }

  // The k-th 16 lines of a sheet, or if Along, the k-th 16 elements of each line.
  template <bool Along>
  SIDELONG_DEVICE static std::uint64_t describe(cuda::Operand first, int sheet, int k) {
    constexpr int kStepBytes = cuda::kWgmmaDepth * (Along ? sizeof(T) : kLineBytes);
    return (first + (sheet * kSheetBytes + k * kStepBytes)).descriptor<8 * kLineBytes, kLineBytes>();
  }

  Slots slots_;  // at the last product's
  cuda::Operand sheets_, aside_;
  cuda::SharedAddress aside_at_;
  bool streams_;
  bool next_is_full_ = false;
  int taken_ = 0;  // slots, up to kLag
};

template <class T, int P, class R>
class SummingEngine : public Engine<T, P, R> {
 public:
  static constexpr bool kSumsOutput = true;

  SIDELONG_DEVICE SummingEngine(const Engine<T, P, R>& engine, const OutputSums<T>& sums)
      : Engine<T, P, R>(engine), sums_(sums) {}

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
