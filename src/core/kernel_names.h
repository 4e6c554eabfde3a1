// How a plan names its kernels.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace sidelong {

using KernelNames = std::vector<std::string>;

// "name<first, second>". Empty variants are left out.
inline std::string kernel_name(std::string_view name, std::initializer_list<std::string_view> variants = {}) {
  std::string text(name);
  for (const std::string_view variant : variants) {
    if (!variant.empty()) text.append(text.size() == name.size() ? "<" : ", ").append(variant);
  }
  return text.size() == name.size() ? text : text + ">";
}

}  // namespace sidelong
