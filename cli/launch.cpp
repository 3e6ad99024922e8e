// `headrace launch`: runs a script once for each rank. It takes the flags of torchrun, accelerate and deepspeed.
#include "headrace/launch.h"

#include <fmt/format.h>

#include <filesystem>
#include <fstream>
#include <memory>

#include "commands.h"
#include "headrace/error.h"
#include "headrace/text.h"
#include "interpreter.h"

namespace headrace::cli {
namespace {

struct LaunchArguments {
  Job job;
  int total_ranks = 0;
  double grace_seconds = 5;
  bool as_module = false;
  bool no_python = false;
  bool local_rank_argument = false;
  std::map<std::string, std::string> environment;
};

bool is_compiled_program(const std::string& path) {
  std::error_code ignored;
  std::string start(4, '\0');
  return std::filesystem::is_regular_file(path, ignored) &&
         std::ifstream(path, std::ios::binary).read(start.data(), 4) && start == "\177ELF";
}

std::vector<std::string> command_for(const LaunchArguments& arguments, std::vector<std::string> words) {
  if (!words.empty() && words.front() == "--") words.erase(words.begin());
  if (words.empty()) throw ArgumentError("There is nothing to launch. Name a script after the options.");
  if (words.front().starts_with('-')) {
    throw ArgumentError(
        fmt::format("{} is not an option of launch. See 'headrace launch --help'.", in_quotes(words.front())));
  }
  if (arguments.no_python) return words;
  if (!arguments.as_module && is_compiled_program(words.front())) {
    words.front() = std::filesystem::absolute(words.front()).string();
    return words;
  }
  std::error_code ignored;
  if (!arguments.as_module && !std::filesystem::exists(words.front(), ignored)) {
    throw ArgumentError(fmt::format("The script {} does not exist. Check the path.", in_quotes(words.front())));
  }
  if (arguments.as_module) words.insert(words.begin(), "-m");
  words.insert(words.begin(), {find_interpreter(), "-u"});
  return words;
}

void launch(LaunchArguments& arguments, const std::vector<std::string>& words) {
  Job& job = arguments.job;
  if (arguments.total_ranks % job.machines != 0) {
    throw ArgumentError(fmt::format("{} processes cannot be shared evenly among {} machines. Use a multiple.",
                                    arguments.total_ranks, job.machines));
  }
  if (arguments.total_ranks > 0) job.ranks_per_machine = arguments.total_ranks / job.machines;
  std::vector<RankProcess> ranks = plan_ranks(job, command_for(arguments, words));
  for (RankProcess& rank : ranks) {
    rank.environment.insert(arguments.environment.begin(), arguments.environment.end());
    if (arguments.local_rank_argument) rank.command.push_back("--local_rank=" + rank.environment["LOCAL_RANK"]);
  }
  const JobOutcome outcome =
      supervise(ranks, std::chrono::milliseconds(static_cast<int>(1000 * arguments.grace_seconds)));
  if (outcome.status != 0) fmt::print(stderr, "headrace: {}\n", outcome.report);
  std::exit(outcome.status);
}

// Each name is also taken with underscores for its dashes.
std::string both_spellings(const std::string& names) {
  std::string all = names;
  for (const std::string& name : CLI::detail::split(names, ',')) {
    std::string other = name;
    std::replace(other.begin() + 2, other.end(), '-', '_');
    if (other != name) all += "," + other;
  }
  return all;
}

}  // namespace

void add_launch(CLI::App& app) {
  CLI::App& command = *app.add_subcommand("launch", "Run a training script once for each rank");
  leave_rest_of_words(command, "SCRIPT")->footer("Underscores may stand for dashes.");
  const auto arguments = std::make_shared<LaunchArguments>();
  Job& job = arguments->job;
  // The other launchers' names for an option are taken too, and not shown.
  const auto option = [&](const std::string& name, const std::string& others, auto& value, const std::string& type,
                          const std::string& help) {
    const std::string hidden = both_spellings(others.empty() ? name : name + "," + others).substr(name.size());
    if (!hidden.empty()) command.add_option(hidden.substr(1), value)->group("");
    command.add_option(name, value, help)->type_name(type);
  };
  option("--num-processes", "", arguments->total_ranks, "N", "Ranks in all (default: one on each machine)");
  option("--nproc-per-node", "--num-gpus", job.ranks_per_machine, "N", "Ranks on each machine");
  option("--num-machines", "--nnodes,--num-nodes", job.machines, "N", "Machines, each of which runs this command");
  option("--machine-rank", "--node-rank", job.machine_rank, "N", "Which of them this is, from 0");
  option("--main-process-ip", "--master-addr", job.main_address, "HOST", "Machine 0's address (default: loopback)");
  option("--main-process-port", "--master-port", job.main_port, "PORT",
         "Its port (default: a free one, or 29500 for several)");
  command.add_option("--grace", arguments->grace_seconds, "From asking ranks to stop until killing them (default: 5)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 86400.0).description(""));
  const auto exported = [&](const std::string& names, const std::string& variable, const std::string& help) {
    const auto set = [arguments, variable](const std::string& value) { arguments->environment[variable] = value; };
    return command.add_option_function<std::string>(both_spellings(names), set, help);
  };
  exported("--timeout", "HEADRACE_TIMEOUT", "How long a rank waits for another (default: 1800)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.001, 1e7).description(""));
  command.add_flag("-m,--module", arguments->as_module, "SCRIPT is a module, as for python -m");
  command.add_flag("--no-python,--no_python", arguments->no_python, "SCRIPT is a program, as a compiled one is anyway");
  command.add_flag("--pass-local-rank", arguments->local_rank_argument, "Append --local_rank=N, as deepspeed does");

  exported("--mixed-precision", "ACCELERATE_MIXED_PRECISION", "")->group("");
  exported("--dynamo-backend", "ACCELERATE_DYNAMO_BACKEND", "")
      ->transform([](std::string name) {
        std::transform(name.begin(), name.end(), name.begin(), [](unsigned char c) { return std::toupper(c); });
        return name;
      })
      ->group("");
  exported("--deepspeed-config-file", "ACCELERATE_DEEPSPEED_CONFIG_FILE", "")->group("");
  exported("--zero-stage", "ACCELERATE_DEEPSPEED_ZERO_STAGE", "")->group("");
  exported("--gpu-ids", "CUDA_VISIBLE_DEVICES", "")->group("");
  for (const auto& [name, variable] :
       {std::pair("--cpu", "ACCELERATE_USE_CPU"), {"--use-deepspeed", "ACCELERATE_USE_DEEPSPEED"}}) {
    const auto set = [arguments, name = std::string(variable)] { arguments->environment[name] = "true"; };
    command.add_flag_callback(both_spellings(name), set)->group("");
  }
  // These ask for what happens anyway.
  command.add_flag(both_spellings("--standalone,--multi-gpu,--no-local-rank"))->group("");
  const auto refuse = [](const std::string&) {
    throw ArgumentError(
        "launch reads no configuration or host file. Run it on each machine, with --num-machines, "
        "--machine-rank and --main-process-ip.");
  };
  command
      .add_option_function<std::string>(both_spellings("--config-file,--hostfile,--include,--rdzv-endpoint"), refuse)
      ->group("");
  command.callback([arguments, &command] {
    const bool counted = command.count("--num-processes") + command.count("--num_processes") > 0;
    if (arguments->job.machines < 1 || (counted && arguments->total_ranks < 1)) {
      throw ArgumentError("A job needs at least one machine and one process. Use numbers from 1 up.");
    }
    launch(*arguments, command.remaining());
  });
}

}  // namespace headrace::cli
