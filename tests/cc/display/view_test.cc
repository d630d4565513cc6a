#include "cli/display/view.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cli/display/chart.h"
#include "cli/display/figures.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/cc/display/jobs.h"

namespace paramd::cli {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kHuge = std::numeric_limits<double>::max();

std::vector<std::wstring> RowsOf(const Canvas& canvas) {
  std::vector<std::wstring> rows(canvas.surface().height);
  for (int y = 0; y < canvas.surface().height; ++y) {
    for (int x = 0; x < canvas.surface().width; ++x) rows[y] += canvas.at(x, y).characters;
  }
  return rows;
}

auto Shows(const std::wstring& text) { return Contains(HasSubstr(text)); }

v1::JobStatus TrainingJob(const std::string& name, int trainers) {
  v1::JobStatus job = JobNamed(name, trainers);
  job.set_step(100);
  job.mutable_last()->set_final_step(400);
  job.set_seconds_left(200);
  job.set_tokens_per_second(12345);
  job.set_reserved_bytes(2 << 20);
  job.set_gpu_reserved_bytes(1 << 20);
  job.set_survives(v1::DAEMON);
  job.set_why_not_more("one node");
  job.mutable_head_info()->set_step(90);
  for (v1::TrainerStatus& trainer : *job.mutable_trainers()) {
    trainer.mutable_time()->set_computing(0.75);
    trainer.mutable_time()->set_waiting_for_others(0.25);
    trainer.set_advice("Add shards.");
  }
  return job;
}

Scene SceneOf(const v1::JobStatus& job) {
  Scene scene;
  scene.Update({ClusterWith("a:1", {job})});
  v1::History history;
  for (int number = 1; number <= 100; ++number) {
    v1::StepOutcome& step = *history.add_steps();
    step.set_step(number);
    step.set_loss(10.0 / number);
    step.set_grad_norm(number % 10 == 0 ? kNan : (number % 2 == 0 ? kHuge : -kHuge));
    step.set_seconds(1);
  }
  scene.SetHistory({{.address = "a:1"}, job.name()}, history);
  return scene;
}

std::vector<std::wstring> Drawn(const Scene& scene, const Surface& surface) {
  return RowsOf(DrawScene(scene, surface, absl::FromUnixSeconds(20)));
}

TEST(ViewTest, AnOrdinaryTerminalShowsEverything) {
  EXPECT_THAT(
      Drawn(SceneOf(TrainingJob("run", 2)), {80, 24}),
      AllOf(Shows(L"step 100 of 400"), Shows(L"25%  3 min 20 s left"), Shows(L"12.3K tokens/s"),
            Shows(L"Loss 0.1 log"), Shows(L"Gradient norm nan"), Shows(L"Step time 1 s"),
            Shows(L"rank 1"), Shows(L"→ Add shards."), Shows(L"1.0 MiB of 2.0 MiB"),
            Shows(L"3.0 MiB of 8.0 MiB"), Shows(L"✓ killed daemons"),
            Shows(L"✗ a lost node: one node"), Shows(L"step 90, 20 s ago")));
}

TEST(ViewTest, HostileTextStaysHarmlessAtEverySize) {
  const std::string name = "日本語\x1b[2J\n\u202ee\u0301";
  v1::JobStatus job = TrainingJob(name, 3);
  job.set_script(name + "\xff");
  job.mutable_trainers(0)->set_label(name + name);
  job.mutable_trainers(1)->mutable_time()->set_updating(kNan);
  const Scene scene = SceneOf(job);
  EXPECT_THAT(Drawn(scene, {100, 30}), Shows(L"日本語\\x1b[2J\\x0a\ufffde\u0301"));
  for (const int width : {0, 1, 2, 3, 5, 8, 13, 24, 37, 48, 72, 131}) {
    for (const int height : {0, 1, 2, 5, 7, 8, 11, 14, 22, 40}) {
      for (const bool has_unicode : {false, true}) {
        for (const std::wstring& row : Drawn(scene, {width, height, has_unicode})) {
          const auto wide =
              std::ranges::count_if(row, [](wchar_t c) { return c > 0x3000 && c < 0xa000; });
          const auto marks = std::ranges::count(row, L'\u0301');
          ASSERT_EQ(std::ssize(row) + wide - marks, width) << width << " by " << height;
          ASSERT_TRUE(std::ranges::all_of(
              row, [&](wchar_t c) { return c >= L' ' && (has_unicode || c < 0x7f); }));
        }
      }
    }
  }
}

TEST(ViewTest, OfManyTrainersItShowsThoseThatTheOthersWaitFor) {
  v1::JobStatus job = TrainingJob("run", 64);
  job.mutable_trainers(41)->mutable_time()->set_waiting_for_others(0);
  EXPECT_THAT(Drawn(SceneOf(job), {100, 30}),
              AllOf(Shows(L"rank 41"), Not(Shows(L"rank 40")), Shows(L" of 64"), Shows(L"Loss")));
}

TEST(ViewTest, ZoomShowsTheLatestSteps) {
  Scene scene = SceneOf(TrainingJob("run", 1));
  scene.Zoom(99);
  EXPECT_THAT(Drawn(scene, {100, 30}), Shows(L"steps 71 to 100"));
}

TEST(ChartTest, DrawsALineInBrailleAndCrossesOutWhatIsNotFinite) {
  Canvas canvas({10, 4});
  const auto format = [](double value) { return FormatNumber(value); };
  DrawCurve(canvas, {0, 0, 10, 4},
            {.title = "T", .format = format, .points = {{0, 7}, {7, 0}, {11, kNan}}});
  EXPECT_THAT(RowsOf(canvas),
              ElementsAre(L"╭ T nan ─╮", L"│ ⠑⢄   × │", L"│   ⠑⢄   │", L"╰────────╯"));
}

TEST(ChartTest, WithoutColorABarsPartsDifferInPattern) {
  Canvas canvas({.width = 8, .height = 1, .has_color = false});
  DrawBar(canvas, {0, 0, 8, 1}, {{0.5}, {kNan}, {0.25}});
  EXPECT_THAT(RowsOf(canvas), ElementsAre(L"████▒▒··"));
}

TEST(FiguresTest, TimesTakeTheUnitThatSuitsThem) {
  std::vector<std::string> texts;
  for (const double seconds : {kNan, 0.00085, 0.0123, 0.9999, 59.99, 3725.0, 2e5, kHuge}) {
    texts.push_back(FormatSeconds(seconds));
  }
  EXPECT_THAT(texts, ElementsAre("0 s", "850 us", "12.3 ms", "1 s", "1 min 0 s", "1 h 2 min",
                                 "2 d 7 h", "decades"));
}

}  // namespace
}  // namespace paramd::cli
