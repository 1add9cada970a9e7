// The settings of the encoders.
#include "io/gguf/families/settings.hpp"

namespace anybit::io {
namespace {

/// The converter makes a vector of a matrix with one row.
void restore_single_rows(GgufConfig& c) {
  for (const char* matrix : {"token_type_embeddings.weight", "classifier.weight"}) {
    for_each_tensor(c.tensors(), matrix, [](GgufPlace& place) {
      place.shape = {place.shape.rows(), place.shape.columns()};
    });
  }
}

}  // namespace

/// XLM-RoBERTa's files say bert too, and lack the positions before its first.
void configure_bert(GgufConfig& c) {
  c.set("layer_norm_eps", c.key("attention.layer_norm_epsilon").number());
  restore_single_rows(c);
  c.set("type_vocab_size", c.rows_of("bert.embeddings.token_type_embeddings.weight", 1));
  if (!c.has_tensor("classifier.weight")) return;
  c.expect("classifier.pooling_type", 2);  // The first token's row.
  if (const Json activation = c.key("classifier.activation"))
    activation.refuse_unless_one_of({"tanh"});
  c.set("architectures", R"(["BertForSequenceClassification"])")
      .set("num_labels", c.rows_of("classifier.weight", 1));
}

void configure_modern_bert(GgufConfig& c) {
  restore_single_rows(c);
  c.set("norm_eps", c.norm_eps()).set("norm_bias", c.has_tensor("model.final_norm.bias"));
  c.set("attention_bias", c.has_tensor_ending("attn.Wo.bias"))
      .set("mlp_bias", c.has_tensor_ending("mlp.Wo.bias"));
  c.copy("hidden_activation", c.key("hidden_activation"));
  c.set("local_attention", c.size("attention.sliding_window"));
  if (c.key("attention.sliding_window_pattern").items().size() > 1) {
    c.read_sliding_layers(0);
  } else {
    c.set("global_attn_every_n_layers", c.size("attention.sliding_window_pattern", 3));
  }
  c.read_rope_of_windows();
  if (!c.has_tensor("classifier.weight")) return;
  c.set("architectures", R"(["ModernBertForSequenceClassification"])")
      .set("num_labels", c.rows_of("classifier.weight", 1));
  c.set("classifier_pooling",
        c.key("classifier.pooling_type").integer(1, 2, 1) == 1 ? R"("mean")" : R"("cls")");
  c.set("classifier_bias", c.has_tensor("head.dense.bias"))
      .copy("classifier_activation", c.key("classifier.activation"));
}

void configure_nomic_bert(GgufConfig& c) {
  restore_single_rows(c);
  c.set("layer_norm_eps", c.norm_eps())
      .set("type_vocab_size", c.rows_of("model.embeddings.token_type_embeddings.weight", 1));
}

}  // namespace anybit::io
