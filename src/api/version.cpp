#include "anybit/anybit.hpp"

namespace anybit {

std::string_view version() { return ANYBIT_VERSION; }

}  // namespace anybit
