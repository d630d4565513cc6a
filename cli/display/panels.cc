#include "cli/display/panels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "cli/display/chart.h"
#include "cli/display/figures.h"
#include "cli/display/glyphs.h"
#include "core/text.h"

namespace paramd::cli {
namespace {

constexpr std::array<Ink, StepShares::kNames.size()> kPartInks = {
    Ink::kGreen, Ink::kCyan, Ink::kMagenta, Ink::kYellow, Ink::kBlue};
constexpr int kFrameColumns = 4;
constexpr int kFrameRows = 2;
constexpr int kShareWidth = 10;
constexpr int kMinBarWidth = 12;

// Lists expelled trainers, and each piece of advice once.
std::vector<Line> TrainerNotes(const v1::JobStatus& job, int width) {
  std::vector<Line> notes;
  std::set<std::string> seen = {""};
  for (const v1::TrainerStatus& trainer : job.trainers()) {
    if (!seen.insert(trainer.advice()).second) continue;
    for (const char* mark = "→ "; const std::string& text : Wrap(trainer.advice(), width - 2)) {
      notes.push_back({{std::exchange(mark, "  "), Ink::kYellow}, {text, Ink::kYellow}});
    }
  }
  for (const v1::StalledTrainer& trainer : job.stalled()) {
    notes.push_back({{absl::StrCat("✗ ", trainer.label(), " ", trainer.reason()), Ink::kRed}});
  }
  return notes;
}

std::vector<const v1::TrainerStatus*> ChooseTrainers(const v1::JobStatus& job, int count) {
  std::vector<const v1::TrainerStatus*> trainers;
  for (const v1::TrainerStatus& trainer : job.trainers()) trainers.push_back(&trainer);
  std::ranges::stable_sort(trainers, {}, [](const v1::TrainerStatus* trainer) {
    const double waiting = trainer->time().waiting_for_others();
    return std::pair(!trainer->has_time(), std::isnan(waiting) ? 0 : waiting);
  });
  trainers.resize(std::clamp(count, 0, job.trainers_size()));
  std::ranges::sort(trainers, {}, [](const v1::TrainerStatus* trainer) {
    return std::tuple(!trainer->has_rank(), trainer->rank(), trainer->label());
  });
  return trainers;
}

std::string NameOf(const v1::TrainerStatus& trainer) {
  return trainer.has_rank() ? absl::StrCat("rank ", trainer.rank()) : "";
}

void DrawRight(Canvas& canvas, Box box, const Line& line) {
  canvas.Write(box.CutRight(WidthOf(line)), line);
}

// Lays out the heading and every row alike. The columns that matter least go first.
struct TrainerColumns {
  TrainerColumns(Box row, int rank_width, int label_width, int transport_width) {
    constexpr int kSecondsWidth = 9;
    constexpr int kAllShares = kShareWidth * StepShares::kNames.size();
    rank = row.CutLeft(rank_width);
    int spare = row.width - kSecondsWidth - kMinBarWidth;
    const auto take = [&](int width) { return width <= spare ? (spare -= width, width) : 0; };
    if (rank_width == 0) label = row.CutLeft(take(std::min(label_width, row.width / 3)));
    shares = row.CutRight(take(kAllShares + 1));
    if (rank_width > 0) label = row.CutLeft(take(label_width));
    transport = row.CutLeft(take(transport_width));
    seconds = row.CutLeft(kSecondsWidth - 1);
    row.CutLeft(1);
    bar = row;
  }

  Box rank;
  Box label;
  Box transport;
  Box seconds;
  Box bar;
  Box shares;
};

void DrawTrainer(Canvas& canvas, TrainerColumns columns, const v1::TrainerStatus& trainer) {
  canvas.Write(columns.rank, {{NameOf(trainer)}});
  columns.label.CutRight(1);
  canvas.Write(columns.label, {{trainer.label(), Ink::kFaint}});
  canvas.Write(columns.transport, {{FormatTransports(trainer), Ink::kFaint}});
  if (!trainer.has_time()) {
    const bool trains = trainer.has_rank() || trainer.elastic();
    return canvas.Write(columns.bar, {{trains ? "not timed yet" : "not training", Ink::kFaint}});
  }
  const StepShares time(trainer.time());
  DrawRight(canvas, columns.seconds, {{FormatSeconds(time.seconds)}});
  std::vector<BarPart> parts;
  columns.shares.CutLeft(1);
  for (std::size_t part = 0; part < time.shares.size(); ++part) {
    const double share = time.shares.at(part);
    parts.push_back({share, kPartInks.at(part)});
    DrawRight(canvas, columns.shares.CutLeft(kShareWidth),
              {{FormatShare(share), share < 0.005 ? Ink::kFaint : Ink::kPlain}});
  }
  DrawBar(canvas, columns.bar, parts);
}

// Heads the columns of shares. If there are none, or no colors, it explains the bar instead.
void DrawLegend(Canvas& canvas, Box border, Box shares) {
  const bool is_heading = shares.width > 0 && canvas.surface().has_color;
  Line legend;
  for (std::size_t part = 0; part < kPartInks.size(); ++part) {
    const std::string name = StepShares::kNames.at(part);
    if (is_heading) {
      legend.push_back({absl::StrFormat("%*s", kShareWidth, name), kPartInks.at(part)});
    } else {
      legend.insert(legend.end(),
                    {{" "}, Swatch(canvas.surface(), part, kPartInks.at(part)), {name}});
    }
  }
  legend.push_back({" "});
  if (WidthOf(legend) <= border.width) DrawRight(canvas, border, legend);
}

constexpr std::array kMemoryParts = {"this job", "other use", "standbys"};
constexpr std::array kMemoryInks = {Ink::kCyan, Ink::kBlue, Ink::kMagenta};
constexpr int kTierNameWidth = 6;
using MemoryBytes = std::array<std::uint64_t, kMemoryParts.size()>;

struct TierUse {
  // The figures come from different moments, so the parts are cut to fit what is used.
  MemoryBytes Parts() const {
    const std::uint64_t own = std::min(job, used);
    const std::uint64_t copies = std::min(standbys, used - own);
    return {own, used - own - copies, copies};
  }

  const char* name;
  std::uint64_t job = 0;
  std::uint64_t standbys = 0;
  std::uint64_t used = 0;
  std::uint64_t limit = 0;
};

void DrawTier(Canvas& canvas, Box row, const TierUse& tier) {
  constexpr int kFiguresWidth = 23;
  const auto share = [&](std::uint64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(tier.limit);
  };
  canvas.Write(row.CutLeft(kTierNameWidth), {{tier.name}});
  DrawRight(canvas, row.CutRight(kFiguresWidth),
            {{FormatBytes(tier.used), share(tier.used) > 0.9 ? Ink::kYellow : Ink::kPlain},
             {" of " + FormatBytes(tier.limit), Ink::kFaint}});
  std::vector<BarPart> parts;
  for (const std::uint64_t bytes : tier.Parts()) {
    parts.push_back({share(bytes), kMemoryInks.at(parts.size())});
  }
  DrawBar(canvas, row, parts);
}

std::string Counted(std::size_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

Line DescribeShards(const std::vector<v1::ShardStatus>& shards) {
  std::vector<std::uint32_t> down;
  std::set<std::string> nodes;
  std::size_t members = 0;
  for (const v1::ShardStatus& shard : shards) {
    if (shard.spare()) continue;
    ++members;
    nodes.insert(shard.node());
    if (!shard.up()) down.push_back(shard.index());
  }
  if (!down.empty()) {
    return {{NameShards(down) + (down.size() == 1 ? " is down" : " are down"), Ink::kRed}};
  }
  return {{Counted(members, "shard") + " on " + Counted(nodes.size(), "node"), Ink::kFaint}};
}

// Returns the tiers that the cluster has.
std::vector<TierUse> TiersOf(const WatchedJob& job) {
  TierUse gpu{.name = "GPU", .job = job.status.gpu_reserved_bytes()};
  TierUse host{.name = "host", .job = job.status.reserved_bytes() - gpu.job};
  for (const v1::ShardStatus& shard : job.shards) {
    if (shard.spare()) continue;
    gpu.used += shard.gpu_reserved_bytes();
    gpu.limit += shard.gpu_limit_bytes();
    host.used += shard.reserved_bytes();
    host.standbys += shard.standby_bytes();
    host.limit += shard.limit_bytes();
  }
  std::vector<TierUse> tiers = {gpu, host};
  std::erase_if(tiers, [](const TierUse& tier) { return tier.limit == 0; });
  return tiers;
}

// Explains the tiers' bars, and adds the size of the head.
std::vector<Line> MemoryLines(const WatchedJob& job, const Surface& surface) {
  MemoryBytes bytes = {};
  for (const TierUse& tier : TiersOf(job)) {
    std::ranges::transform(bytes, tier.Parts(), bytes.begin(), std::plus());
  }
  const auto line = [](const char* tier, Span swatch, const char* name, std::uint64_t size) {
    return Line{{absl::StrFormat("%-*s", kTierNameWidth, tier)},
                std::move(swatch),
                {absl::StrFormat(" %-10s", name), Ink::kFaint},
                {FormatBytes(size)}};
  };
  std::vector<Line> lines;
  for (std::size_t part = 0; part < bytes.size(); ++part) {
    if (part > 0 && bytes.at(part) == 0) continue;
    const Span swatch = Swatch(surface, part, kMemoryInks.at(part));
    lines.push_back(line("", swatch, kMemoryParts.at(part), bytes.at(part)));
  }
  if (job.status.has_head_info()) {
    lines.push_back(line("disk", {" "}, "snapshot", job.status.head_info().bytes()));
  }
  return lines;
}

// The job's reason stands beside or below the first fault that it would not survive.
std::vector<Line> SurvivalLines(const v1::JobStatus& job, int width) {
  constexpr std::array<std::pair<v1::Survival, const char*>, 3> kFaults = {
      {{v1::DAEMON, "killed daemons"},
       {v1::NODE, "a lost node"},
       {v1::CLUSTER, "losing all nodes"}}};
  std::vector<Line> lines;
  std::string why = job.why_not_more();
  for (const auto& [level, fault] : kFaults) {
    const bool survives = job.survives() >= level;
    Span mark = survives ? Span{"✓ ", Ink::kGreen} : Span{"✗ ", Ink::kYellow};
    if (job.survives() == v1::SURVIVAL_UNKNOWN) mark = {"? ", Ink::kFaint};
    lines.push_back({mark, {fault}});
    if (survives || why.empty()) continue;
    const bool fits = WidthOf(lines.back()) + 2 + WidthOf(why) <= width;
    if (!fits) lines.emplace_back();
    lines.back().push_back({(fits ? ": " : "  ") + std::exchange(why, ""), Ink::kFaint});
  }
  return lines;
}

Line DescribeHead(const v1::JobStatus& job, absl::Time now) {
  if (!job.snapshot_error().empty()) {
    return {{"The latest snapshot failed: " + job.snapshot_error(), Ink::kRed}};
  }
  if (!job.has_head_info()) return {{"It has no snapshot to return to.", Ink::kYellow}};
  const v1::SnapshotInfo& head = job.head_info();
  const double age = absl::ToDoubleSeconds(now - absl::FromUnixMillis(head.created_unix_ms()));
  return {{"Falls back to ", Ink::kFaint},
          {absl::StrCat("step ", head.step(), ", ", FormatSeconds(std::floor(age)), " ago")}};
}

}  // namespace

int TrainersHeight(const v1::JobStatus& job, int width) {
  const int notes = static_cast<int>(TrainerNotes(job, width - kFrameColumns).size());
  return kFrameRows + std::max(job.trainers_size(), 1) + notes;
}

void DrawTrainers(Canvas& canvas, const Box& box, const v1::JobStatus& job) {
  const int rows = box.height - kFrameRows;
  const std::vector<Line> notes = TrainerNotes(job, box.width - kFrameColumns);
  const int note_rows =
      std::min(static_cast<int>(notes.size()), std::max(rows / 2, rows - job.trainers_size()));
  const std::vector<const v1::TrainerStatus*> trainers = ChooseTrainers(job, rows - note_rows);
  Line title = {{"Trainers", Ink::kBold}};
  if (std::ssize(trainers) < job.trainers_size()) {
    title.push_back(
        {absl::StrCat(" slowest ", trainers.size(), " of ", job.trainers_size()), Ink::kFaint});
  }
  Box inside = canvas.Frame(box, title);
  if (job.trainers().empty()) canvas.Write(inside.CutTop(1), {{"None is attached.", Ink::kFaint}});

  int rank_width = 0;
  int label_width = 0;
  int transport_width = 0;
  for (const v1::TrainerStatus* trainer : trainers) {
    if (trainer->has_rank()) rank_width = std::max(rank_width, WidthOf(NameOf(*trainer)) + 2);
    label_width = std::max(label_width, WidthOf(trainer->label()) + 2);
    transport_width = std::max(transport_width, WidthOf(FormatTransports(*trainer)) + 1);
  }
  const auto columns = [&](const Box& row) {
    return TrainerColumns(row, rank_width, label_width, transport_width);
  };
  if (std::ranges::any_of(trainers, &v1::TrainerStatus::has_time)) {
    Box border{inside.x, box.y, inside.width + 1, 1};
    border.CutLeft(WidthOf(title) + 1);
    DrawLegend(canvas, border, columns(inside).shares);
  }
  for (const v1::TrainerStatus* trainer : trainers) {
    DrawTrainer(canvas, columns(inside.CutTop(1)), *trainer);
  }
  for (const Line& note : notes) canvas.Write(inside.CutTop(1), note);
}

int SmallPanelsHeight(const WatchedJob& job, int width) {
  const std::size_t memory = TiersOf(job).size() + MemoryLines(job, Surface()).size();
  const std::size_t faults = SurvivalLines(job.status, width - kFrameColumns).size() + 1;
  return kFrameRows + static_cast<int>(std::max(memory, faults));
}

void DrawMemory(Canvas& canvas, const Box& box, const WatchedJob& job) {
  Line title = DescribeShards(job.shards);
  title.insert(title.begin(), {"Memory ", Ink::kBold});
  Box inside = canvas.Frame(box, title);
  for (const TierUse& tier : TiersOf(job)) DrawTier(canvas, inside.CutTop(1), tier);
  for (const Line& line : MemoryLines(job, canvas.surface())) canvas.Write(inside.CutTop(1), line);
}

void DrawSurvival(Canvas& canvas, const Box& box, const v1::JobStatus& job, absl::Time now) {
  Box inside = canvas.Frame(box, {{"Survives", Ink::kBold}});
  canvas.Write(inside.CutBottom(1), DescribeHead(job, now));
  for (const Line& line : SurvivalLines(job, inside.width)) canvas.Write(inside.CutTop(1), line);
}

}  // namespace paramd::cli
