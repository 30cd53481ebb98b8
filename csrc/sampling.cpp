// Passes Python's SamplingRows to the sampling kernel, and its results back.
#include <nanobind/stl/map.h>

#include <algorithm>
#include <numeric>

#include "bindings.h"

namespace outlast {
namespace {

// Reads a backends.protocol.SamplingRow into its C++ twin, and owns the memory that the twin points to.
class SamplingBuffers {
 public:
  SamplingRow read(nb::handle source, int vocab) {
    const nb::object settings = source.attr("settings");
    const auto number = [&](const char* name) { return nb::cast<double>(settings.attr(name)); };
    const int top_count = std::min(nb::cast<std::optional<int>>(source.attr("logprobs")).value_or(-1), vocab);
    top_ids_.resize(std::max(top_count, 0));
    top_logprobs_.resize(top_ids_.size());
    allowed_ = nb::cast<std::vector<int32_t>>(settings.attr("allowed_token_ids"));
    banned_ = nb::cast<std::vector<int32_t>>(source.attr("banned_token_ids"));
    for (auto [token, bias] : nb::cast<std::map<int32_t, float>>(settings.attr("logit_bias"))) {
      biased_.push_back(token);
      biases_.push_back(bias);
    }
    SamplingRow row{};
    row.temperature = number("temperature");
    row.top_p = number("top_p");
    row.min_p = number("min_p");
    row.top_k = nb::cast<int>(settings.attr("top_k"));
    row.uniform = nb::cast<double>(source.attr("uniform"));
    row.repetition_penalty = number("repetition_penalty");
    row.frequency_penalty = number("frequency_penalty");
    row.presence_penalty = number("presence_penalty");
    if (row.repetition_penalty != 1 || row.frequency_penalty != 0 || row.presence_penalty != 0) {
      history_ = nb::cast<Indices>(source.attr("history"));
      row.history = {history_.data(), int(history_.size())};
      row.prompt_length = nb::cast<int>(source.attr("prompt_length"));
    }
    row.allowed = ids(allowed_);
    row.banned = ids(banned_);
    row.biased = ids(biased_);
    row.biases = biases_.data();
    if (const nb::object mask = source.attr("mask"); !mask.is_none())  // the Python object keeps it alive
      row.mask = static_cast<const uint8_t*>(nb::cast<nb::bytes>(mask).data());
    row.token = nb::cast<std::optional<int32_t>>(source.attr("given_token_id")).value_or(-1);
    row.scores_adjusted = nb::cast<bool>(settings.attr("scores_adjusted"));
    row.top_count = top_count;
    row.top_ids = top_ids_.data();
    row.top_logprobs = top_logprobs_.data();
    return row;
  }

  // (token, None) or (token, (logprob, rank, top ids, their logprobs)), the best first.
  nb::tuple result(const SamplingRow& row) const {
    if (row.token < 0 || row.top_count < 0) return nb::make_tuple(row.token, nb::none());
    std::vector<size_t> order(top_ids_.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](size_t a, size_t b) { return top_logprobs_[a] > top_logprobs_[b]; });
    nb::list top_ids, top_logprobs;
    for (size_t index : order) {
      top_ids.append(top_ids_[index]);
      top_logprobs.append(top_logprobs_[index]);
    }
    return nb::make_tuple(row.token, nb::make_tuple(row.logprob, row.rank, top_ids, top_logprobs));
  }

 private:
  static TokenIds ids(const std::vector<int32_t>& list) { return {list.data(), int(list.size())}; }

  Indices history_;
  std::vector<int32_t> allowed_, banned_, biased_, top_ids_;
  std::vector<float> biases_, top_logprobs_;
};

}  // namespace

nb::list sample(Device& device, In logits, nb::list sources) {
  std::vector<SamplingBuffers> buffers(sources.size());
  std::vector<SamplingRow> rows;
  for (size_t i = 0; i < buffers.size(); i++) rows.push_back(buffers[i].read(sources[i], width(logits)));
  {
    nb::gil_scoped_release released;
    device.clock.time(Work::kSampling, [&] {
      device.kernels.sample(device.pool, int(rows.size()), width(logits), logits.data(), rows.data());
    });
  }
  nb::list results;
  for (size_t i = 0; i < rows.size(); i++) results.append(buffers[i].result(rows[i]));
  return results;
}

}  // namespace outlast
