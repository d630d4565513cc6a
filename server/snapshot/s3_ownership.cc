// The object "owner" holds the owner's name, and a line that the owner changes as a sign of life.
// Every write of it is conditional, so only one of an owner and its successors can win.
#include "server/snapshot/s3_ownership.h"

#include <atomic>
#include <chrono>
#include <thread>
#include <utility>

#include "core/limits.h"
#include "core/periodic.h"
#include "core/s3/objects.h"
#include "core/status.h"
#include "core/text.h"

namespace paramd::snapshot {
namespace {

// Each sign of life is a request that S3 charges for, so these are longer than in a file system.
constexpr std::chrono::milliseconds kBetweenSignsOfLife(2000);
constexpr std::chrono::milliseconds kLongestSilence(10'000);
constexpr std::chrono::milliseconds kBetweenLooks(500);
constexpr const char* kOwnerObject = "owner";
constexpr const char* kNobody = "none";

struct Claim {
  std::string owner;
  std::string etag;  // It is empty if there is no object.
};

absl::StatusOr<Claim> ReadClaim(const std::filesystem::path& root, s3::Retry retry) {
  const absl::StatusOr<s3::Object> object = s3::Get(root / kOwnerObject, kKiB, retry);
  if (absl::IsNotFound(object.status())) return Claim{.owner = kNobody};
  RETURN_IF_ERROR(object.status());
  return Claim{object->content.substr(0, object->content.find('\n')), object->etag};
}

absl::Status ReplaceClaim(const std::filesystem::path& root, const Claim& seen,
                          const std::string& owner, s3::Retry retry) {
  return s3::PutIfUnchanged(root / kOwnerObject, absl::StrCat(owner, "\n", RandomHex(), "\n"),
                            seen.etag, retry);
}

class OwnershipInS3 final : public Ownership {
 public:
  OwnershipInS3(std::filesystem::path root, std::string name)
      : root_(std::move(root)),
        name_(std::move(name)),
        thread_(RunPeriodically(kBetweenSignsOfLife, [this] { HandTo(name_); })) {}

  ~OwnershipInS3() override {
    thread_ = {};
    HandTo(kNobody);  // If this fails, the next owner only has to wait longer.
  }

  const std::string& owner_file() const override { return name_; }
  bool displaced() const override { return displaced_; }
  absl::Status Check() override { return ReadOwnClaim(s3::Retry::kYes).status(); }

 private:
  absl::StatusOr<Claim> ReadOwnClaim(s3::Retry retry) {
    if (displaced_) return TakenOver(root_);
    ASSIGN_OR_RETURN(Claim claim, ReadClaim(root_, retry));
    if (claim.owner == name_) return claim;
    if (claim.etag.empty()) {  // Someone has deleted the object.
      RETURN_IF_ERROR(ReplaceClaim(root_, claim, name_, retry));
      return ReadClaim(root_, retry);
    }
    displaced_ = true;
    return TakenOver(root_);
  }

  // Errors are left for the check that precedes each change to report.
  void HandTo(const std::string& owner) {
    const absl::StatusOr<Claim> claim = ReadOwnClaim(s3::Retry::kNo);
    if (!claim.ok() || claim->owner != name_) return;
    ReplaceClaim(root_, *claim, owner, s3::Retry::kNo).IgnoreError();
  }

  const std::filesystem::path root_;
  const std::string name_;
  std::atomic<bool> displaced_ = false;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Ownership>> TakeOwnershipInS3(const std::filesystem::path& root,
                                                             const std::string& lock_id) {
  const std::string prefix = lock_id + "/";
  ASSIGN_OR_RETURN(Claim seen, ReadClaim(root, s3::Retry::kYes));
  const auto has_ended = [&] { return seen.owner == kNobody || seen.owner.starts_with(prefix); };
  for (int look = 0; look < kLongestSilence / kBetweenLooks && !has_ended(); ++look) {
    std::this_thread::sleep_for(kBetweenLooks);
    ASSIGN_OR_RETURN(Claim latest, ReadClaim(root, s3::Retry::kYes));
    const bool has_changed = latest.etag != seen.etag;
    seen = std::move(latest);
    if (has_changed && !has_ended()) return OwnedByAnother(root);
  }
  const std::string name = prefix + RandomHex();
  const absl::Status taken = ReplaceClaim(root, seen, name, s3::Retry::kYes);
  if (s3::HasChanged(taken)) return OwnedByAnother(root);
  RETURN_IF_ERROR(taken);
  return std::make_unique<OwnershipInS3>(root, name);
}

absl::Status CheckOwnerInS3(const std::filesystem::path& root, const std::string& owner) {
  ASSIGN_OR_RETURN(const Claim claim, ReadClaim(root, s3::Retry::kYes));
  if (claim.owner == owner) return absl::OkStatus();
  return claim.etag.empty() ? FailedPrecondition(Quoted(root / kOwnerObject), " was deleted")
                            : TakenOver(root);
}

}  // namespace paramd::snapshot
