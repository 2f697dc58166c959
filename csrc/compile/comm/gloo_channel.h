// The channel between real hosts: a gloo group of its own, whatever carries the tensors.
#pragma once

#include <unistd.h>

#include <future>

#include "comm/channel.h"
#include "comm/collectives.h"

namespace dc {

inline std::thread::id last_to_talk;

// For a collective that follows a meeting. Raises if another thread has talked to the ranks in between, since
// they might order the two threads differently.
inline void check_same_thread_as_meeting() {
  TORCH_CHECK(last_to_talk == std::thread::id() || last_to_talk == std::this_thread::get_id(),
              "two threads are making collective calls at once. ", kOneThread);
}

// A maximum may count a rank twice, so doubling the distance reaches everyone in log2(size) rounds.
inline void spread_maximum(c10d::Backend& gloo, Integers& values, std::chrono::milliseconds timeout) {
  const int rank = gloo.getRank(), size = gloo.getSize();
  const Tensor ours = at::tensor(values, at::kLong);  // gloo may still hold it after a timeout
  std::vector<Tensor> mine{ours}, theirs{at::empty_like(ours)};
  for (int distance = 1; distance < size && !values.empty(); distance *= 2) {
    const auto received = gloo.recv(theirs, (rank - distance + size) % size, 0);
    gloo.send(mine, (rank + distance) % size, 0)->wait(timeout);
    received->wait(timeout);
    at::maximum_out(mine[0], mine[0], theirs[0]);
  }
  std::copy_n(ours.const_data_ptr<int64_t>(), values.size(), values.begin());
}

class GlooChannel final : public Channel {
 public:
  explicit GlooChannel(c10d::Backend& gloo)
      : Channel(gloo.getRank(), gloo.getSize()), gloo_(c10::intrusive_ptr<c10d::Backend>::reclaim_copy(&gloo)) {}

  void close() {
    if (getpid() != process_) return;  // a forked child has none of gloo's threads to end
    if (posted_.valid()) posted_.wait_for(std::chrono::seconds(1));
    gloo_.reset();
  }

  // Opens the connections that a channel on it will use.
  static void connect(c10d::Backend& gloo) {
    Integers greeting(1);
    spread_maximum(gloo, greeting, {});
  }

  std::chrono::milliseconds timeout{0};  // zero is the group's own

 private:
  Integers exchange(Integers values, const std::string& purpose) override {
    RECORD_USER_SCOPE("deepcompile: agree on " + purpose);
    ++waits;
    return exchange_of(std::move(values), purpose)();
  }

  void start_exchange(Integers values, const std::string& purpose) override {
    std::packaged_task<Integers()> task(exchange_of(std::move(values), purpose));
    posted_ = task.get_future();
    ++posts;
    std::thread(std::move(task)).detach();  // a rank that raises must not wait for it
  }

  // For any thread to run. It starts once what was posted before it is over.
  std::function<Integers()> exchange_of(Integers values, const std::string& purpose) {
    TORCH_CHECK(gloo_, kGroupDestroyed);
    last_to_talk = std::this_thread::get_id();
    return [gloo = gloo_, earlier = std::exchange(posted_, {}), values, purpose, timeout = timeout]() mutable {
      if (earlier.valid()) std::exchange(earlier, {}).get();
      try {
        spread_maximum(*gloo, values, timeout);
      } catch (const std::exception& error) {
        give_up(gloo->getRank(), "the other ranks at " + purpose, error);
      }
      gloo.reset();  // or a posted exchange's future would keep it open
      return values;
    };
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  std::shared_future<Integers> posted_;  // the latest
  const pid_t process_ = getpid();
};

}  // namespace dc
