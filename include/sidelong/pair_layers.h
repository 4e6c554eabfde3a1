// The layers of a protein model's pair stack. docs/pair_layers.md gives their formulas and their limits.
//
// Each normalises `z`, projects it, and makes an update. Tensors have any float type and any strides. No output may
// overlap another tensor of the call, except that `out` may be `z` itself. The context needs a `matrix_product`.
#pragma once

#include <concepts>
#include <optional>

#include "sidelong/core.h"
#include "sidelong/pair_attention.h"

namespace sidelong {

// A linear map, whose weight is [out, in] and whose bias is [out]; or a norm, with [in] for both. Only a linear map's
// weight is required. Among the gradients, one that is absent is not computed.
struct Affine {
  std::optional<TensorView> weight{};
  std::optional<TensorView> bias{};
};

struct TriangleMultiplication {
  struct Weights {
    Affine norm_in{};                     // [width]
    Affine a{}, a_gate{}, b{}, b_gate{};  // [hidden, width]
    Affine norm_out{};                    // [hidden]
    Affine output{};                      // [width, hidden]
    Affine output_gate{};                 // [width, width]
  } weights;
  bool incoming = false;  // by default outgoing
};

struct TriangleAttention {
  struct Weights {
    Affine norm{};                           // [width]
    Affine query{}, key{}, value{}, gate{};  // [heads * dim, width]
    Affine pair_bias{};                      // [heads, width]
    Affine output{};                         // [width, heads * dim]
  } weights;
  bool ending = false;         // around the ending node; by default the starting one
  bool transpose_bias = true;  // around the ending node
  Empty empty = Empty::kZero;
};

struct Transition {
  struct Weights {
    Affine norm{};    // [width]
    Affine hidden{};  // [hidden, width]
    Affine gate{};    // [hidden, width] for SwiGLU; absent for ReLU
    Affine output{};  // [width, hidden]
  } weights;
};

// Its `out` is [batch, heads, rows, columns]. It takes no mask, no dropout and no residual.
struct PairBias {
  struct Weights {
    Affine norm{};        // [width]
    Affine projection{};  // [heads, width]
  } weights;
};

template <class Layer>
concept PairLayer = std::same_as<Layer, TriangleMultiplication> || std::same_as<Layer, TriangleAttention> ||
                    std::same_as<Layer, Transition> || std::same_as<Layer, PairBias>;

struct LayerInputs {
  TensorView z;  // [batch, rows, columns, width]; the triangle layers need as many rows as columns
  // Broadcasts to [batch, rows, columns]. Bool; or, except in attention, a float that multiplies.
  std::optional<TensorView> mask{};
  std::optional<TensorView> dropout_scale{};  // broadcasts to z, and multiplies the update
  bool residual = false;                      // `out` is z + the update; by default the update alone
  double eps = 1e-5;
  bool rms = false;                        // the norms are RMSNorm; by default LayerNorm
  std::optional<DataType> product_type{};  // of the matrix products' operands; z's by default
};

struct LayerOutputs {
  TensorView out;  // like z, in any float type
  // What the backward pass needs: contiguous uint8 [layer_saved_bytes()], at a multiple of 16 bytes. Without it, and
  // with `out` being `z`, the layer works in bands of rows to keep its workspace small.
  std::optional<TensorView> saved{};
};

// `out` is read. The others are written, and one that is absent is not computed.
template <PairLayer Layer>
struct LayerGradients {
  TensorView out;
  std::optional<TensorView> z{};
  typename Layer::Weights weights{};
};

// The path that both passes take: a CPU's level, a GPU's family if that has fused kernels for the call, or "rows".
// A pass takes "rows" even so if an output or a gradient is not aligned for those kernels; its Plan then says that.
template <PairLayer Layer>
std::string_view layer_kernel(const Layer& layer, const LayerInputs& inputs, const Context& context);

template <PairLayer Layer>
std::size_t layer_saved_bytes(const Layer& layer, const LayerInputs& inputs);

template <PairLayer Layer>
Plan plan_layer(const Layer& layer, const LayerInputs& inputs, const LayerOutputs& outputs, const Context& context);

// `saved` is what the forward pass wrote, for the same layer and inputs, on the same kind of device.
template <PairLayer Layer>
Plan plan_layer_backward(const Layer& layer, const LayerInputs& inputs, const TensorView& saved,
                         const LayerGradients<Layer>& gradients, const Context& context);

}  // namespace sidelong
