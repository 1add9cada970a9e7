#include "runtime/plugin/connection.hpp"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/text.hpp"

namespace anybit::plugin {
namespace {

bool is_name(const char* text) {
  constexpr std::string_view kAllowed =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_";
  return text != nullptr && *text != '\0' &&
         std::string_view(text).find_first_not_of(kAllowed) == std::string_view::npos;
}

void check_complete(const anybit_plugin& t) {
  const auto need = [](bool present, const char* what) {
    if (!present) throw FormatError(concat("its table lacks ", what));
  };
  const auto declares = [&](std::uint32_t bit) { return (t.capabilities & bit) != 0; };
  need(is_name(t.name), "a name of letters, digits, - and _");
  need(t.runtime != nullptr, "a runtime");
  need(declares(ANYBIT_PLUGIN_TENSOR | ANYBIT_PLUGIN_TOKEN), "the tensor or the token capability");
  if (declares(ANYBIT_PLUGIN_TENSOR)) need(t.supports && t.run, "supports or run");
  if (declares(ANYBIT_PLUGIN_TOKEN)) need(t.run_tokens != nullptr, "run_tokens");
  if (declares(ANYBIT_PLUGIN_CACHE | ANYBIT_PLUGIN_PORTABLE_STATE))
    need(t.release_state && t.state_key, "release_state or state_key");
  if (declares(ANYBIT_PLUGIN_PORTABLE_STATE))
    need(t.export_state && t.import_state, "export_state or import_state");
  if (t.packed_bytes || t.pack)
    need(t.packed_bytes && t.pack && t.allocate, "one of packed_bytes, pack and allocate");
  if (t.allocate || t.free_buffer || t.upload || t.download || t.copy) {
    need(t.allocate && t.free_buffer && t.upload && t.download && t.copy,
         "one of allocate, free_buffer, upload, download and copy");
  }
}

}  // namespace

std::string text_of(anybit_plugin_message& message) {
  message.text[sizeof(message.text) - 1] = '\0';
  std::string text = message.text;
  std::replace(text.begin(), text.end(), '\n', ' ');
  return text.empty() ? "it gave no reason" : text;
}

Connection::Connection(const anybit_plugin& table) {
  if (table.abi != ANYBIT_PLUGIN_ABI) {
    throw Unsupported(concat("it is built for plug-in ABI ", table.abi,
                             ", but this anybit has ABI ", ANYBIT_PLUGIN_ABI));
  }
  if (table.size < offsetof(anybit_plugin, supports))
    throw FormatError(concat("its table's size is ", table.size, ", which is too small"));
  std::memcpy(&table_, &table, std::min(table.size, sizeof(table_)));
  check_complete(table_);
}

void Connection::throw_forked(std::string_view what) const {
  throw Error(concat(what, ": backend '", table_.name,
                     "' was started before this process forked, and works only in the parent"));
}

void Connection::throw_failure(const char* what, int status, anybit_plugin_message& message) const {
  const std::string text = concat(what, ": backend '", table_.name, "' failed: ", text_of(message));
  if (status == ANYBIT_PLUGIN_INVALID_ARGUMENT) throw InvalidArgument(text);
  if (status == ANYBIT_PLUGIN_OUT_OF_MEMORY) throw OutOfMemory(text);
  throw Error(text);
}

}  // namespace anybit::plugin
