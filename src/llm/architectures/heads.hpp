// Drafting heads. A head's graph takes an embedding and the features of the token before, and gives
// what its logits are made of, and its own features; see `kFeatures`.
//
// A multi-token prediction (MTP) layer is one more layer of its model. So the model's own function
// builds it, with `ModelBuilder::target` set, and `Decoder` then makes only that layer.
#pragma once

#include "llm/architectures/decoder.hpp"

namespace anybit::llm {

/// Whether its config is of an assistant or an EAGLE-3 head.
bool is_whole_head(const io::Json& config);
/// Whether it is such a head or the GGUF file of an MTP layer, and so no model.
bool is_only_head(const io::Checkpoint& checkpoint);
/// Throws InvalidArgument for those.
void refuse_if_head(const io::Checkpoint& checkpoint);
/// Whether it has an MTP layer, and is of an architecture whose such layer is supported.
bool has_mtp_layer(const io::Checkpoint& checkpoint);
/// The head that the builder's checkpoint is or has, for the model `b.target`, which has been
/// built.
void build_head(ModelBuilder& b);

/// Says that the features are these values of the model, side by side. Gives their width.
std::int64_t read_from_target(ModelBuilder& b, std::vector<ValueId> values);
/// Throws InvalidArgument, which says that the head is for another model.
[[noreturn]] void refuse_model(const ModelBuilder& b, const std::string& why);
/// Refuses the model unless it has the same size as the head is made for.
void expect_alike(const ModelBuilder& b, std::string_view what, std::int64_t own,
                  std::int64_t theirs);
/// The features, for an MTP layer whose residual stream is so wide. It also finds the layer's
/// names.
ValueId mtp_features(Decoder& d, std::int64_t width);
/// Ends the graph. Without a table of its own, the head has the model's.
void finish_head(ModelBuilder& b, ValueId states, ValueId features,
                 const Embedding* output_head = nullptr, const Embedding* embedding = nullptr);

}  // namespace anybit::llm
