#include "server/coordinator/catalog.h"

#include "tests/cc/expect.h"
#include "tests/cc/scratch.h"

namespace paramd::server {
namespace {

v1::CatalogEntry EntryNamed(const std::string& job) {
  v1::CatalogEntry entry;
  entry.set_job(job);
  return entry;
}

absl::Status RecordStepNumber(Catalog& catalog, std::uint64_t step) {
  v1::StepOutcome outcome;
  outcome.set_step(step);
  return catalog.PutStep("kept", outcome);
}

TEST(Catalog, OutlastsADiskThatTakesNoWrites) {
  const test::ScratchDirectory scratch;
  auto catalog = Catalog::Open(scratch / "catalog").value();
  for (const char* job : {"kept", "deleted"}) ASSERT_OK(catalog->PutJob(EntryNamed(job)));
  ASSERT_OK(RecordStepNumber(*catalog, 1));
  {
    const test::FileSizeLimit limit(0);
    EXPECT_FALSE(RecordStepNumber(*catalog, 2).ok());
    EXPECT_OK(RecordStepNumber(*catalog, 3));  // The failure is reported once.
    catalog.reset();
    catalog = Catalog::Open(scratch / "catalog").value();
    EXPECT_EQ(catalog->Contents()->jobs.size(), 2);
    EXPECT_OK(catalog->DeleteJob("deleted"));
    EXPECT_OK(catalog->PutEpoch(7));
    EXPECT_OK(RecordStepNumber(*catalog, 4));
  }
  catalog.reset();
  const CatalogContents contents = Catalog::Open(scratch / "catalog").value()->Contents().value();
  EXPECT_EQ(contents.epoch, 7);
  ASSERT_EQ(contents.jobs.size(), 1);
  EXPECT_EQ(contents.jobs[0].step(), 4);
  EXPECT_FALSE(std::filesystem::exists(scratch / "catalog/LOG"));
}

}  // namespace
}  // namespace paramd::server
