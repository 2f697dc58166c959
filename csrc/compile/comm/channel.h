// How the hosts exchange a few integers. It never waits for a device.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace dc {

using Integers = std::vector<int64_t>;

inline constexpr const char* kOneThread = "Train all models from one thread, or give each a process of its own.";

// As it stands, a world of one.
class Channel {
 public:
  explicit Channel(int rank = 0, int size = 1) : rank(rank), size(size) {}
  virtual ~Channel() = default;

  // Each element's maximum over the ranks. `purpose` shows in profiles and errors.
  Integers maximum(Integers values, const std::string& purpose) {
    return holds_back(values) ? values : exchange(std::move(values), purpose);
  }
  // Takes part in the next such exchange, without waiting for its result.
  void post(Integers values, const std::string& purpose) {
    if (!holds_back(values)) start_exchange(std::move(values), purpose);
  }

  const int rank, size;
  int64_t waits = 0, posts = 0;  // so far
  double delay_seconds = 0;      // what an exchange takes in a world of one, which a benchmark lets stand for many
  // While this is set, values are added to it in place of being sent, and each rank gets its own back. If all ranks
  // end up with the same, they have done just what they would have done by talking.
  std::optional<Integers> unsent;

 private:
  virtual Integers exchange(Integers values, const std::string& /*purpose*/) {
    std::this_thread::sleep_for(std::chrono::duration<double>(delay_seconds));
    return values;
  }
  virtual void start_exchange(Integers /*values*/, const std::string& /*purpose*/) {}

  bool holds_back(const Integers& values) {
    if (unsent) unsent->insert(unsent->end(), values.begin(), values.end());
    return unsent.has_value();
  }
};

}  // namespace dc
