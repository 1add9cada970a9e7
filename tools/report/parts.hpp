// The parts of a report. Each gives a JSON object, with "ok": false if something in it is wrong.
#pragma once

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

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

/// The median time of `work`, which runs at least three times, after `warm_ups` that do not count.
template <class Work>
double median_seconds(int warm_ups, const Work& work) {
  using Clock = std::chrono::steady_clock;
  for (int i = 0; i < warm_ups; ++i) work();
  std::vector<double> seconds;
  double spent = 0;
  while (seconds.size() < 3 || spent < 0.05) {
    const Clock::time_point start = Clock::now();
    work();
    seconds.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    spent += seconds.back();
  }
  std::ranges::sort(seconds);
  return seconds[seconds.size() / 2];
}

}  // namespace anybit::report
