// Statuses for the tests of the live view.
#pragma once

#include <string>
#include <vector>

#include "client/discovery.h"

namespace paramd::cli {

inline v1::JobStatus JobNamed(const std::string& name, int trainers = 0) {
  v1::JobStatus job;
  job.set_name(name);
  job.set_phase("ready");
  job.set_elements(1000);
  job.set_trainable_elements(1000);
  for (int rank = 0; rank < trainers; ++rank) {
    v1::TrainerStatus& trainer = *job.add_trainers();
    trainer.set_label("host pid " + std::to_string(100 + rank));
    trainer.set_rank(rank);
    trainer.add_routes()->set_transport("shm");
  }
  return job;
}

inline client::Sighting ClusterWith(const std::string& address,
                                    const std::vector<v1::JobStatus>& jobs) {
  v1::ClusterStatus cluster;
  cluster.set_restored(true);
  v1::ShardStatus& shard = *cluster.add_shards();
  shard.set_up(true);
  shard.set_reserved_bytes(3 << 20);
  shard.set_limit_bytes(8 << 20);
  shard.set_gpu_reserved_bytes(1 << 20);
  shard.set_gpu_limit_bytes(2 << 20);
  cluster.mutable_jobs()->Add(jobs.begin(), jobs.end());
  return {{.address = address}, cluster};
}

}  // namespace paramd::cli
