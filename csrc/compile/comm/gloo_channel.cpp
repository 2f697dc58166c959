#include "comm/gloo_channel.h"

#include <thread>

namespace dc {

static std::thread::id last_to_talk;

void check_same_thread_as_meeting() {
  TORCH_CHECK(last_to_talk == std::thread::id() || last_to_talk == std::this_thread::get_id(),
              "two threads are making collective calls at once. ", kOneThread);
}

GlooChannel::GlooChannel(c10d::Backend& gloo)
    : Channel(gloo.getRank(), gloo.getSize()), gloo_(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(&gloo)) {}

Integers GlooChannel::maximum(Integers values, const std::string& purpose) {
  RECORD_USER_SCOPE("deepcompile: agree on " + purpose);
  TORCH_CHECK(gloo_, kGroupDestroyed);
  last_to_talk = std::this_thread::get_id();
  const Tensor ours = at::tensor(values, at::kLong);
  std::vector<Tensor> mine{ours}, theirs{at::empty_like(ours)};
  try {
    // A maximum may count a rank twice, so doubling the distance reaches everyone in log2(size) rounds.
    for (int distance = 1; distance < size && !values.empty(); distance *= 2) {
      auto received = gloo_->recv(theirs, (rank - distance + size) % size, 0);
      gloo_->send(mine, (rank + distance) % size, 0)->wait(timeout);
      received->wait(timeout);
      at::maximum_out(mine[0], mine[0], theirs[0]);
    }
  } catch (const std::exception& error) {
    give_up(c10::str("rank ", rank, ": gave up waiting for the other ranks at ", purpose), error);
  }
  std::copy_n(ours.const_data_ptr<int64_t>(), values.size(), values.begin());
  return values;
}

}  // namespace dc
