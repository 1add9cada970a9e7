// GGUF files within a budget. One sweep through the model chooses the matrices' types, and a second
// rounds them.
#include "anybit/core/parallel.hpp"
#include "quantize/gguf_budget.hpp"
#include "quantize/outputs.hpp"

namespace anybit::quantizer {
namespace {

using io::GgufWriter;

constexpr const char* kBlocks = "blocks";

/// A matrix in the blocks of its type, with each row where the file has it.
class Blocks {
 public:
  Blocks(const GgufWriter::Entry& entry, const io::GgufPlace& place)
      : bytes(Tensor::empty(DType::u8,
                            {entry.shape.rows(), static_cast<std::int64_t>(entry.row_bytes())})),
        encoder_(*entry.type),
        place_(place) {}

  void put(std::int64_t first, std::int64_t count, const MatrixInputs<Tensor>& stored) const {
    parallel_for(count, 16, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        encoder_.encode(row_in(stored, i, count),
                        bytes.slice(place_.stored_row ? place_.stored_row(first + i) : first + i, 1)
                            .span<std::uint8_t>());
      }
    });
  }

  Tensor bytes;

 private:
  io::BlockEncoder encoder_;
  const io::GgufPlace& place_;
};

/// As it is, but for the order of its bits.
Tensor blocks_of_mxfp4(const io::QuantizedLayer& layer, const Blocks& blocks) {
  MatrixInputs<Tensor> stored = layer.read();
  const Tensor packed = std::exchange(stored.codes, Tensor::empty(DType::u8, layer.shape));
  for (std::uint8_t* code = stored.codes.data<std::uint8_t>();
       const std::uint8_t pair : packed.span<std::uint8_t>()) {
    *code++ = pair >> 4;
    *code++ = pair & 15;
  }
  blocks.put(0, layer.shape[0], stored);
  return blocks.bytes;
}

class GgufJob {
 public:
  /// Throws if the file cannot be written.
  GgufJob(Source& source, const std::filesystem::path& out, const llm::GgufOptions& options)
      : source_(source), out_(out), layout_(source), budget_(source, layout_, options) {
    expect_no_file();
    remove_abandoned(out);
    const NewFile trial(out, NewFile::Access::usual);
  }

  void run(Calibration& calibration, const Progress& progress) {
    budget_.choose(calibration, part_of(progress, 0, 350));
    std::string plan;
    for (const auto& [name, matrix] : budget_.matrices()) plan += matrix.entry().type->name;
    const WorkFolder& work = calibration.work();
    calibration.tune(
        plan, [&](const Use& use, Inputs& inputs) { return tune(use, inputs, work); },
        part_of(progress, 350, 640));
    write(work, part_of(progress, 990, 10));
  }

 private:
  void expect_no_file() const {
    if (std::error_code ignored; std::filesystem::symlink_status(out_, ignored).type() !=
                                 std::filesystem::file_type::not_found)
      throw FileError(concat(out_.string(), " exists already"));
  }

  /// So many thousandths of it.
  static Progress part_of(const Progress& progress, std::size_t first, std::size_t share) {
    return [&progress, first, share](std::size_t done, std::size_t total) {
      if (progress) progress(first + share * done / total, 1000);
    };
  }

  Tensor tune(const Use& use, Inputs& inputs, const WorkFolder& work) {
    const GgufBudget::Matrix& matrix = budget_.matrices().at(use.name);
    const io::GgufType& type = *matrix.entry().type;
    if (matrix.choices.size() == 1 || type.read == nullptr) return {};
    const io::GgufPlace& place = layout_.place_of(use.name);
    const Blocks blocks(matrix.entry(), place);
    const Inputs::Result result = inputs.round(
        source_.read(use.name),
        {encoding_of(type), {groups_of(type.format), place.inputs}, matrix.extra},
        [&](const Rounded& rows) { blocks.put(rows.first, rows.weights.shape()[0], rows.stored); });
    work.save(use.name, {{kBlocks, blocks.bytes}});
    return result.weights;
  }

  Tensor stored(const std::string& name, const WorkFolder& work) {
    const auto matrix = budget_.matrices().find(name);
    if (matrix == budget_.matrices().end()) return layout_.floats(name, DType::f32);
    const GgufWriter::Entry& entry = matrix->second.entry();
    if (const auto layer = source_.in_mxfp4(name))
      return blocks_of_mxfp4(*layer, {entry, layout_.place_of(name)});
    return entry.type->read == nullptr ? layout_.floats(name, DType::f16)
                                       : work.tensor(name, kBlocks);
  }

  void write(const WorkFolder& work, const Progress& progress) {
    GgufWriter file(out_, budget_.metadata(), budget_.entries());
    for (const auto& [name, tensor] : layout_.keys().tensors) file.write(name, tensor);
    for (std::size_t done = 0; const auto& [name, tensor] : source_.survey()) {
      file.write(layout_.place_of(name).name, stored(name, work));
      progress(++done, source_.survey().size());
    }
    source_.check_unchanged();
    expect_no_file();
    file.commit();
  }

  Source& source_;
  std::filesystem::path out_;
  GgufLayout layout_;
  GgufBudget budget_;
};

}  // namespace

void check_gguf(Source& source, const std::filesystem::path& out, const llm::GgufOptions& gguf) {
  const GgufJob job(source, out, gguf);
}

llm::QuantizeReport write_gguf(const std::filesystem::path& folder,
                               const std::filesystem::path& out,
                               const llm::QuantizeOptions& options, const llm::GgufOptions& gguf) {
  Source source(folder, options);
  GgufJob job(source, out, gguf);
  if (source.checkpoint().config()["text_config"] && options.note)
    options.note(concat(out.string(), " gets only the text model"));
  Calibration calibration(source, options.calibration, out);
  return calibration.finish([&] {
    job.run(calibration, options.progress);
    return InputFile(out).size();
  });
}

}  // namespace anybit::quantizer
