#include "cli/display/scene.h"

#include "gtest/gtest.h"
#include "tests/cc/display/jobs.h"

namespace paramd::cli {
namespace {

std::string Shown(const Scene& scene) {
  return scene.shown()->status.name() + " at " + scene.shown()->cluster.address;
}

v1::History OneStep() {
  v1::History history;
  history.add_steps()->set_step(1);
  return history;
}

TEST(SceneTest, FollowsWhatIsTrainingUntilTheUserChooses) {
  Scene scene;
  scene.Update({ClusterWith("a:1", {JobNamed("old"), JobNamed("first", 1)})});
  EXPECT_EQ(Shown(scene), "first at a:1");
  const client::Sighting later = ClusterWith("b:1", {JobNamed("idle"), JobNamed("second", 1)});
  scene.Update({later});
  EXPECT_EQ(Shown(scene), "second at b:1");
  scene.Switch(-1);
  scene.Update({later});
  EXPECT_EQ(Shown(scene), "idle at b:1");
  EXPECT_EQ(scene.jobs().size(), 2);
}

TEST(SceneTest, KeepsTheLastFiguresOfAnEndedRunAndFindsItAgain) {
  Scene scene(client::FoundJob{{.address = "a:1"}, "run"});
  const client::Sighting namesake = ClusterWith("b:1", {JobNamed("run", 1)});
  scene.Update({namesake, ClusterWith("a:1", {JobNamed("run", 1)})});
  scene.SetHistory({{.address = "a:1"}, "run"}, OneStep());

  scene.Update({namesake, {{.address = "a:1"}, absl::UnavailableError("silent")}});
  EXPECT_EQ(scene.shown()->outage, "The cluster does not answer.");
  scene.Update({namesake});
  EXPECT_EQ(Shown(scene), "run at a:1");
  EXPECT_EQ(scene.shown()->outage, "The run has ended.");
  EXPECT_EQ(scene.shown()->history.steps_size(), 1);

  scene.Update({namesake, ClusterWith("a:2", {JobNamed("run")})});
  EXPECT_EQ(Shown(scene), "run at a:2");
  EXPECT_EQ(scene.shown()->outage, "");
}

TEST(SceneTest, ALateHistoryDoesNotLandOnAnotherJob) {
  Scene scene;
  scene.Update({ClusterWith("a:1", {JobNamed("one"), JobNamed("two")})});
  scene.Switch(1);
  scene.SetHistory({{.address = "a:1"}, "one"}, OneStep());
  EXPECT_EQ(scene.shown()->history.steps_size(), 0);
}

}  // namespace
}  // namespace paramd::cli
