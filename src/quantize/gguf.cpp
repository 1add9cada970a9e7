// GGUF files within a budget. One sweep rounds each matrix in a type of about the budget's width,
// and measures the KL divergence that this alone causes. In another type, it is taken to grow as
// the matrix's loss does. The bytes then go where they take most off the sum.
#include <algorithm>
#include <cmath>

#include "anybit/core/parallel.hpp"
#include "core/mapped_file.hpp"
#include "io/gguf/architectures.hpp"
#include "io/gguf/writer.hpp"
#include "quantize/calibration.hpp"
#include "quantize/gguf_layout.hpp"
#include "quantize/outputs.hpp"
#include "quantize/rounding.hpp"

namespace anybit::quantizer {
namespace {

using io::GgufType;
using io::GgufWriter;

/// The types that are written, with llama.cpp's number for a file that has mostly this one. Q4_0
/// and Q4_1 are left out: others of their sizes are always better.
constexpr auto kFileTypes = std::to_array<std::pair<std::string_view, int>>({{"Q2_K", 10},
                                                                             {"Q3_K", 12},
                                                                             {"IQ4_XS", 30},
                                                                             {"IQ4_NL", 25},
                                                                             {"Q4_K", 15},
                                                                             {"Q5_0", 8},
                                                                             {"Q5_K", 17},
                                                                             {"Q5_1", 9},
                                                                             {"Q6_K", 18},
                                                                             {"Q8_0", 7},
                                                                             {"F16", 1}});
constexpr std::array<std::int64_t, 3> kGroupLengths{16, 32, kTwoLevelSpan};
constexpr const char* kRopeFactors = "rope_freqs.weight";

const GgufType* type_named(std::string_view name) {
  return &*std::ranges::find(io::gguf_types(), name, &GgufType::name);
}

struct Choice {
  GgufWriter::Entry entry;
  int file_type;
  double damage = 0;
};

/// Those of all matrices together are larger than the model, so they wait on the disk.
class PagedFeedback {
 public:
  explicit PagedFeedback(Feedback whole)
      : rest_(std::move(whole)), file_(paged_out(rest_.shares.elements)) {
    rest_.shares.elements = Tensor::without_data(rest_.shares.elements.type());
  }
  Feedback open() const {
    Feedback whole = rest_;
    whole.shares.elements = file_->tensor(0, rest_.shares.elements.type());
    return whole;
  }

 private:
  Feedback rest_;
  std::shared_ptr<MappedFile> file_;
};

/// A matrix, and what has been learned of it.
struct Candidate {
  /// By size.
  std::vector<Choice> choices;
  std::size_t chosen = 0;
  std::optional<PagedFeedback> feedback = {};
  /// The KL divergence with the type that is chosen at first.
  double damage = 0;

  const GgufWriter::Entry& entry() const { return choices[chosen].entry; }
};

class GgufJob {
 public:
  /// Throws if the file cannot be written.
  GgufJob(Source& source, const std::filesystem::path& out, const llm::GgufOptions& options);

  void measure(Calibration& calibration, const Progress& progress);
  void spend();
  void write(const Progress& progress);

 private:
  GgufWriter::Entries entries() const;
  std::vector<std::string> metadata() const;
  std::size_t bytes() const;
  void estimate_others(const std::string& name);

  Source& source_;
  std::filesystem::path out_;
  const llm::GgufOptions& options_;
  GgufLayout layout_;
  std::map<std::string, Candidate> matrices_;
  std::size_t budget_ = 0;
};

GgufJob::GgufJob(Source& source, const std::filesystem::path& out, const llm::GgufOptions& options)
    : source_(source), out_(out), options_(options), layout_(source) {
  if (std::error_code ignored;
      std::filesystem::symlink_status(out, ignored).type() != std::filesystem::file_type::not_found)
    throw FileError(concat(out.string(), " exists already"));
  remove_abandoned(out);
  const NewFile trial(out, NewFile::Access::usual);
  for (const auto& [name, tensor] : source.survey()) {
    const Shape shape = source.type_of(name).shape;
    if (shape.rank() != 2) continue;
    for (const auto& [type, number] : kFileTypes) {
      if (shape[1] % type_named(type)->weights == 0)
        matrices_[name].choices.push_back({{type_named(type), shape}, number});
    }
  }
  const auto weights = static_cast<double>(source.weight_count());
  const double least = 8 * static_cast<double>(bytes()) / weights;
  if (!(options.bits >= least && options.bits <= 1000)) {
    throw InvalidArgument(concat("bits is ", options.bits,
                                 ", but this model's smallest file takes ",
                                 std::ceil(100 * least) / 100, " for each weight"));
  }
  budget_ = static_cast<std::size_t>(options.bits * weights / 8);
}

GgufWriter::Entries GgufJob::entries() const {
  GgufWriter::Entries all;
  for (const auto& [name, tensor] : source_.survey()) {
    all[io::llama_name_in_gguf(name)] =
        matrices_.contains(name) ? matrices_.at(name).entry()
                                 : GgufWriter::Entry{type_named("F32"), tensor.type.shape};
  }
  if (layout_.rope_factors.defined())
    all[kRopeFactors] = {type_named("F32"), layout_.rope_factors.shape()};
  return all;
}

std::vector<std::string> GgufJob::metadata() const {
  std::map<int, std::int64_t> weights;
  for (const auto& [name, matrix] : matrices_)
    weights[matrix.choices[matrix.chosen].file_type] += matrix.entry().shape.size();
  const int most =
      std::ranges::max_element(weights, {}, &decltype(weights)::value_type::second)->first;
  return {options_.metadata, layout_.metadata, concat(R"({"general.file_type": )", most, "}")};
}

std::size_t GgufJob::bytes() const {
  const GgufWriter::Entries all = entries();
  std::size_t sum = GgufWriter::header(metadata(), all).size();
  for (const auto& named : all) sum += named.second.bytes();
  return sum;
}

void GgufJob::measure(Calibration& calibration, const Progress& progress) {
  struct Trial {
    std::string name;
    double loss;
    /// Kept only for a table that is also looked up.
    std::shared_ptr<Moments> moments;
  };
  std::vector<Trial> trials;
  const auto try_out = [&](const Calibration::Matrix& used) {
    Candidate& matrix = matrices_.at(used.use.name);
    if (matrix.choices.size() == 1) return Tensor();
    // Any wider, and the damage would be lost in the noise of measuring it.
    const double wanted =
        std::min(options_.bits, 5.5) * static_cast<double>(matrix.entry().shape.size()) / 8;
    const auto distance = [&](const Choice& choice) {
      return std::fabs(static_cast<double>(choice.entry.bytes()) - wanted);
    };
    matrix.chosen = static_cast<std::size_t>(
        std::ranges::min_element(matrix.choices, {}, distance) - matrix.choices.begin());
    const auto& [type, shape] = matrix.entry();
    Tensor rounded = Tensor::empty(DType::f16, shape);
    const double loss = round_matrix(source_.read(used.use.name), used.feedback, type->format,
                                     type->floats, [&](const Rounded& rows) {
                                       copy(compute(ops::Cast{DType::f16}, rows.weights),
                                            rounded.slice(rows.first, rows.weights.shape()[0]));
                                     });
    trials.push_back({used.use.name, loss, matrix.feedback ? used.moments : nullptr});
    matrix.feedback.emplace(used.feedback);
    return rounded;
  };
  const std::vector<double> damages = calibration.sweep(kGroupLengths, try_out, progress);

  for (std::size_t i = 0; i < trials.size(); ++i) {
    Candidate& matrix = matrices_.at(trials[i].name);
    matrix.damage += std::max(damages[i], 1e-7);  // Less cannot be measured.
    // A tied head's errors also go into the first layer, where every column counts alike.
    if (trials[i].moments && damages[i] > 0 && trials.front().loss > 0) {
      const double per_loss = damages[i] / trials[i].loss;
      matrix.feedback.emplace(trials[i].moments->feedback(
          kGroupLengths, std::max(damages.front(), 0.0) / trials.front().loss / per_loss));
    }
  }
  for (const auto& named : matrices_) estimate_others(named.first);

  // llama.cpp rounds a product's inputs to 8 bits, in blocks as long as the type's. The head's have
  // outliers, so in blocks of 256 that can do more harm than its weights do.
  std::map<std::int64_t, double> by_block;
  for (Choice& choice : matrices_.at(calibration.head()).choices) {
    const std::int64_t block = choice.entry.type->weights;
    if (block > 1 && !by_block.contains(block))
      by_block[block] = calibration.damage_of_byte_inputs(block);
    choice.damage += by_block[block];
  }
}

/// From a few rows.
void GgufJob::estimate_others(const std::string& name) {
  Candidate& matrix = matrices_.at(name);
  if (!matrix.feedback) return;
  std::vector<std::int32_t> rows(32);
  for (std::size_t i = 0; i < rows.size(); ++i)
    rows[i] = static_cast<std::int32_t>((i * 0x9E3779B1U >> 8) %
                                        static_cast<std::size_t>(matrix.entry().shape[0]));
  const Tensor some = compute(ops::Embedding{}, source_.read(name), Tensor::from(rows));
  const Feedback feedback = matrix.feedback->open();
  parallel_for(std::ssize(matrix.choices) - 1, 1, [&](std::int64_t begin, std::int64_t end) {
    for (Choice& choice : std::span(matrix.choices.begin() + begin, matrix.choices.begin() + end))
      choice.damage = round_matrix(some, feedback, choice.entry.type->format, DType::f16,
                                   [](const Rounded&) {});
  });
  const double per_loss = matrix.damage / std::max(matrix.choices[matrix.chosen].damage, 1e-30);
  for (Choice& choice : matrix.choices) choice.damage *= per_loss;
}

void GgufJob::spend() {
  for (auto& named : matrices_) named.second.chosen = 0;
  for (std::size_t left = budget_ - bytes();;) {
    Candidate* best = nullptr;
    std::size_t best_choice = 0;
    double best_gain = 0;
    for (auto& [name, matrix] : matrices_) {
      for (std::size_t i = matrix.chosen + 1; i < matrix.choices.size(); ++i) {
        const std::size_t more = matrix.choices[i].entry.bytes() - matrix.entry().bytes();
        const double gain = (matrix.choices[matrix.chosen].damage - matrix.choices[i].damage) /
                            static_cast<double>(more + 1);
        if (more <= left && gain > best_gain)
          std::tie(best, best_choice, best_gain) = std::tuple(&matrix, i, gain);
      }
    }
    if (best == nullptr) return;
    left -= best->choices[best_choice].entry.bytes() - best->entry().bytes();
    best->chosen = best_choice;
  }
}

void GgufJob::write(const Progress& progress) {
  GgufWriter file(out_, metadata(), entries());
  // Each member of `stored` has as many bytes for each of so many rows.
  const auto write_rows = [&](const std::string& name, std::int64_t first, std::int64_t count,
                              const MatrixInputs<Tensor>& stored) {
    const std::string in_file = io::llama_name_in_gguf(name);
    for (std::int64_t i = 0; i < count; ++i) {
      file.write(in_file, layout_.place_of(name, first + i),
                 transformed(stored, [&](const Tensor& all) {
                   return all.defined() ? reinterpret_cast<std::uint8_t*>(all.raw()) +
                                              i * static_cast<std::int64_t>(all.bytes()) / count
                                        : nullptr;
                 }));
    }
  };
  if (layout_.rope_factors.defined()) write_rows(kRopeFactors, 0, 1, {layout_.rope_factors});
  std::size_t done = 0;
  for (const auto& [name, tensor] : source_.survey()) {
    const Tensor data = source_.read(name);
    if (const auto found = matrices_.find(name); found == matrices_.end()) {
      const Tensor floats = compute(ops::Cast{DType::f32}, data);
      const Tensor placed = Tensor::empty(floats.type());
      for (std::int64_t i = 0; i < floats.size(); ++i)
        placed.data<float>()[layout_.place_of(name, i)] = floats.data<float>()[i];
      write_rows(name, 0, 1, {placed});
    } else if (const GgufType& type = *found->second.entry().type;
               type.read == nullptr || !found->second.feedback) {
      write_rows(name, 0, data.shape()[0], {compute(ops::Cast{DType::f16}, data)});
    } else {
      round_matrix(data, found->second.feedback->open(), type.format, type.floats,
                   [&, &own = name](const Rounded& rows) {
                     write_rows(own, rows.first, rows.weights.shape()[0], rows.stored);
                   });
      found->second.feedback.reset();
    }
    progress(done += static_cast<std::size_t>(data.size()),
             static_cast<std::size_t>(source_.weight_count()));
  }
  source_.check_unchanged();
  file.commit();
}

}  // namespace

void check_gguf(Source& source, const std::filesystem::path& out, const llm::GgufOptions& gguf) {
  const GgufJob job(source, out, gguf);
}

llm::QuantizeReport write_gguf(const std::filesystem::path& folder,
                               const std::filesystem::path& out,
                               const llm::QuantizeOptions& options, const llm::GgufOptions& gguf) {
  Source source(folder, options);
  GgufJob job(source, out, gguf);
  Calibration calibration(source, options.calibration);
  const auto part = [&](std::size_t first, std::size_t share) -> Progress {
    return [&, first, share](std::size_t done, std::size_t total) {
      if (options.progress) options.progress(first + share * done / total, 1000);
    };
  };
  job.measure(calibration, part(0, 850));
  job.spend();
  job.write(part(850, 150));
  return {InputFile(out).size(), source.weight_count(), calibration.compare(out)};
}

}  // namespace anybit::quantizer
