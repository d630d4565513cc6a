#include "cli/top.h"

#include <atomic>
#include <chrono>
#include <thread>

#include "absl/time/clock.h"
#include "cli/display/view.h"
#include "cli/screen.h"
#include "cli/terminal.h"
#include "core/mutex.h"
#include "core/status.h"

namespace paramd::cli {
namespace {

constexpr std::chrono::milliseconds kLookPause(1000);
constexpr std::chrono::milliseconds kKeyWait(50);

// Keeps a scene up to date from a thread of its own, so that a slow cluster never delays a key.
class Feed {
 public:
  Feed(const Arguments& arguments, Scene scene)
      : observer_(arguments.address, arguments.credentials, Stoppable(arguments.patience)),
        scene_(std::move(scene)),
        thread_([this] { Run(); }) {}

  ~Feed() {
    is_stopping_ = true;
    Wake();
  }

  void Press(Key key) {
    const bool switches = key == Key::kNext || key == Key::kPrevious;
    {
      const MutexLock lock(mutex_);
      if (switches) scene_.Switch(key == Key::kNext ? 1 : -1);
      if (key == Key::kZoomIn || key == Key::kZoomOut) scene_.Zoom(key == Key::kZoomIn ? 1 : -1);
      has_news_ = true;
    }
    if (switches) Wake();
  }

  // Returns nothing if the scene is as it was at the last call.
  std::optional<Scene> TakeNews() {
    const MutexLock lock(mutex_);
    return std::exchange(has_news_, false) ? std::optional(scene_) : std::nullopt;
  }

 private:
  client::Patience Stoppable(client::Patience patience) {
    patience.notice = nullptr;  // It would write over the screen.
    patience.interrupt = [this] {
      return is_stopping_ ? absl::CancelledError("interrupted") : absl::OkStatus();
    };
    return patience;
  }

  void Wake() {
    const MutexLock lock(mutex_);
    is_due_ = true;
    woken_.NotifyAll();
  }

  std::optional<client::FoundJob> Update(const std::vector<client::Sighting>& sightings) {
    const MutexLock lock(mutex_);
    scene_.Update(sightings);
    const WatchedJob* const shown = scene_.shown();
    if (shown == nullptr || !shown->outage.empty()) return std::nullopt;
    return client::FoundJob{shown->cluster, shown->status.name()};
  }

  void Run() {
    while (!is_stopping_) {
      const std::optional<client::FoundJob> job = Update(observer_.Look());
      absl::StatusOr<v1::History> history;
      if (job) history = observer_.GetHistory(job->cluster.address, job->name);
      const MutexLock lock(mutex_);
      if (job && history.ok()) scene_.SetHistory(*job, *std::move(history));
      has_news_ = true;
      if (!is_due_) woken_.WaitFor(mutex_, kLookPause);
      is_due_ = false;
    }
  }

  std::atomic<bool> is_stopping_ = false;
  client::Observer observer_;
  Mutex mutex_;
  CondVar woken_;
  Scene scene_ ABSL_GUARDED_BY(mutex_);
  bool has_news_ ABSL_GUARDED_BY(mutex_) = true;
  bool is_due_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread thread_;  // It is last, so that it ends before the other members.
};

// A wrong address or name is an ordinary error, which is better than an empty screen.
absl::StatusOr<Scene> FirstScene(const Arguments& arguments) {
  if (arguments.address.empty() && arguments.job.empty()) return Scene();
  const std::vector<client::Sighting> sightings =
      client::Observer(arguments.address, arguments.credentials, arguments.patience).Look();
  if (sightings.size() == 1) RETURN_IF_ERROR(sightings[0].status.status());
  std::optional<client::FoundJob> wanted;
  if (!arguments.job.empty()) {
    ASSIGN_OR_RETURN(wanted, client::FindJob(sightings, arguments.job));
  }
  Scene scene(std::move(wanted));
  scene.Update(sightings);
  return scene;
}

}  // namespace

absl::StatusOr<std::string> ShowTop(const Arguments& arguments) {
  if (arguments.json) {
    return InvalidArgument("top has no JSON form; use 'paramctl --json status --watch'");
  }
  RETURN_IF_ERROR(Screen::Check());
  ASSIGN_OR_RETURN(Scene first, FirstScene(arguments));
  ASSIGN_OR_RETURN(const std::unique_ptr<Screen> screen, Screen::Open());
  Feed feed(arguments, std::move(first));
  while (CheckInterrupt().ok()) {
    if (const std::optional<Scene> scene = feed.TakeNews()) {
      screen->Show(DrawScene(*scene, screen->surface(), absl::Now()));
    }
    const Key key = screen->ReadKey(kKeyWait);
    if (key == Key::kQuit) break;
    if (key != Key::kNone) feed.Press(key);
  }
  return "";
}

}  // namespace paramd::cli
