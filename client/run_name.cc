#include "client/run_name.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::client {
namespace {

constexpr std::size_t kRunSuffixDigits = 8;

bool IsTrainedJobOf(const v1::JobStatus& job, const std::string& run) {
  absl::string_view suffix = job.name();
  if (!absl::ConsumePrefix(&suffix, run + "-")) return false;
  const absl::string_view digits = suffix.substr(0, suffix.find('-'));
  if (digits.size() != kRunSuffixDigits || !std::ranges::all_of(digits, absl::ascii_isxdigit)) {
    return false;
  }
  if (job.tensors() > 0) return job.trainable_elements() > 0;
  // The tensors of a job are unknown until it has been loaded, so its name has to decide.
  return !absl::StrContains(suffix, "-reading-") && !absl::EndsWith(suffix, "-ref");
}

}  // namespace

std::vector<std::string> JobsCalled(const v1::ClusterStatus& cluster, const std::string& name) {
  std::vector<std::string> found;
  for (const v1::JobStatus& job : cluster.jobs()) {
    if (job.name() == name) return {name};
    if (IsTrainedJobOf(job, name)) found.push_back(job.name());
  }
  return found;
}

absl::StatusOr<std::string> JobToRead(const v1::ClusterStatus& cluster, const JobOptions& options) {
  std::vector<std::string> found = JobsCalled(cluster, options.name);
  if (found.empty() || found[0] == options.name) return options.name;
  const std::string run = Quoted(options.name);
  if (found.size() > 1) {
    for (std::string& name : found) name = Quoted(name);
    return FailedPrecondition(
        "run ", run, " has several jobs; give one of these names: ", absl::StrJoin(found, ", "));
  }
  if (!options.resume) {
    return AlreadyExists(run, " is the name of the run that trains job ", Quoted(found[0]),
                         "; pass resume=True to read that job, or choose another name");
  }
  if (options.patience.notice) {
    options.patience.notice(absl::StrCat("reading job ", Quoted(found[0]), " of run ", run));
  }
  return found[0];
}

}  // namespace paramd::client
