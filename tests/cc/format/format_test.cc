// Opens what was written in each format, and compares it with Adam worked out here in doubles.
#include <bit>
#include <cmath>

#include "google/protobuf/util/message_differencer.h"
#include "tests/cc/client/cluster.h"
#include "tests/cc/format/format_1_job.h"

namespace paramd::test::format_1 {
namespace {

namespace fs = std::filesystem;

using google::protobuf::util::MessageDifferencer;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Pointwise;

constexpr std::uint64_t kHeadStep = 4;
constexpr const char* kNamed = "Before decay";   // Taken at step 2.
constexpr const char* kWeightsOnly = "weights";  // Taken at step 3.
// A few roundings in fp32 of values up to 1. The smallest second moment is ten times this.
constexpr double kTolerance = 1e-6;

struct Expected {
  std::vector<double> master;
  std::vector<double> first_moment;
  std::vector<double> second_moment;
  std::uint64_t updates = 0;
};

Expected After(std::uint64_t steps, TensorId tensor) {
  const std::vector<float> initial = Initial(tensor);
  const std::vector<double> zeros(initial.size());
  Expected state{{initial.begin(), initial.end()}, zeros, zeros};
  const v1::Group group = Groups().at(TensorOf(Spec(), tensor).group());
  for (std::uint64_t step = 1; step <= steps; ++step) {
    const std::vector<float> gradient = Gradient(tensor, step);
    if (gradient.empty()) continue;
    const auto t = static_cast<double>(++state.updates);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      double& w = state.master[i];
      double& m = state.first_moment[i];
      double& v = state.second_moment[i];
      const double g = gradient[i] + (group.decoupled_decay() ? 0 : group.weight_decay() * w);
      if (group.decoupled_decay()) w *= 1 - (group.lr() * group.weight_decay());
      m = (group.beta1() * m) + ((1 - group.beta1()) * g);
      v = (group.beta2() * v) + ((1 - group.beta2()) * g * g);
      w -= group.lr() * m / (1 - std::pow(group.beta1(), t)) /
           (std::sqrt(v / (1 - std::pow(group.beta2(), t))) + group.eps());
    }
  }
  return state;
}

double NormOf(std::uint64_t step) {
  double sum_squares = 0;
  for (const TensorId tensor : {kEmbedding, kBias}) {
    for (const double value : Gradient(tensor, step)) sum_squares += value * value;
  }
  return std::sqrt(sum_squares);
}

// Handles only zero and normal numbers.
double Widen(std::uint16_t bits, v1::DType dtype) {
  if (dtype == v1::BF16) return std::bit_cast<float>(std::uint32_t{bits} << 16);
  if (bits == 0) return 0;
  return std::ldexp(1024 + (bits & 1023), ((bits >> 10) & 31) - 25) * (bits >> 15 == 0 ? 1 : -1);
}

std::vector<double> RoundedToBf16(std::vector<double> values) {
  for (double& value : values) {
    int exponent = 0;
    const double fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::nearbyint(std::ldexp(fraction, 8)), exponent - 8);
  }
  return values;
}

struct Setting {
  int format;
  std::uint32_t shards;
  bool has_catalog;
};

class Format : public ClusterTest, public testing::WithParamInterface<Setting> {
 protected:
  void SetUp() override {
    const fs::path data_dir = directory_ / "0";
    fs::create_directories(data_dir);
    fs::copy(fs::path(PARAMD_TEST_DATA) / absl::StrCat("format-", GetParam().format), data_dir,
             fs::copy_options::recursive);
    if (!GetParam().has_catalog) fs::remove_all(data_dir / "catalog");
    Start(GetParam().shards);
    client::JobOptions options = Options();
    options.name = kJob;
    absl::StatusOr<Trainer> attached = client::Job::Attach(options, Spec(), {});
    ASSERT_OK(attached);
    trainer_ = *std::move(attached);
  }

  void TearDown() override {
    trainer_.reset();
    ClusterTest::TearDown();
  }

  std::vector<double> Read(TensorId tensor, v1::Part part) const {
    const std::size_t count = Initial(tensor).size();
    const v1::DType dtype = PartDType(Spec(), tensor, part).value();
    std::vector<float> wide(count);
    std::vector<std::uint16_t> narrow(count);
    const View into =
        dtype == v1::F32 ? View::OfHost(std::span(wide)) : View::OfHost(std::span(narrow));
    EXPECT_OK(trainer_->Read({{tensor, part, dtype, {into}}}));
    std::vector<double> values(count);
    for (std::size_t i = 0; i < count; ++i) {
      values[i] = dtype == v1::F32 ? wide[i] : Widen(narrow[i], dtype);
    }
    return values;
  }

  void ExpectModelOf(std::uint64_t step) const {
    SCOPED_TRACE(absl::StrCat("the model of step ", step));
    for (const TensorId tensor : {kEmbedding, kBias}) {
      EXPECT_THAT(Read(tensor, v1::MASTER),
                  Pointwise(DoubleNear(kTolerance), After(step, tensor).master));
    }
    EXPECT_EQ(Read(kEmbedding, v1::WEIGHT), RoundedToBf16(Read(kEmbedding, v1::MASTER)));
    EXPECT_EQ(Read(kFrozen, v1::WEIGHT), After(step, kFrozen).master);
    const v1::JobState state = trainer_->ReadState().value();
    ASSERT_EQ(state.buffers_size(), 1);
    EXPECT_EQ(state.buffers(0).DebugString(), BatchCount(step).DebugString());
  }

  void ExpectTrainingOf(std::uint64_t step) const {
    SCOPED_TRACE(absl::StrCat("the training state of step ", step));
    const v1::JobState state = trainer_->ReadState().value();
    EXPECT_EQ(state.step(), step);
    for (const TensorId tensor : {kEmbedding, kBias}) {
      const Expected expected = After(step, tensor);
      EXPECT_THAT(Read(tensor, v1::FIRST_MOMENT),
                  Pointwise(DoubleNear(kTolerance), expected.first_moment));
      EXPECT_THAT(Read(tensor, v1::SECOND_MOMENT),
                  Pointwise(DoubleNear(kTolerance), expected.second_moment));
      EXPECT_EQ(state.tensor_steps().at(static_cast<int>(tensor)), expected.updates);
    }
    if (step == 0) return;
    EXPECT_NEAR(state.last().grad_norm(), NormOf(step), kTolerance);
    EXPECT_THAT(state.trainer_states(), ElementsAre(TrainerState(step)));
    EXPECT_TRUE(std::ranges::equal(state.groups(), Groups(), MessageDifferencer::Equals));
  }

  void ExpectToGoOnFrom(std::uint64_t step) const {
    ExpectModelOf(step);
    ExpectTrainingOf(step);
    ASSERT_OK(TakeStep(*trainer_));
    ExpectModelOf(step + 1);
    ExpectTrainingOf(step + 1);
  }

  Trainer trainer_;
};

TEST_P(Format, TheJobGoesOnFromItsHead) {
  EXPECT_TRUE(MessageDifferencer::Equals(trainer_->spec(), Spec()));
  ExpectToGoOnFrom(kHeadStep);
}

TEST_P(Format, EverySnapshotIsListedAndRestores) {
  const v1::SnapshotList list = Admin().ListSnapshots(kJob).value();
  std::vector<std::tuple<std::string, std::uint64_t, bool, bool>> listed;
  for (const v1::SnapshotInfo& info : list.snapshots()) {
    listed.emplace_back(info.name(), info.step(), info.automatic(), info.weights_only());
  }
  EXPECT_THAT(listed,
              ElementsAre(std::tuple("auto-0", 0, true, false), std::tuple(kNamed, 2, false, false),
                          std::tuple(kWeightsOnly, 3, false, true),
                          std::tuple("auto-4", kHeadStep, true, false)));
  EXPECT_EQ(list.head(), "auto-4");

  ASSERT_OK(trainer_->Restore(kWeightsOnly, /*weights_only=*/true));
  ExpectModelOf(3);
  ExpectTrainingOf(kHeadStep);
  ASSERT_OK(trainer_->Restore(kNamed));
  ExpectToGoOnFrom(2);
  ASSERT_OK(trainer_->Restore("auto-0"));  // It stores no moments.
  ExpectToGoOnFrom(0);
}

TEST_P(Format, Format2HasTheJobsIdAndPolicy) {
  const bool has_them = GetParam().format >= 2;
  EXPECT_EQ(trainer_->ReadState().value().lasting_id() != 0, has_them);
  ASSERT_OK(TakeStep(*trainer_));
  trainer_.reset();
  Stop();  // Stopping takes a third automatic snapshot, and the default policy keeps two.
  EXPECT_EQ(fs::exists(directory_ / "0/snapshots/jobs/%52un%2F1.0/snapshots/auto-0.json"),
            has_them);
}

// An unreadable catalog is silently replaced, so only the epoch and the history show that it was
// read.
TEST_P(Format, TheCatalogAloneHasTheEpochAndTheHistory) {
  const bool has_catalog = GetParam().has_catalog;
  EXPECT_EQ(Admin().GetStatus().value().epoch(), has_catalog ? 2 : 1);
  const v1::History history = Admin().GetHistory(kJob).value();
  ASSERT_EQ(history.steps_size(), has_catalog ? kHeadStep : 0);
  for (std::uint64_t step = 0; const v1::StepOutcome& outcome : history.steps()) {
    EXPECT_EQ(outcome.step(), ++step);
    EXPECT_NEAR(outcome.grad_norm(), NormOf(step), kTolerance);
  }
}

INSTANTIATE_TEST_SUITE_P(Clusters, Format,
                         testing::Values(Setting{1, 2, true}, Setting{1, 3, true},
                                         Setting{1, 1, false}, Setting{2, 2, true},
                                         Setting{2, 3, false}),
                         [](const auto& info) {
                           return absl::StrCat("Format", info.param.format, "On", info.param.shards,
                                               "Shards",
                                               info.param.has_catalog ? "" : "WithoutCatalog");
                         });

}  // namespace
}  // namespace paramd::test::format_1
