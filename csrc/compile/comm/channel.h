// How the hosts exchange a few integers. It never waits for a device.
#pragma once

#include <cstdint>
#include <string>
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
  virtual Integers maximum(Integers values, const std::string& /*purpose*/) { return values; }
  // Takes part in the next such exchange, without waiting for its result.
  virtual void post(Integers /*values*/, const std::string& /*purpose*/) {}

  const int rank, size;
  int64_t waits = 0, posts = 0;  // so far
};

}  // namespace dc
