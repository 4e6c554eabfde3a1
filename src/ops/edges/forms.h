// The GPU kernels that gather features come in several forms. This picks one for a step.
#pragma once

#include <optional>

#include "ops/edges/steps.h"

namespace sidelong::edges {

// What a kernel is compiled for. Each form serves all that those before it do, in more registers.
enum class Form : std::uint8_t {
  kPlain,    // aligned features of points, and none of edges
  kAligned,  // octets are whole, and move in 16-byte accesses
  kAny,
  kWide,  // heads too long for one octet in each lane of a warp
};

// None for a step that gathers no features.
std::optional<Form> form_of(const Step& step);

}  // namespace sidelong::edges
