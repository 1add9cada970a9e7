// The parts of a report. Each gives a JSON object, with "ok": false if something in it is wrong.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "anybit/llm/model.hpp"
#include "anybit/timing.hpp"

namespace anybit::report {

using Json = nlohmann::ordered_json;

struct Setting {
  std::string backend;
  /// For models. The parts share it.
  std::filesystem::path folder;
  /// Times small work only, which shows that the parts run and nothing about speed.
  bool quick = false;
  /// What the part `limits` has measured on this backend, if it has run.
  Json limits = Json::object();
};

/// Seeded models on the backend against `cpu`.
Json check_models(const Setting& setting);
/// Whether a model has the same bits in pieces, with each tiling of cuda's products.
Json check_pieces(const Setting& setting);
/// A prompt, one stream and 32 for a model of 8B weights, and their shares of the card's limits.
Json time_large_model(const Setting& setting);
/// Single products, beside what the device copies in a second.
Json time_products(const Setting& setting);
Json time_models(const Setting& setting);
/// The same from one thread to all, for `cpu`.
Json time_threads(const Setting& setting);

/// For the parts.
std::shared_ptr<const llm::Model> load(const std::filesystem::path& path,
                                       const std::string& backend, llm::ModelOptions options = {});
Tokens prompt_of(std::size_t length);

}  // namespace anybit::report
