#include "server/coordinator/meetings.h"

#include <algorithm>
#include <set>

#include "core/status.h"
#include "core/text.h"
#include "server/coordinator/commit.h"
#include "server/coordinator/contributions.h"
#include "server/coordinator/growing.h"

namespace paramd::server {
namespace {

using Meet = v1::TrainerMessage::Meet;
using Met = v1::CoordinatorMessage::Met;

// Returns the lowest rank that has come for that purpose, or null.
const Meet* FirstFor(const Attempt& attempt, Meet::Purpose purpose) {
  for (const auto& [rank, arrival] : attempt.arrivals) {
    if (arrival.meet.purpose() == purpose && arrival.meet.answers() == 0) return &arrival.meet;
  }
  return nullptr;
}

bool AllArePresent(const Job& job) {
  return job.attempt.finished.size() + job.attempt.arrivals.size() == job.world_size;
}

// Replies to the ranks that have come for that purpose, and to those that only answer a Summons.
void Adjourn(Job& job, Meet::Purpose purpose) {
  job.attempt.summons = 0;
  if (purpose == Meet::WRITE) {
    job.attempt.is_lent = std::ranges::any_of(
        job.attempt.arrivals, [](const auto& entry) { return entry.second.meet.lends(); });
  }
  std::erase_if(job.attempt.arrivals, [&](const auto& entry) {
    const Attempt::Arrival& arrival = entry.second;
    if (arrival.meet.answers() == 0 ? arrival.meet.purpose() != purpose : job.attempt.is_lent) {
      return false;
    }
    job.Reply(arrival.request, absl::OkStatus());
    return true;
  });
}

std::string DescribeDeed(const Attempt& attempt, std::uint32_t rank) {
  const auto found = attempt.arrivals.find(rank);
  if (found == attempt.arrivals.end() || found->second.meet.purpose() == Meet::UPDATE) {
    return absl::StrCat("rank ", rank, " takes the step");
  }
  return absl::StrCat("rank ", rank,
                      found->second.meet.purpose() == Meet::GROW
                          ? " begins to train more parameters"
                          : " adds to gradients that have been read or changed through .grad");
}

// All ranks must be present.
absl::Status CheckSamePurpose(const Job& job) {
  const Attempt& attempt = job.attempt;
  const auto& [first_rank, first] = *attempt.arrivals.begin();
  for (std::uint32_t rank = 0; rank < job.world_size; ++rank) {
    const auto found = attempt.arrivals.find(rank);
    if (found != attempt.arrivals.end() && found->second.meet.purpose() == first.meet.purpose()) {
      continue;
    }
    if (attempt.had_answer) return Aborted(".grad was read before all ranks had their gradients");
    return FailedPrecondition("the trainers disagree: ", DescribeDeed(attempt, first_rank),
                              ", but ", DescribeDeed(attempt, rank),
                              ". One rank alone may only read .grad, after the step's last "
                              "backward pass; do anything else on every rank");
  }
  return absl::OkStatus();
}

// Serves the ranks that have come for one purpose. Its tasks end early if the attempt becomes void.
class Meeting {
 public:
  explicit Meeting(Job& job) : job_(job), attempt_(job.view.stamp().attempt()) {}

  Task Run(Meet::Purpose purpose) {
    if (is_over()) co_return absl::OkStatus();
    Task serve = Serve(purpose);
    const absl::Status status = co_await serve;
    if (is_over()) co_return absl::OkStatus();
    job_.attempt.is_meeting = false;
    if (status.ok()) {
      Adjourn(job_, purpose);
      if (job_.attempt.finished.empty() && job_.attempt.arrivals.empty()) {
        job_.attempt.waiting_since.reset();
      }
    } else {
      job_.Void(status);
    }
    co_return absl::OkStatus();
  }

 private:
  bool is_over() const {
    return job_.view.stamp().attempt() != attempt_ || !job_.attempt.is_meeting;
  }

  Task Serve(Meet::Purpose purpose) {
    if (purpose == Meet::WRITE) co_return co_await CommitDrafts(job_);
    if (purpose == Meet::GROW) co_return co_await Grow(job_);
    if (purpose != Meet::READ || !job_.attempt.closed) CO_RETURN_IF_ERROR(co_await Settle(purpose));
    while (!is_over() && purpose != Meet::SCATTER && FirstFor(job_.attempt, purpose) != nullptr) {
      CO_RETURN_IF_ERROR(co_await AnswerFirstQuery(purpose));
    }
    co_return absl::OkStatus();
  }

  Task Settle(Meet::Purpose purpose) {
    const Contributions contributions = ContributionsTo(job_.attempt);
    const bool reopens = purpose == Meet::SCATTER;
    v1::Command command = job_.NewCommand();
    command.mutable_settle()->set_reopens(reopens);
    v1::Command::Seal& sums = *command.mutable_settle()->mutable_sums();
    if (reopens) CO_RETURN_IF_ERROR(CheckSameEdits(job_, contributions));
    sums = SealFor(contributions, reopens ? contributions.at(0)->edits() : GradientEdits());
    if (purpose != Meet::UPDATE) sums.clear_drafts();
    job_.attempt.closed.reset();
    if (!reopens) {
      Met& closed = job_.attempt.closed.emplace();
      closed.set_items(ItemsOf(contributions));
      *closed.mutable_tensors() = sums.tensors();
    }
    Task settle = AskPrimariesToCheck(job_, std::move(command));
    co_return co_await settle;
  }

  // Ranks nearly always ask the same, so all that have are answered together.
  Task AnswerFirstQuery(Meet::Purpose purpose) {
    v1::Command command = job_.NewCommand();
    const v1::NormQuery& query = *command.mutable_measure() =
        FirstFor(job_.attempt, purpose)->norms();
    Answers answers;
    Task measure = job_.cluster.Ask(
        job_.name, query.of().empty() ? Orders() : job_.copies.ToPrimaries(command), &answers);
    CO_RETURN_IF_ERROR(co_await measure);
    if (is_over()) co_return absl::OkStatus();
    v1::CoordinatorMessage message;
    Met& met = *message.mutable_met() = job_.attempt.closed.value_or(Met());
    const kernels::VectorNorm norm{query.order()};
    for (int place = 0; place < query.of_size(); ++place) {
      double partial = norm.OfNothing();
      for (const auto& answer : answers) {
        if (place < answer.partial_norms_size()) {
          partial = norm.Combine(partial, answer.partial_norms(place));
        }
      }
      const bool has_one = std::ranges::binary_search(met.tensors(), query.of(place).tensor());
      met.add_norms(has_one ? norm.Finish(partial) : 0);
    }
    if (purpose == Meet::UPDATE) *met.mutable_state_bytes() = job_.state.state_bytes();
    const std::string asked = query.SerializeAsString();
    std::erase_if(job_.attempt.arrivals, [&](const auto& entry) {
      const Meet& meet = entry.second.meet;
      if (meet.purpose() != purpose || meet.answers() != 0 ||
          meet.norms().SerializeAsString() != asked) {
        return false;
      }
      met.clear_accepted_offers();
      for (const TensorId tensor : meet.offers()) {
        if (offered_.insert(tensor).second) met.add_accepted_offers(tensor);
      }
      job_.Reply(entry.second.request, message);
      return true;
    });
    co_return absl::OkStatus();
  }

  Job& job_;
  const std::uint64_t attempt_;
  std::set<TensorId> offered_;
};

Task RunMeeting(Meeting meeting, Meet::Purpose purpose) { co_return co_await meeting.Run(purpose); }

bool Convene(Job& job, Meet::Purpose purpose) {
  job.attempt.is_meeting = true;
  job.operations.Enqueue(
      {purpose == Meet::GROW ? "growing" : "stepping", RunMeeting(Meeting(job), purpose)});
  return true;
}

void Summon(Job& job, const Meet& waiting) {
  if (job.attempt.summons != 0) return;
  v1::CoordinatorMessage message;
  v1::CoordinatorMessage::Summons& summons = *message.mutable_summons();
  summons.set_number(job.attempt.summons = job.cluster.NewIds(1));
  summons.set_attempt(job.view.stamp().attempt());
  summons.set_purpose(waiting.purpose());
  summons.set_gradients(waiting.gradients());
  for (const auto& [rank, peer] : job.claims) {
    if (!job.attempt.IsPresent(rank)) job.cluster.effects().SendToTrainer(peer, message);
  }
}

}  // namespace

absl::Status Arrive(Job& job, const Request& request, std::uint32_t rank, const Meet& meet) {
  RETURN_IF_ERROR(job.CheckUsable());
  RETURN_IF_ERROR(job.CheckQueueRoom());
  Attempt& attempt = job.attempt;
  if (meet.so_far().attempt() != job.view.stamp().attempt()) return Aborted(job.view.void_reason());
  if (!Meet::Purpose_IsValid(meet.purpose())) return InvalidArgument("the purpose is unknown");
  if (meet.answers() != 0 && (meet.answers() != attempt.summons || attempt.IsPresent(rank))) {
    job.Reply(request, absl::OkStatus());
    return absl::OkStatus();
  }
  if (attempt.finished.contains(rank)) return FailedPrecondition("the slot is finished");
  RETURN_IF_ERROR(ValidateContribution(job, meet.so_far()));
  RETURN_IF_ERROR(ValidateEdits(job.spec, meet.norms().of()));
  Withdraw(job, rank);
  attempt.arrivals[rank] = {meet, request};
  attempt.had_answer |= meet.answers() != 0 && meet.purpose() == Meet::READ;
  if (!attempt.waiting_since) attempt.waiting_since = job.cluster.now();
  return absl::OkStatus();
}

void Withdraw(Job& job, std::uint32_t rank) {
  if (const auto earlier = job.attempt.arrivals.extract(rank)) {
    job.Reply(earlier.mapped().request, absl::CancelledError("the rank has gone on"));
  }
}

bool TendMeetings(Job& job) {
  const Attempt& attempt = job.attempt;
  if (attempt.arrivals.empty() || attempt.is_meeting) return false;
  const Meet* const reader = attempt.is_lent ? nullptr : FirstFor(attempt, Meet::READ);
  if (reader != nullptr && (attempt.closed || AllArePresent(job))) return Convene(job, Meet::READ);
  if (const Meet* const writer = FirstFor(attempt, Meet::WRITE)) {
    const auto is_present = [&](const auto& claim) { return attempt.IsPresent(claim.first); };
    if (std::ranges::all_of(job.claims, is_present)) return Convene(job, Meet::WRITE);
    Summon(job, *writer);
    return false;
  }
  if (reader != nullptr) {
    if (reader->gradients() > 0) Summon(job, *reader);
    return false;
  }
  if (!AllArePresent(job)) return false;
  if (const absl::Status same = CheckSamePurpose(job); !same.ok()) {
    job.Void(same);
    return true;
  }
  return Convene(job, attempt.arrivals.begin()->second.meet.purpose());
}

}  // namespace paramd::server
