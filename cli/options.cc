#include "cli/options.h"

#include <cmath>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "core/limits.h"
#include "core/size_option.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

// `listing` is how help and errors name the `choices`.
template <typename Value, typename Target>
void AddChoice(CLI::App& app, const std::string& name, Target& target,
               const std::map<std::string, Value>& choices, const std::string& listing,
               const std::string& fallback) {
  const auto choose = [=, &target](const std::string& word) {
    if (!choices.contains(word)) {
      throw CLI::ValidationError(name + " is " + listing + ", not " + Quoted(word));
    }
    target = choices.at(word);
  };
  app.add_option_function<std::string>(name, choose, listing + " (default: " + fallback + ")")
      ->type_name("NAME");
}

// Accepts counts such as "7B", "1.5b", "135M" or "7e9".
std::uint64_t ParseParameters(const std::string& text) {
  const std::map<char, double> factors = {{'K', 1e3}, {'M', 1e6}, {'B', 1e9}, {'T', 1e12}};
  const auto suffix = factors.find(text.empty() ? ' ' : absl::ascii_toupper(text.back()));
  const bool has_suffix = suffix != factors.end();
  double count = 0;
  const bool parsed = absl::SimpleAtod(text.substr(0, text.size() - (has_suffix ? 1 : 0)), &count);
  if (has_suffix) count *= suffix->second;
  if (!parsed || !(count >= 1 && count <= kMaxJobElements)) {
    throw CLI::ValidationError("--parameters is a count up to 17T, such as 7B, not " +
                               Quoted(text));
  }
  return std::llround(count);
}

CLI::Option* AddRate(CLI::App& app, const std::string& name, double& rate,
                     const std::string& description) {
  const auto set = [&rate, name](double value) {
    if (!(value >= 1e-6 && value <= 1e6)) {
      throw CLI::ValidationError(name + " must be from 0.000001 to 1000000");
    }
    rate = value;
  };
  return app.add_option_function<double>(name, set, description)->type_name("X");
}

CLI::Option* AddCount(CLI::App& app, const std::string& name, std::uint32_t& count,
                      std::uint32_t most, const std::string& description) {
  return app.add_option(name, count, description)
      ->check(CLI::Range(1U, most).description(""))
      ->type_name("N");
}

void AddTrainingOptions(CLI::App& app, Training& training) {
  CLI::Option* tokens = AddCount(app, "--tokens", training.tokens, 1U << 30,
                                 "In one micro-batch; with it, the step time is estimated");
  CLI::Option* link = AddRate(app, "--link-gbps", training.link_gbps,
                              "The gigabits a second, each way, of each host");
  CLI::Option* speed = AddRate(app, "--tflops", training.tflops, "What one trainer sustains");
  tokens->needs(link, speed);
  CLI::Option* hosts = AddCount(app, "--hosts", training.hosts, kMaxShards,
                                "How many the trainers and the shards share (default: one each)");
  for (CLI::Option* option :
       {link, speed, hosts,
        AddCount(app, "--trainers", training.trainers, kMaxSlots, "How many (default: 1)"),
        AddCount(app, "--micro-batches", training.micro_batches, 1U << 16,
                 "Of each trainer in a step (default: 1)"),
        AddSize(app, "--cache", training.cache_bytes,
                "Each trainer's cache_bytes (default: as in attach)"),
        app.add_flag("--colocated", training.colocated,
                     "Each trainer shares a host and its link with one shard")
            ->excludes(hosts)}) {
    option->needs(tokens);
  }
}

}  // namespace

void AddDType(CLI::App& app, std::optional<v1::DType>& dtype) {
  AddChoice<v1::DType>(app, "--dtype", dtype,
                       {{"float32", v1::F32},
                        {"fp32", v1::F32},
                        {"bfloat16", v1::BF16},
                        {"bf16", v1::BF16},
                        {"float16", v1::F16},
                        {"fp16", v1::F16}},
                       "float32, bfloat16 or float16", "each weight's own");
}

void AddPlanOptions(CLI::App& app, std::string& model, PlanOptions& options) {
  CLI::Option* files =
      app.add_option("MODEL", model, "A folder of safetensors, or one such file")->type_name("");
  app.add_option_function<std::string>(
         "--parameters",
         [&options](const std::string& text) { options.parameters = ParseParameters(text); },
         "Instead of MODEL, a size such as 7B, by default in bfloat16")
      ->excludes(files)
      ->type_name("COUNT");
  AddDType(app, options.dtype);
  AddChoice<v1::Optimizer>(app, "--optimizer", options.optimizer,
                           {{"adamw", v1::ADAM},
                            {"adam", v1::ADAM},
                            {"lion", v1::LION},
                            {"adagrad", v1::ADAGRAD},
                            {"sgd", v1::SGD},
                            {"sgd-momentum", v1::SGD_MOMENTUM},
                            {"none", v1::NO_OPTIMIZER}},
                           "adamw, adam, lion, adagrad, sgd, sgd-momentum or none", "adamw");
  AddCount(app, "--shards", options.shards, kMaxShards, "How many shards (default: 1)");
  app.add_flag("--offload-weights", options.offload_weights, "Keep the weights in host memory");
  app.add_flag("--offload-optimizer", options.offload_optimizer,
               "Keep the optimizer's state in host memory");
  AddSize(app, "--gpu-memory-limit", options.gpu_memory_limit_bytes,
          "Each shard's (default: none, or no GPU if --memory-limit is given)");
  AddSize(app, "--memory-limit", options.memory_limit_bytes,
          "Each shard's host memory (default: none)");
  AddTrainingOptions(app, options.training);
}

}  // namespace paramd::cli
