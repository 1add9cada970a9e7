#pragma once

#include <string_view>

namespace anybit::ext {

/// The file that `anybit_embed` built into this binary. It is aligned to 16, and a zero follows it.
std::string_view embedded();

}  // namespace anybit::ext
