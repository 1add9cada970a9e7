// JSON from files that we do not trust, read with errors that name the file and the key.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace anybit::io {

/// Far above any real model, and low enough that a hostile file is refused quickly.
inline constexpr std::size_t kMaxJsonBytes = std::size_t{32} << 20;
inline constexpr int kMaxJsonDepth = 64;

/// A value within a document, or the absence of one: a missing key and `null` are the same. Every
/// accessor throws FormatError if the value is not of the kind asked for.
class Json {
 public:
  /// `source` names the document in messages. It must be an object; a byte-order mark is skipped.
  static Json parse(std::span<const std::byte> text, const std::string& source);
  static Json read(const std::filesystem::path& file);

  Json() = default;
  explicit operator bool() const { return value_ != nullptr; }

  /// A member. That of an absent value is absent.
  Json operator[](std::string_view key) const;
  std::vector<std::pair<std::string, Json>> members() const;
  /// The items of a list. Any other value is a list of itself, and an absent one is empty.
  std::vector<Json> items() const;
  bool is_string() const;
  bool is_object() const;
  /// Whether an object has the key, even if its value is null.
  bool has(std::string_view key) const;
  /// Present, and neither false nor an empty list or object.
  bool is_set() const;

  /// Without a fallback, the value must be present.
  std::string string(const std::optional<std::string>& fallback = {}) const;
  bool boolean(std::optional<bool> fallback = {}) const;
  double number(std::optional<double> fallback = {}) const;
  std::int64_t integer(std::int64_t least, std::int64_t most,
                       std::optional<std::int64_t> fallback = {}) const;

  /// The value as JSON, in one spelling whatever the file's was.
  std::string text() const;
  /// The same for an object, with the members of the object `patch` set, or removed if null.
  std::string patched(const std::string& patch) const;

  /// "file: key is value", to begin a message with.
  std::string describe() const;
  [[noreturn]] void reject(const std::string& needs) const;
  /// For settings that ask for something which we lack. They throw Unsupported.
  void refuse_if_set() const;
  void refuse_unless_one_of(std::initializer_list<std::string_view> supported) const;

 private:
  struct Document;
  Json child(const nlohmann::json* value, const std::string& path) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
};

/// A JSON string. Bytes that make no character become U+FFFD.
std::string quoted(const std::string& text);
/// The keys of the file's object `member`. `Json::members` has them sorted.
std::vector<std::string> keys_in_file_order(const std::filesystem::path& file,
                                            const std::string& member);

}  // namespace anybit::io
