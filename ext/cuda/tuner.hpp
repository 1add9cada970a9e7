// Which tiling a product gets. None changes a bit, so the card's own clock decides.
#pragma once

#include "cuda/driver.hpp"
#include "cuda/kernels/parameters.hpp"

namespace anybit::ext::cuda {

/// Launches the product with the fastest tiling. The first time that a large matrix of its kind
/// meets about so many rows, it runs with each, and the choice is kept in the card's notes.
/// ANYBIT_CUDA_TILING names one for all products.
void launch_product(Card& card, const std::string& decoder, const Product& product);

/// Throws if that variable names no tiling.
void check_asked_tiling();

}  // namespace anybit::ext::cuda
