#include "cli/display/view.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cli/display/chart.h"
#include "cli/display/figures.h"
#include "cli/display/glyphs.h"
#include "cli/display/panels.h"

namespace paramd::cli {
namespace {

constexpr int kMinCurveWidth = 24;
constexpr int kMinCurveHeight = 6;
constexpr int kMinPanelWidth = 36;

// Joins the items, but leaves out the last ones if they do not fit. The first always stays.
Line Joined(const std::vector<Line>& items, const Span& separator, int width) {
  Line line;
  for (const Line& item : items) {
    if (!line.empty()) {
      if (WidthOf(line) + WidthOf(separator.text) + WidthOf(item) > width) break;
      line.push_back(separator);
    }
    line.insert(line.end(), item.begin(), item.end());
  }
  return line;
}

// Shows the jobs' names from as far left as still shows the chosen one.
void DrawTabs(Canvas& canvas, Box row, const Scene& scene) {
  const std::vector<WatchedJob>& jobs = scene.jobs();
  const WatchedJob& shown = *scene.shown();
  const std::ptrdiff_t index = &shown - jobs.data();
  const Line own = {{" " + shown.status.name() + " ", Ink::kInverse}};
  std::string place = shown.cluster.address + " ";
  if (jobs.size() > 1) place = absl::StrCat("job ", index + 1, " of ", jobs.size(), " · ", place);
  if (WidthOf(own) + WidthOf(place) + 2 <= row.width) {
    canvas.Write(row.CutRight(WidthOf(place)), {{place, Ink::kFaint}});
    row.CutRight(2);
  }
  const auto tab = [&](std::ptrdiff_t other) {
    return Span{" " + jobs[other].status.name() + " ", Ink::kFaint};
  };
  Line tabs = own;
  for (std::ptrdiff_t other = index - 1; other >= 0; --other) {
    if (WidthOf(tabs) + WidthOf(tab(other).text) >= row.width) break;
    tabs.insert(tabs.begin(), tab(other));
  }
  for (std::ptrdiff_t other = index + 1; other < std::ssize(jobs); ++other) {
    if (WidthOf(tabs) >= row.width) break;
    tabs.push_back(tab(other));
  }
  canvas.Write(row, tabs);
}

Span StateOf(const WatchedJob& job) {
  const std::string& phase = job.status.phase();
  if (!job.outage.empty()) return {"● last seen", Ink::kRed};
  if (phase == "damaged" || phase == "offline") return {"● " + phase, Ink::kRed};
  // A job passes through these phases at every step or snapshot, and the word must not flicker.
  if (phase != "ready" && phase != "stepping" && phase != "snapshotting") {
    return {"● " + phase, Ink::kYellow};
  }
  const bool is_trained = std::ranges::any_of(job.status.trainers(), [](const auto& trainer) {
    return trainer.has_rank() || trainer.elastic();
  });
  return is_trained ? Span{"● training", Ink::kGreen} : Span{"● idle", Ink::kFaint};
}

void DrawProgress(Canvas& canvas, Box row, const WatchedJob& job) {
  constexpr int kMinWidth = 12;
  const v1::JobStatus& status = job.status;
  const Line start = {StateOf(job), {"  step ", Ink::kFaint}, {FormatStep(status), Ink::kBold}};
  canvas.Write(row.CutLeft(WidthOf(start)), start);
  const std::uint64_t final_step = status.last().final_step();
  if (final_step == 0 || final_step < status.step()) return;

  const double done = static_cast<double>(status.step()) / static_cast<double>(final_step);
  std::vector<Line> figures = {{{"  " + FormatShare(std::floor(done * 100) / 100)}}};
  if (status.has_seconds_left() && job.outage.empty()) {
    figures.push_back(
        {{FormatSeconds(std::ceil(status.seconds_left())), Ink::kBold}, {" left", Ink::kFaint}});
  }
  const Line end = Joined(figures, {"  "}, row.width);
  canvas.Write(row.CutRight(WidthOf(end)), end);
  row.CutLeft(2);
  for (int x = 0; x < row.width && row.width >= kMinWidth && row.height > 0; ++x) {
    const bool is_done = x < done * row.width;
    canvas.Set(row.x + x, row.y, is_done ? L'━' : L'─', is_done ? Ink::kGreen : Ink::kFaint);
  }
}

std::vector<Line> FiguresOf(const v1::JobStatus& job) {
  std::vector<Line> figures;
  const auto add = [&](bool is_known, const std::string& value, const std::string& unit) {
    if (is_known) figures.push_back({{value, Ink::kBold}, {" " + unit, Ink::kFaint}});
  };
  add(job.has_step_seconds(), FormatSeconds(job.step_seconds()), "a step");
  add(job.has_tokens_per_second(), FormatRate(job.tokens_per_second()), "tokens/s");
  add(job.has_samples_per_second(), FormatRate(job.samples_per_second()), "samples/s");
  add(job.last().has_lr(), FormatNumber(job.last().lr(), 3), "learning rate");
  add(job.totals().skipped_steps() > 0, absl::StrCat(job.totals().skipped_steps()), "skipped");
  add(job.elements() > 0, FormatCount(job.elements()), "parameters");
  add(job.trainable_elements() != job.elements(), FormatCount(job.trainable_elements()), "trained");
  return figures;
}

// Returns what is wrong or under way, or else what the job is.
Line NoteOf(const WatchedJob& job) {
  // Ranks wait for each other at every step, which is news only if it lasts.
  constexpr double kLongWaitSeconds = 3;
  const v1::JobStatus& status = job.status;
  if (!job.outage.empty()) return {{job.outage + " These are the last figures.", Ink::kRed}};
  const bool is_usual_wait = status.step_wait_seconds() > 0 &&
                             status.step_wait_seconds() < kLongWaitSeconds + status.step_seconds();
  if (!status.detail().empty() && !is_usual_wait) return {{status.detail(), Ink::kYellow}};
  const std::string& script = status.script();
  absl::string_view output = status.output_dir();
  absl::ConsumePrefix(&output, script.substr(0, script.rfind('/') + 1));
  return {{output.empty() ? script : absl::StrCat(script, " → ", output), Ink::kFaint}};
}

std::vector<Curve> CurvesOf(const v1::History& history, int most_steps) {
  const auto number = [](double value) { return FormatNumber(value); };
  Curve loss{.title = "Loss", .ink = Ink::kCyan, .format = number};
  Curve norm{.title = "Gradient norm", .ink = Ink::kMagenta, .format = number};
  Curve time{
      .title = "Step time", .ink = Ink::kGreen, .format = FormatSeconds, .starts_at_zero = true};
  for (int i = std::max(history.steps_size() - most_steps, 0); i < history.steps_size(); ++i) {
    const v1::StepOutcome& step = history.steps(i);
    if (step.has_loss()) loss.points.push_back({step.step(), step.loss()});
    norm.points.push_back({step.step(), step.grad_norm()});
    if (step.seconds() > 0) time.points.push_back({step.step(), step.seconds()});
  }
  if (loss.points.empty()) return {norm, time};
  return {loss, norm, time};
}

// The first curve gets the most room, and the last is the first to be left out.
void DrawCurves(Canvas& canvas, Box box, const std::vector<Curve>& curves) {
  const int count = static_cast<int>(curves.size());
  const int across = std::clamp(box.width / kMinCurveWidth, 1, count);
  const int down = std::clamp(box.height / kMinCurveHeight, 1, count);
  if (count == 3 && across > 1 && down > 1) {
    DrawCurve(canvas, box.CutLeft(std::min(box.width * 4 / 7, box.width - kMinCurveWidth)),
              curves[0]);
    DrawCurve(canvas, box.CutTop((box.height + 1) / 2), curves[1]);
    return DrawCurve(canvas, box, curves[2]);
  }
  const int shown = std::max(across, down);
  for (int i = 0; i < shown; ++i) {
    const int left = shown - i;
    DrawCurve(canvas,
              across == shown ? box.CutLeft(box.width / left) : box.CutTop(box.height / left),
              curves[i]);
  }
}

void DrawKeys(Canvas& canvas, const Box& row, const Scene& scene) {
  std::vector<Line> keys = {{{"q"}, {" quit", Ink::kFaint}}};
  if (scene.jobs().size() > 1) keys.push_back({{"← →"}, {" switch job", Ink::kFaint}});
  if (scene.shown() != nullptr) keys.push_back({{"+ -"}, {" zoom", Ink::kFaint}});
  canvas.Write(row, Joined(keys, {"   "}, row.width));
}

void DrawWaiting(Canvas& canvas, Box box, const Scene& scene) {
  box.CutTop((box.height - 3) / 2);
  const auto centre = [&](const std::string& text, Ink ink) {
    for (const std::string& line : Wrap(text, box.width)) {
      Box row = box.CutTop(1);
      row.CutLeft((row.width - WidthOf(line)) / 2);
      canvas.Write(row, {{line, ink}});
    }
  };
  centre("Waiting for a job", Ink::kBold);
  centre(scene.silence(), Ink::kFaint);
}

void DrawPanels(Canvas& canvas, Box& box, const WatchedJob& job, absl::Time now) {
  constexpr int kLeastForTrainers = 3;
  const int wanted = TrainersHeight(job.status, box.width);
  const int spare = box.height - kMinCurveHeight - std::min(wanted, kLeastForTrainers + 1);
  const bool side_by_side = box.width >= 2 * kMinPanelWidth;
  const int height = SmallPanelsHeight(job, side_by_side ? box.width / 2 : box.width);
  if (side_by_side && spare >= height) {
    Box row = box.CutBottom(height);
    DrawMemory(canvas, row.CutLeft(row.width / 2), job);
    DrawSurvival(canvas, row, job.status, now);
  } else if (box.width >= kMinPanelWidth && spare >= 2 * height) {
    DrawSurvival(canvas, box.CutBottom(height), job.status, now);
    DrawMemory(canvas, box.CutBottom(height), job);
  }
  const int rows = std::min({wanted, box.height - kMinCurveHeight, box.height / 2 + 1});
  if (rows >= kLeastForTrainers) DrawTrainers(canvas, box.CutBottom(rows), job.status);
}

}  // namespace

Canvas DrawScene(const Scene& scene, const Surface& surface, absl::Time now) {
  Canvas canvas(surface);
  Box box{.width = surface.width, .height = surface.height};
  const auto indented = [](Box row) {
    row.CutLeft(1);
    row.CutRight(1);
    return row;
  };
  if (box.height > 2 * kMinCurveHeight) DrawKeys(canvas, indented(box.CutBottom(1)), scene);
  const WatchedJob* const job = scene.shown();
  if (job == nullptr) {
    DrawWaiting(canvas, box, scene);
    return canvas;
  }
  DrawTabs(canvas, box.CutTop(1), scene);
  DrawProgress(canvas, indented(box.CutTop(1)), *job);
  canvas.Write(indented(box.CutTop(1)), Joined(FiguresOf(job->status), {"   "}, box.width - 2));
  canvas.Write(indented(box.CutTop(1)), NoteOf(*job));
  DrawPanels(canvas, box, *job, now);
  if (box.height > 2) DrawCurves(canvas, box, CurvesOf(job->history, scene.steps_shown()));
  return canvas;
}

}  // namespace paramd::cli
