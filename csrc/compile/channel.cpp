#include "channel.h"

#include "runtime.h"

namespace dc {

Channel::Channel(c10d::ProcessGroup* data, bool gloo, c10d::Backend* control)
    : group(data, gloo), control_(c10::intrusive_ptr<c10d::Backend>::unsafe_reclaim_from_nonowning(control)) {}

int Channel::enrol(const std::shared_ptr<Runtime>& runtime) {
  for (auto entry = runtimes_.begin(); entry != runtimes_.end();) {
    entry = entry->second.expired() ? runtimes_.erase(entry) : std::next(entry);
  }
  runtimes_[++enrolled_] = runtime;
  return enrolled_;
}

void Channel::exchange(const Tensor& values, const std::string& purpose) const {
  if (!control_ || values.numel() == 0) return;
  RECORD_USER_SCOPE("deepcompile: agree on " + purpose);
  // A maximum may count a rank twice, so doubling the distance reaches everyone in log2(size) rounds.
  std::vector<Tensor> mine{values}, theirs{at::empty_like(values)};
  try {
    for (int distance = 1; distance < group.size; distance *= 2) {
      auto received = control_->recv(theirs, (group.rank - distance + group.size) % group.size, 0);
      control_->send(mine, (group.rank + distance) % group.size, 0)->wait();
      received->wait();
      at::maximum_out(mine[0], mine[0], theirs[0]);
    }
  } catch (const std::exception& error) {
    TORCH_CHECK(false, "rank ", group.rank, ": gave up waiting for the other ranks at ", purpose, kWhyRanksGoMissing,
                error.what());
  }
}

Channel::Header Channel::post(const std::string& purpose, int64_t requester, Fields fields,
                              const std::string& detail) const {
  const int64_t hash = fingerprint(purpose);
  Header header{hash, -hash, requester, fields};
  if (control_) exchange(at::from_blob(&header, {sizeof(Header) / sizeof(int64_t)}, at::kLong), purpose + detail);
  return header;
}

void Channel::report_mismatch(const std::string& doing) const {
  constexpr int64_t kWidth = 400;
  const Tensor texts = at::zeros({group.size, kWidth}, at::kByte);
  char* rows = static_cast<char*>(texts.data_ptr());
  doing.copy(rows + group.rank * kWidth, kWidth - 1);
  exchange(texts, doing);
  std::map<std::string, std::string> ranks_doing;
  for (int rank = 0; rank < group.size; ++rank) {
    std::string& ranks = ranks_doing[rows + rank * kWidth];
    ranks += c10::str(ranks.empty() ? "rank " : ", rank ", rank);
  }
  std::string report;
  for (const auto& [text, ranks] : ranks_doing) report += c10::str("  ", ranks, ": ", text, "\n");
  TORCH_CHECK(false, "rank ", group.rank, ": the ranks are at different collective calls, so nothing was sent.\n",
              report,
              "Every rank must make the same steps at the same learning rates, the same backwards outside no_sync(), "
              "and the same reads of sharded tensors. To use a value on one rank, get it on all, with "
              "deepcompile.full_grads() or deepcompile.full_state_dict(). ",
              kOneThread);
}

void Channel::check_turn() const {
  TORCH_CHECK(!control_ || last_to_meet_ == std::this_thread::get_id(), "rank ", group.rank,
              ": two threads are making collective calls at once. ", kOneThread);
}

void Channel::finish_plans() {
  for (const auto& [id, weak] : runtimes_) {
    if (auto runtime = weak.lock()) runtime->finish_plan();
  }
}

std::shared_ptr<Runtime> Channel::requester_of(const Header& header) const {
  const auto entry = runtimes_.find(header.requester);
  auto runtime = entry == runtimes_.end() ? nullptr : entry->second.lock();
  TORCH_CHECK(runtime, "rank ", group.rank,
              ": another rank uses a stage-3 model that this rank has deleted. Keep it on every rank.");
  return runtime;
}

Channel::Fields Channel::meet(const std::string& purpose, Fields fields, const std::string& detail) {
  PlainMode plain;
  last_to_meet_ = std::this_thread::get_id();
  finish_plans();
  for (const auto& [id, weak] : runtimes_) {
    if (auto runtime = weak.lock()) runtime->end_forward();
  }
  while (true) {
    const Header header = post(purpose, 0, fields, detail);
    if (header.unanimous()) return header.fields;
    if (!header.requester) report_mismatch(purpose + detail);
    requester_of(header)->negotiate();
  }
}

void Channel::request(Runtime& runtime, int bucket) {
  last_to_meet_ = std::this_thread::get_id();
  finish_plans();
  const std::string purpose = c10::str("the all-gather of ", runtime.label(bucket), " of model ", runtime.id,
                                       runtime.in_backward() ? " in backward" : "");
  while (true) {
    const Header header = post(purpose, runtime.id, {runtime.forward_proposal()}, "");
    if (header.unanimous() && runtime.start_forward(bucket, header.fields[0])) return;
    if (header.requester == runtime.id) return runtime.negotiate(bucket);
    requester_of(header)->negotiate();
  }
}

void Channel::compare(const std::string& purpose) {
  if (!post(purpose, 0, {}, "").unanimous()) report_mismatch(purpose);
}

}  // namespace dc
