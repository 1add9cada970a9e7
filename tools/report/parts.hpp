// The parts of a report. Each gives a JSON object, with "ok": false if something in it is wrong.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "anybit/timing.hpp"

namespace anybit::report {

using Json = nlohmann::ordered_json;

struct Setting {
  std::string backend;
  /// For models. The parts share it.
  std::filesystem::path folder;
  /// Times small work only, which shows that the parts run and nothing about speed.
  bool quick = false;
};

/// Seeded models on the backend against `cpu`.
Json check_models(const Setting& setting);
/// Single products, beside what the device copies in a second.
Json time_products(const Setting& setting);
Json time_models(const Setting& setting);
/// The same from one thread to all, for `cpu`.
Json time_threads(const Setting& setting);

}  // namespace anybit::report
