// internal/scheduler.h, internal/sampling.h, internal/text_stream.h and internal/prompt_file.h.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "convert.h"
#include "headrace/error.h"
#include "headrace/internal/prompt_file.h"
#include "headrace/internal/scheduler.h"
#include "headrace/internal/text_stream.h"
#include "text.h"

namespace headrace::binding {
namespace {

using namespace nb::literals;
using namespace internal;

std::span<const float> floats_of(const Buffer& scores) {
  if (scores.dtype() != nb::dtype<float>()) throw ArgumentError("Scores must be float32. Convert them first.");
  return {static_cast<const float*>(scores.data()), scores.size()};
}

void bind_scheduler(nb::module_& module) {
  nb::class_<Alternative>(module, "Alternative")
      .def_ro("position", &Alternative::position)
      .def_ro("token", &Alternative::token);
  nb::class_<Segment>(module, "Segment")
      .def(nb::init<RequestId, std::int64_t, std::vector<Token>, std::int64_t, bool>(), "request"_a, "start"_a,
           "tokens"_a, "logit_rows"_a, "is_prompt"_a)
      .def_ro("request", &Segment::request)
      .def_ro("start", &Segment::start)
      .def_ro("tokens", &Segment::tokens)
      .def_ro("logit_rows", &Segment::logit_rows)
      .def_ro("is_prompt", &Segment::is_prompt)
      .def_ro("alternatives", &Segment::alternatives, nb::rv_policy::copy)
      .def("__len__", &Segment::rows);
  nb::class_<DraftLimits>(module, "DraftLimits")
      .def(nb::init<std::int64_t, std::int64_t, bool>(), "logit_rows"_a, "context_tokens"_a, "can_batch"_a);
  nb::class_<PassLimits>(module, "PassLimits")
      .def(nb::init<std::int64_t, std::int64_t, std::int64_t, bool, bool, bool, bool, bool, std::int64_t>(),
           "logit_rows"_a, "prompt_rows"_a, "cache_tokens"_a, "can_split_prompts"_a = true, "can_take_back"_a = true,
           "in_waves"_a = false, "can_branch"_a = false, "can_pad"_a = true, "context_tokens"_a = 0)
      .def_rw("draft", &PassLimits::draft)
      .def_ro("prompt_rows", &PassLimits::prompt_rows)
      .def_ro("can_take_back", &PassLimits::can_take_back);
  nb::enum_<Verdict>(module, "Verdict")
      .value("next_row", Verdict::kNextRow)
      .value("next_pass", Verdict::kNextPass)
      .value("end_token", Verdict::kEndToken)
      .value("full_length", Verdict::kFullLength);
  nb::class_<Acceptance>(module, "Acceptance")
      .def_ro("verdict", &Acceptance::verdict)
      .def_ro("next_row", &Acceptance::next_row);
  nb::class_<Scheduler>(module, "Scheduler")
      .def(nb::init<>())
      .def("use_drafts", &Scheduler::use_drafts, "from_lookup"_a, "from_model"_a)
      .def("forget_draft_model", &Scheduler::forget_draft_model)
      .def_prop_ro("wants_draft_model", &Scheduler::wants_draft_model)
      .def(
          "add",
          [](Scheduler& scheduler, RequestId id, std::vector<Token> prompt, std::vector<Token> source,
             std::int64_t most_new_tokens, std::vector<Token> end_tokens) {
            scheduler.add(id, {std::move(prompt), std::move(source), most_new_tokens, std::move(end_tokens)});
          },
          "request"_a, "prompt"_a, "source"_a, "most_new_tokens"_a, "end_tokens"_a)
      .def("remove", &Scheduler::remove, "request"_a)
      .def("clear", &Scheduler::clear)
      .def_prop_ro("waiting", &Scheduler::waiting)
      .def_prop_ro("running", &Scheduler::running)
      .def("admit", &Scheduler::admit, "limits"_a, "resume"_a)
      .def("plan_draft_step", &Scheduler::plan_draft_step)
      .def(
          "note_draft_step",
          [](Scheduler& scheduler, const std::vector<std::vector<Choice>>& guesses, std::optional<double> seconds) {
            scheduler.note_draft_step(guesses, seconds);
          },
          "guesses"_a, "seconds"_a.none())
      .def("plan_pass", &Scheduler::plan_pass)
      .def("accept", &Scheduler::accept, "request"_a, "token"_a)
      .def("end_round", &Scheduler::end_round, "pass_seconds"_a.none());
}

}  // namespace

void bind_generation(nb::module_& module) {
  const nb::class_<Choice> opaque(module, "Choice");
  bind_scheduler(module);
  module.def(
      "noise_key", [](std::uint64_t seed, const std::vector<Token>& prompt) { return noise_key(seed, prompt); },
      "seed"_a, "prompt"_a);
  module.def(
      "choose_token",
      [](const Buffer& scores, std::optional<std::uint64_t> key, std::int64_t position) {
        return choose_token(floats_of(scores), key, position);
      },
      "scores"_a, "key"_a.none(), "position"_a);
  module.def(
      "guess_tokens",
      [](const Buffer& scores, std::optional<std::uint64_t> key, std::int64_t position) {
        return guess_tokens(floats_of(scores), key, position);
      },
      "scores"_a, "key"_a.none(), "position"_a);

  nb::class_<TextStream>(module, "TextStream")
      .def(nb::init<std::vector<std::string>>(), "stops"_a)
      .def("update", &TextStream::update, "text"_a, "is_whole"_a)
      .def_prop_ro("has_stopped", &TextStream::has_stopped)
      .def_prop_ro("text", &TextStream::text);

  nb::class_<PromptLine>(module, "PromptLine")
      .def_ro("number", &PromptLine::number)
      .def_ro("prompt", &PromptLine::prompt)
      .def_ro("object_with_id", &PromptLine::object_with_id)
      .def_ro("problem", &PromptLine::problem);
  module.def(
      "parse_prompt_file",
      [](const nb::bytes& contents, const Text& name) {
        return parse_prompt_file({contents.c_str(), contents.size()}, name);
      },
      "contents"_a, "name"_a);
}

}  // namespace headrace::binding
