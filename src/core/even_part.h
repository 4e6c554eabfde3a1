#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arithmetic.h"

namespace sidelong {

// `count` in the fewest equal parts of at most `most`, each rounded up to a multiple of `multiple`.
inline std::int64_t even_part(std::int64_t count, std::int64_t most, int multiple) {
  const std::int64_t parts = std::max<std::int64_t>(1, (count + most - 1) / most);
  return round_up(std::max<std::int64_t>(1, (count + parts - 1) / parts), multiple);
}

}  // namespace sidelong
