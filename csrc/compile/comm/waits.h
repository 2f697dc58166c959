// Times how long a device stands still for collectives. That costs host time, so only some steps are sampled.
#pragma once

#include <c10/core/Event.h>

#include <array>

#include "comm/collectives.h"

namespace dc {

class Waits {
 public:
  enum Kind { kGathers, kReductions };
  using Seconds = std::array<double, 2>;  // by kind

  // Waits for the transfer.
  void time(Kind kind, Transfer& transfer, at::Device device);
  // Ends the sample that is being taken, if any. With `next`, starts another.
  void sample(bool next);
  // The latest whole sample. On a GPU the host waits until that step has run.
  std::optional<Seconds> latest() const;

 private:
  struct Wait {
    Kind kind;
    double seconds;                             // by the host's clock, which tells only on a CPU
    std::shared_ptr<c10::Event> before, after;  // on a GPU
  };
  std::optional<std::vector<Wait>> taking_, taken_;
};

}  // namespace dc
