#include "schedule/coordinator.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "schedule/scheduler.h"

namespace dc {

Fingerprint::Fingerprint(const std::string& text) {
  uint64_t hash = 14695981039346656037ull;
  for (unsigned char letter : text) hash = (hash ^ letter) * 1099511628211ull;
  most = static_cast<int64_t>(hash >> 1);
  negated_least = -most;
}

int Coordinator::enrol(const std::shared_ptr<Scheduler>& scheduler) {
  for (auto entry = schedulers_.begin(); entry != schedulers_.end();) {
    entry = entry->second.expired() ? schedulers_.erase(entry) : std::next(entry);
  }
  schedulers_[++enrolled_] = scheduler;
  return enrolled_;
}

void Coordinator::for_each_scheduler(void (Scheduler::*method)()) {
  for (const auto& [id, weak] : schedulers_) {
    if (const auto scheduler = weak.lock()) (*scheduler.*method)();
  }
}

void Coordinator::finish_plans() { for_each_scheduler(&Scheduler::finish_plan); }

std::shared_ptr<Scheduler> Coordinator::scheduler_of(int64_t id) const {
  const auto entry = schedulers_.find(id);
  if (auto scheduler = entry == schedulers_.end() ? nullptr : entry->second.lock()) return scheduler;
  throw std::runtime_error("rank " + std::to_string(channel->rank) +
                           ": another rank uses a model that this rank has deleted. Keep it on every rank.");
}

Message Coordinator::exchange(const std::string& purpose, Message message, const std::string& detail) {
  message.purpose = Fingerprint(purpose);
  Integers values(sizeof(Message) / sizeof(int64_t));
  std::memcpy(values.data(), &message, sizeof(Message));
  values = channel->maximum(std::move(values), purpose + detail);
  std::memcpy(static_cast<void*>(&message), values.data(), sizeof(Message));
  return message;
}

Message Coordinator::meet(const std::string& purpose, Message message, const std::string& detail) {
  finish_plans();
  for_each_scheduler(&Scheduler::end_forward);
  while (true) {
    const Message reply = exchange(purpose, message, detail);
    if (reply.purpose.same_everywhere()) return reply;
    if (!reply.requester) report_mismatch(purpose + detail);
    scheduler_of(reply.requester)->negotiate();
  }
}

void Coordinator::request(Scheduler& scheduler, int bucket, const std::string& purpose, Message message) {
  finish_plans();
  while (true) {
    const Message reply = exchange(purpose, message);
    if (reply.purpose.same_everywhere() && scheduler.start_forward(bucket, reply.proposal)) return;
    if (reply.requester == message.requester) return scheduler.negotiate(bucket);
    scheduler_of(reply.requester)->negotiate();
  }
}

void Coordinator::compare(const std::string& purpose) {
  if (!exchange(purpose, Message()).purpose.same_everywhere()) report_mismatch(purpose);
}

void Coordinator::report_mismatch(const std::string& doing) {
  constexpr size_t kWidth = 400;  // letters; each rank fills one row
  Integers rows(channel->size * kWidth);
  std::transform(doing.begin(), doing.begin() + std::min(doing.size(), kWidth - 1), &rows[channel->rank * kWidth],
                 [](unsigned char letter) { return letter; });
  rows = channel->maximum(std::move(rows), doing);
  const std::string letters(rows.begin(), rows.end());
  std::map<std::string, std::string> ranks_doing;
  for (int rank = 0; rank < channel->size; ++rank) {
    std::string& ranks = ranks_doing[&letters[rank * kWidth]];
    ranks += (ranks.empty() ? "rank " : ", rank ") + std::to_string(rank);
  }
  std::string report = "rank " + std::to_string(channel->rank) + ": the ranks are at different collective calls.\n";
  for (const auto& [text, ranks] : ranks_doing) report += "  " + ranks + ": " + text + "\n";
  throw std::runtime_error(
      report +
      "Every rank must make the same steps at the same learning rates, the same backwards outside no_sync(), and the "
      "same reads of sharded tensors. To use a value on one rank, get it on all, with deepcompile.full_grads() or "
      "deepcompile.full_state_dict(). " +
      kOneThread);
}

}  // namespace dc
