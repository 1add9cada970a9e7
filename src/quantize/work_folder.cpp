#include "quantize/work_folder.hpp"

#include <unistd.h>

#include <sstream>

#include "core/text.hpp"
#include "io/new_folder.hpp"
#include "io/safetensors_writer.hpp"

namespace anybit::quantizer {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpoint = "checkpoint";
constexpr std::string_view kExtension = ".safetensors";

}  // namespace

fs::path WorkFolder::place_for(const fs::path& out) {
  std::error_code ignored;
  if (fs::is_directory(out, ignored)) return out / io::NewFolder::kWork;
  return concat((out.has_filename() ? out : out.parent_path()).string(), ".", io::NewFolder::kWork);
}

WorkFolder::WorkFolder(const fs::path& out, const Digest& key)
    : folder_(place_for(out)), key_(key.hex()) {
  make_private_folder(folder_);
  lock_ = lock_partial(folder_);
  if (lock_ < 0)
    throw FileError(
        concat(folder_.string(), " is in use; another process is writing ", out.string()));
  std::error_code ignored;
  for (const fs::path& file : std::vector<fs::path>{fs::directory_iterator(folder_, ignored), {}}) {
    const std::string name = file.filename().string();
    if (name.find(kExtension) != std::string::npos &&
        !(name.starts_with(key_) && name.ends_with(kExtension)))
      fs::remove(file, ignored);
  }
}

WorkFolder::~WorkFolder() { close(lock_); }

fs::path WorkFolder::file_of(const std::string& name) const {
  return folder_ / concat(key_, "-", Digest::of(name).hex(), kExtension);
}

void WorkFolder::save(const std::string& name, const Tensors& tensors) const {
  io::SafetensorsWriter::Types types;
  for (const auto& [own, tensor] : tensors) types[own] = tensor.type();
  io::SafetensorsWriter file(file_of(name), types);
  for (const auto& [own, tensor] : tensors) file.write(own, tensor);
  file.commit();
}

WorkFolder::Tensors WorkFolder::load(const std::string& name) const {
  Tensors tensors;
  if (std::error_code ignored; !fs::exists(file_of(name), ignored)) return tensors;
  const io::SafetensorsFile file(file_of(name));
  for (const auto& named : file.entries()) tensors[named.first] = file.tensor(named.first);
  return tensors;
}

Tensor WorkFolder::tensor(const std::string& name, const std::string& own) const {
  const auto found = load(name).extract(own);
  if (!found)
    throw FormatError(concat(folder_.string(), " has lost a file; run the command again"));
  return found.mapped();
}

void WorkFolder::discard() const {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

// A stream's tensor is named by its text's number, its value's or -1 for the tokens, and its set.
void WorkFolder::offer(const Checkpoint& checkpoint) {
  const auto start = std::chrono::steady_clock::now();
  if (start < next_checkpoint_) return;
  Tensors tensors{{Digest::of(checkpoint.sweep).hex(),
                   Tensor::from(std::vector{static_cast<std::int32_t>(checkpoint.stages_done)})}};
  for (const auto& [set, streams] : checkpoint.streams) {
    for (std::size_t text = 0; text < streams.size(); ++text) {
      tensors[concat(text, " -1 ", set)] = Tensor::from(streams[text].tokens);
      for (const auto& [value, tensor] : streams[text].carried)
        tensors[concat(text, " ", value, " ", set)] = tensor;
    }
  }
  save(kCheckpoint, tensors);
  next_checkpoint_ = start + 20 * (std::chrono::steady_clock::now() - start);
}

WorkFolder::Checkpoint WorkFolder::resume(const std::string& sweep) const {
  Tensors tensors = load(kCheckpoint);
  const auto done = tensors.extract(Digest::of(sweep).hex());
  if (!done) {
    // This sweep will replace the matrices that the other had finished.
    std::error_code ignored;
    fs::remove(file_of(kCheckpoint), ignored);
    return {sweep};
  }
  Checkpoint checkpoint{sweep, static_cast<std::size_t>(*done.mapped().data<std::int32_t>())};
  for (const auto& [name, tensor] : tensors) {
    std::size_t text = 0;
    std::int64_t value = 0;
    std::string set;
    std::getline(std::istringstream(name) >> text >> value >> std::ws, set);
    Streams& streams = checkpoint.streams[set];
    streams.resize(std::max(streams.size(), text + 1));
    if (value >= 0) {
      streams[text].carried[static_cast<std::size_t>(value)] = tensor;
    } else {
      streams[text].tokens.assign(tensor.data<std::int32_t>(),
                                  tensor.data<std::int32_t>() + tensor.size());
    }
  }
  return checkpoint;
}

}  // namespace anybit::quantizer
