// Recovery's transitions, one scenario at a time. The simulator mixes them at random.
#include "client/recovery.h"

#include <gtest/gtest.h>

#include "tests/cc/expect.h"

namespace paramd::client {
namespace {

using absl::StatusCode;
using test::Fails;

class RecoveryTest : public testing::Test {
 protected:
  // The rank has joined a job that has taken three steps.
  RecoveryTest() {
    job_.mutable_stamp()->set_job_id(7);
    for (int step = 0; step < 3; ++step) TakeStep();
    recovery_.OnView(View());
    recovery_.OnCaughtUp(3, job_.commit());
  }

  JobView View() const { return std::make_shared<v1::JobView>(job_); }

  void TakeStep() {
    v1::Stamp& stamp = *job_.mutable_stamp();
    job_.mutable_commit()->set_job_id(stamp.job_id());
    job_.mutable_commit()->set_attempt(stamp.attempt());
    stamp.set_attempt(stamp.attempt() + 1);
    stamp.set_step(stamp.step() + 1);
    job_.mutable_last()->set_step(stamp.step());
  }

  void VoidAttempt() { job_.mutable_stamp()->set_attempt(job_.stamp().attempt() + 1); }

  void GoBackToStepOne() {
    job_.mutable_stamp()->set_step(1);
    job_.mutable_commit()->set_attempt(0);
  }

  // Sends the two views of a write, or of a restore of step 1.
  void Change(bool restores) {
    VoidAttempt();
    job_.set_revision(job_.revision() + 1);
    job_.set_writing(true);
    recovery_.OnView(View());
    if (restores) GoBackToStepOne();
    job_.set_writing(false);
    recovery_.OnView(View());
  }

  bool SendsGradient() { return recovery_.AdmitGradient().value().has_value(); }

  void ComputeAndFinish() {
    recovery_.BeginForward();
    ASSERT_TRUE(SendsGradient());
    ASSERT_TRUE(recovery_.PrepareFinish().ok());
    ASSERT_TRUE(recovery_.SendFinish().ok());
  }

  absl::Status Rejoin() { return recovery_.OnRejoin(View(), absl::UnavailableError("cut off")); }

  v1::JobView job_;
  Recovery recovery_{"job", /*trains=*/true, /*rank=*/0};
};

TEST_F(RecoveryTest, AFinishThatCommittedAsTheConnectionBrokeGivesItsOutcomeOnce) {
  ComputeAndFinish();
  TakeStep();
  EXPECT_TRUE(Rejoin().ok());
  EXPECT_EQ(recovery_.TakeOutcome().value_or(v1::StepOutcome()).step(), 4);
  EXPECT_FALSE(recovery_.TakeOutcome().has_value());
  EXPECT_EQ(recovery_.standing().lag, Lag::kNone);
}

TEST_F(RecoveryTest, ACommittedStepProvesThatAnEarlierWriteWasSaved) {
  job_.set_unsaved_write(true);
  Change(/*restores=*/false);
  ComputeAndFinish();
  TakeStep();
  job_.mutable_stamp()->set_job_id(8);
  EXPECT_TRUE(Rejoin().ok());
  EXPECT_TRUE(recovery_.TakeOutcome().has_value());
}

TEST_F(RecoveryTest, AFinishThatDidNotCommitIsAbortedOnce) {
  ComputeAndFinish();
  VoidAttempt();
  EXPECT_TRUE(Rejoin().ok());
  EXPECT_FALSE(recovery_.TakeOutcome().has_value());
  EXPECT_TRUE(Fails(recovery_.PrepareFinish(), StatusCode::kAborted, "not applied: cut off"));
  ComputeAndFinish();
}

TEST_F(RecoveryTest, ARollbackDropsGradientsUntilItIsReported) {
  GoBackToStepOne();
  EXPECT_TRUE(absl::IsAborted(Rejoin()));
  EXPECT_FALSE(SendsGradient());
  EXPECT_TRUE(Fails(recovery_.PrepareFinish(), StatusCode::kAborted, "from step 3 to its snap"));
  EXPECT_EQ(recovery_.standing().lag, Lag::kOutage);
}

TEST_F(RecoveryTest, RevisionsGrowWhenARollbackLosesAPatch) {
  for (const bool trains : {true, false}) {
    for (std::uint64_t patched = 1; patched < 6; ++patched) {
      Recovery recovery("job", trains, /*rank=*/0);
      job_.mutable_stamp()->set_version(patched);
      job_.set_patched(patched);
      recovery.OnView(View());
      const Revisions before = recovery.revisions();
      job_.mutable_stamp()->set_job_id(job_.stamp().job_id() + 1);
      job_.set_patched(0);
      recovery.OnRejoin(View(), absl::UnavailableError("cut off")).IgnoreError();
      EXPECT_GT(recovery.revisions().weights, before.weights + 1);
      EXPECT_GT(recovery.revisions().frozen, before.frozen + 1);
    }
  }
}

TEST_F(RecoveryTest, AFollowerThatBeginsToTrainKeepsItsRevision) {
  Recovery recovery("job", /*trains=*/false, /*rank=*/0);
  job_.set_patched(1);
  recovery.OnView(View());
  const std::uint64_t before = recovery.revisions().weights;
  recovery.PrepareFinish().IgnoreError();
  ASSERT_EQ(recovery.standing().role, Role::kRank);
  EXPECT_EQ(recovery.revisions().weights, before);
}

TEST_F(RecoveryTest, AWriteAfterTheForwardPassBeganOutlastsADiscard) {
  recovery_.BeginForward();
  Change(/*restores=*/false);
  EXPECT_FALSE(SendsGradient());
  recovery_.OnDiscarded();
  EXPECT_FALSE(SendsGradient());
  EXPECT_TRUE(Fails(recovery_.PrepareFinish(), StatusCode::kAborted, "after this step's forward"));
}

TEST_F(RecoveryTest, TheTrainersOwnWriteStartsItsPassAfresh) {
  recovery_.BeginForward();
  Change(/*restores=*/false);
  recovery_.OnOwnChange();
  ComputeAndFinish();
}

TEST_F(RecoveryTest, NoStepIsTakenOnTheTrainerStateOfAnotherStep) {
  Change(/*restores=*/true);
  EXPECT_EQ(recovery_.standing().lag, Lag::kRestored);
  recovery_.BeginForward();
  EXPECT_TRUE(Fails(recovery_.PrepareFinish(), StatusCode::kAborted, "restored to step 1"));
  recovery_.OnCaughtUp(1, job_.commit());
  ComputeAndFinish();
}

TEST_F(RecoveryTest, ARestoreThatOvertakesTheOutcomeIsNotMissed) {
  ComputeAndFinish();
  TakeStep();
  recovery_.OnView(View());
  Change(/*restores=*/true);
  recovery_.OnCommit(job_.last());
  EXPECT_EQ(recovery_.standing().lag, Lag::kRestored);
}

}  // namespace
}  // namespace paramd::client
