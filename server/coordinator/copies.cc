#include "server/coordinator/copies.h"

#include <algorithm>
#include <iterator>

namespace paramd::server {

Order Copy::With(v1::Command command) const {
  command.mutable_stamp()->set_job_id(id);
  return {member, std::move(command)};
}

Orders Copies::ToPrimaries(const v1::Command& command) const {
  Orders orders;
  for (const Copy& primary : primaries) orders.push_back(primary.With(command));
  return orders;
}

Orders Copies::ToStandbys(const v1::Command& command) const {
  Orders orders;
  for (const auto& [shard, standby] : standbys) orders.push_back(standby.With(command));
  return orders;
}

Orders Copies::ToAll(const v1::Command& command) const {
  Orders orders = ToPrimaries(command);
  std::ranges::move(ToStandbys(command), std::back_inserter(orders));
  return orders;
}

void Copies::NoteLasting(const Answers& answers) {
  for (std::size_t shard = 0; shard < primaries.size(); ++shard) {
    primaries[shard].why_not_lasting = answers.at(shard).why_not_lasting();
  }
}

}  // namespace paramd::server
