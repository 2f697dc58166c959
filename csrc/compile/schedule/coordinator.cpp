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
void Coordinator::end_forwards() { for_each_scheduler(&Scheduler::end_forward); }

std::shared_ptr<Scheduler> Coordinator::scheduler_of(int64_t id) const {
  const auto entry = schedulers_.find(id);
  if (auto scheduler = entry == schedulers_.end() ? nullptr : entry->second.lock()) return scheduler;
  throw std::runtime_error("rank " + std::to_string(channel->rank) +
                           ": another rank uses a model that this rank has deleted. Keep it on every rank.");
}

static Integers as_integers(const Message& message) {
  Integers values(sizeof(Message) / sizeof(int64_t));
  std::memcpy(values.data(), &message, sizeof(Message));
  return values;
}

Message Coordinator::exchange(const std::string& purpose, Message message, const std::string& detail) {
  message.purpose = Fingerprint(purpose);
  std::memcpy(static_cast<void*>(&message), channel->maximum(as_integers(message), purpose + detail).data(),
              sizeof(Message));
  return message;
}

void Coordinator::meet(const std::string& purpose) {
  end_forwards();
  while (!try_to_meet(purpose, Message())) continue;
}

Objections Coordinator::vote(const std::string& purpose, Objections objections) {
  end_forwards();
  Message message;
  message.votes = true;
  message.objections = objections;
  std::optional<Message> reply = try_to_meet(purpose, message);
  message.objections.fill(true);  // serving the others changes what this rank has voted on
  while (!reply) reply = try_to_meet(purpose, message);
  return reply->purpose.same_everywhere() ? reply->objections : message.objections;
}

void Coordinator::settle() {
  Message message;
  message.votes = true;
  while (!try_to_meet("the end of a forward", message)) continue;
}

std::optional<Message> Coordinator::try_to_meet(const std::string& purpose, Message message, const std::string& detail,
                                                int wanted) {
  finish_plans();
  message.outdated = outdated;
  const Message reply = exchange(purpose, message, detail);
  if (reply.announces) {
    const Start& start = expected_.at(point_);
    move_past(start);
    scheduler_of(start.model)->serve(start);
    outdated |= start.backward;
    return std::nullopt;
  }
  // Every rank has seen this reply, so they can change what they expect.
  if (reply.outdated || !reply.purpose.same_everywhere()) expect_nothing();
  if (!reply.purpose.same_everywhere() && reply.requester) {
    scheduler_of(reply.requester)->negotiate(reply.requester == message.requester ? wanted : -1);
    return std::nullopt;
  }
  if (!reply.purpose.same_everywhere() && reply.votes) return message.votes ? std::optional(reply) : std::nullopt;
  if (!reply.purpose.same_everywhere() || reply.missed_backward) {
    report_mismatch(purpose + detail + (message.missed_backward ? ", one backward behind" : ""));
  }
  return reply;
}

bool Coordinator::announce(const std::string& occasion, const std::string& purpose) {
  finish_plans();
  const auto entry = expected_.find(point_);
  if (entry == expected_.end() || entry->second.occasion != occasion) return false;
  Message message;
  message.announces = true;
  channel->post(as_integers(message), purpose);
  move_past(entry->second);
  scheduler_of(entry->second.model)->follow(entry->second);
  return true;
}

void Coordinator::move_past(const Start& start) {
  constexpr int kMostBackwards = 1024;  // bounds the number of points
  point_ = {Fingerprint(start.occasion).most, std::min(point_.second + start.backward, kMostBackwards)};
}

void Coordinator::expect_again(const Start& start) {
  expected_.insert_or_assign(point_, start);
  move_past(start);
}

void Coordinator::expect_nothing() {
  expected_.clear();
  outdated = false;
}

void Coordinator::compare(const std::string& purpose) {
  if (!exchange(purpose, Message()).purpose.same_everywhere()) report_mismatch(purpose);
}

void Coordinator::report_mismatch(const std::string& doing) {
  expect_nothing();
  for_each_scheduler(&Scheduler::forget_served);
  constexpr size_t kWidth = 400;  // letters; each rank fills one row
  Integers rows(channel->size * kWidth);
  std::transform(doing.begin(), doing.begin() + std::min(doing.size(), kWidth - 1), &rows[channel->rank * kWidth],
                 [](unsigned char letter) { return letter; });
  rows = channel->maximum(std::move(rows), doing);
  const std::string letters(rows.begin(), rows.end());
  std::map<std::string, std::string> ranks_doing;
  std::vector<std::string> texts;  // by their lowest rank
  for (int rank = 0; rank < channel->size; ++rank) {
    std::string& ranks = ranks_doing[&letters[rank * kWidth]];
    if (ranks.empty()) texts.push_back(&letters[rank * kWidth]);
    ranks += (ranks.empty() ? "rank " : ", rank ") + std::to_string(rank);
  }
  std::string report = "rank " + std::to_string(channel->rank) + ": the ranks are at different collective calls.\n";
  for (const std::string& text : texts) report += "  " + ranks_doing[text] + ": " + text + "\n";
  throw std::runtime_error(
      report +
      "Every rank must make the same steps at the same learning rates, the same backwards (at stages 0 and 1, "
      "those outside no_sync()), and the same reads of sharded tensors. To use weights on one rank, enter "
      "deepcompile.gathered() on all, and test the rank inside it. Or get the values on all, with "
      "deepcompile.full_state_dict() or deepcompile.full_grads(). " +
      kOneThread);
}

}  // namespace dc
