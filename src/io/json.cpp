#include "io/json.hpp"

#include <nlohmann/json.hpp>

#include "core/mapped_file.hpp"
#include "core/text.hpp"

namespace anybit::io {
namespace {

/// The library's destructor allocates unless a value is empty, and so could end the process.
void dismantle(nlohmann::json& value) noexcept {
  if (auto* items = value.get_ptr<nlohmann::json::array_t*>()) {
    for (nlohmann::json& item : *items) dismantle(item);
  } else if (auto* members = value.get_ptr<nlohmann::json::object_t*>()) {
    for (auto& member : *members) dismantle(member.second);
  }
  value.clear();
}

/// Python writes Infinity and NaN, which are no JSON. This spells them as transformers 5 does.
std::string with_special_floats_tagged(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t length = in_string && text[0] == '\\' ? 2 : 1;
    in_string = in_string != (text[0] == '"');
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.starts_with(word)) length = word.size();
    }
    const std::string_view piece = text.substr(0, length);
    const bool special = !in_string && length > 1;
    result.append(special ? R"({"__float__":")" : "").append(piece).append(special ? R"("})" : "");
    text.remove_prefix(piece.size());
  }
  return result;
}

/// Takes the parser's events. It builds in place, so that half a document can be dismantled too.
class Builder {
 public:
  Builder(nlohmann::json& root, const std::string& source) : next_(&root), source_(source) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(nlohmann::json::object()); }
  bool start_array(std::size_t /*size*/) { return open(nlohmann::json::array()); }
  bool end_object() { return --depth_ >= 0; }
  bool end_array() { return --depth_ >= 0; }

  bool key(const std::string& name) {
    next_ = &(*open_[depth_ - 1])[name];
    dismantle(*next_);  // Of two members with one name, the last counts.
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/,
                   const nlohmann::json::exception& error) const {
    constexpr int kOverflow = 406;
    if (error.id == kOverflow)
      throw FormatError(concat(source_, ": not valid JSON, a number is too large"));
    if (std::string_view(error.what()).find("ill-formed UTF-8") != std::string_view::npos)
      throw FormatError(concat(source_, ": the encoding is not UTF-8, at byte ", byte));
    throw FormatError(concat(source_, ": not valid JSON, at byte ", byte));
  }

 private:
  bool add(nlohmann::json value) {
    if (depth_ > 0 && open_[depth_ - 1]->is_array()) next_ = &open_[depth_ - 1]->emplace_back();
    *next_ = std::move(value);
    return true;
  }

  /// The library parses without recursion, but prints and copies with it.
  bool open(nlohmann::json container) {
    if (depth_ == kMaxJsonDepth)
      throw FormatError(concat(source_, ": JSON nests deeper than the limit of ", kMaxJsonDepth));
    add(std::move(container));
    open_[depth_++] = next_;
    return true;
  }

  nlohmann::json* open_[kMaxJsonDepth] = {};
  int depth_ = 0;
  nlohmann::json* next_;
  const std::string& source_;
};

}  // namespace

struct Json::Document {
  std::string source;
  nlohmann::json root;
  ~Document() { dismantle(root); }
};

Json Json::parse(std::span<const std::byte> text, const std::string& source) {
  if (text.size() > kMaxJsonBytes) {
    throw FormatError(
        concat(source, ": ", text.size(), " bytes of JSON are over the limit of ", kMaxJsonBytes));
  }
  const std::string_view chars(reinterpret_cast<const char*>(text.data()), text.size());
  // JSON begins with ASCII, which has a zero byte in these encodings.
  if (chars.substr(0, 4).find('\0') != std::string_view::npos)
    throw FormatError(concat(source, ": the encoding is UTF-16 or UTF-32, but must be UTF-8"));
  const auto document = std::make_shared<Document>();
  document->source = source;
  Builder builder(document->root, source);
  nlohmann::json::sax_parse(with_special_floats_tagged(chars), &builder);
  Json result;
  result.document_ = document;
  result.value_ = &result.document_->root;
  if (!result.value_->is_object()) result.reject("an object");
  return result;
}

Json Json::read(const std::filesystem::path& file) {
  return parse(MappedFile(file).bytes(), file.string());
}

Json Json::child(const nlohmann::json* value, const std::string& path) const {
  Json result;
  result.document_ = document_;
  result.value_ = value == nullptr || value->is_null() ? nullptr : value;
  result.path_ = path_.empty() ? path : path_ + "." + path;
  return result;
}

Json Json::operator[](std::string_view key) const {
  const std::string name(key);
  if (value_ == nullptr) return child(nullptr, name);
  if (!value_->is_object()) reject("an object");
  const auto found = value_->find(name);
  return child(found == value_->end() ? nullptr : &*found, name);
}

std::vector<std::pair<std::string, Json>> Json::members() const {
  if (value_ == nullptr || !value_->is_object()) reject("an object");
  std::vector<std::pair<std::string, Json>> result;
  for (auto member = value_->begin(); member != value_->end(); ++member) {
    result.emplace_back(member.key(), child(&member.value(), member.key()));
  }
  return result;
}

std::vector<Json> Json::items() const {
  if (value_ == nullptr) return {};
  if (!value_->is_array()) return {*this};
  std::vector<Json> result;
  for (const nlohmann::json& item : *value_)
    result.push_back(child(&item, std::to_string(result.size())));
  return result;
}

bool Json::is_string() const { return value_ != nullptr && value_->is_string(); }

bool Json::is_object() const { return value_ != nullptr && value_->is_object(); }

bool Json::has(std::string_view key) const {
  return value_ != nullptr && value_->contains(std::string(key));
}

bool Json::is_set() const { return value_ != nullptr && !value_->empty() && *value_ != false; }

std::string Json::text() const { return value_ == nullptr ? "null" : value_->dump(); }

std::string Json::patched(const std::string& patch) const {
  nlohmann::json changed = *value_;
  changed.merge_patch(nlohmann::json::parse(patch));
  return changed.dump(2) + "\n";
}

void Json::refuse_if_set() const {
  if (is_set()) throw Unsupported(concat(describe(), ", which is not supported"));
}

void Json::refuse_unless_one_of(std::initializer_list<std::string_view> supported) const {
  const auto matches = [&](std::string_view name) { return equal_ignoring_case(string(), name); };
  if (*this && std::ranges::none_of(supported, matches))
    throw Unsupported(concat(describe(), ", but the supported ones are: ", join(supported)));
}

std::string quoted(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::vector<std::string> keys_in_file_order(const std::filesystem::path& file,
                                            const std::string& member) {
  const MappedFile mapped(file);
  std::vector<std::string> keys;
  std::string outer;
  const auto note = [&](int depth, nlohmann::json::parse_event_t event,
                        const nlohmann::json& value) {
    if (event != nlohmann::json::parse_event_t::key) return true;
    if (depth == 1) outer = value.get<std::string>();
    if (depth == 2 && outer == member) keys.push_back(value.get<std::string>());
    return true;
  };
  const std::string text = with_special_floats_tagged(
      {reinterpret_cast<const char*>(mapped.bytes().data()), mapped.bytes().size()});
  if (nlohmann::json::parse(text, note, /*allow_exceptions=*/false).is_discarded()) keys.clear();
  return keys;
}

std::string Json::string(const std::optional<std::string>& fallback) const {
  if (value_ == nullptr && fallback) return *fallback;
  if (!is_string()) reject("a string");
  return value_->get<std::string>();
}

bool Json::boolean(std::optional<bool> fallback) const {
  if (value_ == nullptr && fallback) return *fallback;
  if (value_ == nullptr || !value_->is_boolean()) reject("true or false");
  return value_->get<bool>();
}

double Json::number(std::optional<double> fallback) const {
  if (value_ == nullptr && fallback) return *fallback;
  if (value_ == nullptr || !value_->is_number()) reject("a number");
  return value_->get<double>();
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most,
                           std::optional<std::int64_t> fallback) const {
  if (value_ == nullptr && fallback) return *fallback;
  // Through double, so that 4096.0 will do. An integer keeps all its bits.
  const double value = value_ != nullptr && value_->is_number() ? value_->get<double>() : NAN;
  const bool is_whole = value == std::floor(value) && std::fabs(value) < 0x1p63;
  const std::int64_t whole = is_whole ? value_->get<std::int64_t>() : 0;
  if (!is_whole || whole < least || whole > most) {
    reject(concat("a whole number from ", least, " to ", most));
  }
  return whole;
}

std::string Json::describe() const {
  constexpr std::size_t kLongest = 60;
  std::string text = value_ == nullptr ? "missing" : value_->dump(-1, ' ', /*ensure_ascii=*/true);
  if (text.size() > kLongest) text = text.substr(0, kLongest) + "...";
  return concat(document_ ? document_->source : "JSON", ": ", path_.empty() ? "the content" : path_,
                " is ", text);
}

void Json::reject(const std::string& needs) const {
  throw FormatError(concat(describe(), ", but must be ", needs));
}

}  // namespace anybit::io
