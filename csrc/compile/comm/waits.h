// Times how long a device stands still for collectives. That costs host time, so only some steps are sampled.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>

#include "comm/collectives.h"

namespace dc {

class Waits {
 public:
  enum Kind { kGathers, kReductions };
  using Seconds = std::array<double, 2>;  // by kind

  // Waits for the transfer.
  void time(Kind kind, Transfer& transfer, at::Device device) {
    constexpr size_t kMost = 1 << 14;  // a loop may run on without a step
    if (taking_ && taking_->size() > kMost) taking_.reset();
    if (!taking_ || transfer.works.empty()) return transfer.wait();
    const auto start = std::chrono::steady_clock::now();
    const auto before = record_time(device);
    transfer.wait();
    const std::chrono::duration<double> on_host = std::chrono::steady_clock::now() - start;
    taking_->push_back({kind, on_host.count(), before, record_time(device)});
  }

  // Ends the sample that is being taken, if any. With `next`, starts another.
  void sample(bool next) {
    if (taking_ && !taking_->empty()) taken_ = std::move(taking_);
    taking_.reset();
    if (next) taking_.emplace();
  }

  // The latest whole sample. On a GPU the host waits until that step has run.
  std::optional<Seconds> latest() const {
    if (!taken_) return std::nullopt;
    Seconds sums{};
    for (const Wait& wait : *taken_) {
      if (wait.after) wait.after->synchronize();
      sums[wait.kind] += wait.after ? wait.before->elapsedTime(*wait.after) / 1e3 : wait.seconds;
    }
    return sums;
  }

 private:
  static std::shared_ptr<c10::Event> record_time(at::Device device) {
    if (device.is_cpu()) return nullptr;
    auto event = std::make_shared<c10::Event>(device.type(), c10::EventFlag::BACKEND_DEFAULT);
    event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    return event;
  }

  struct Wait {
    Kind kind;
    double seconds;                             // by the host's clock, which tells only on a CPU
    std::shared_ptr<c10::Event> before, after;  // on a GPU
  };
  std::optional<std::vector<Wait>> taking_, taken_;
};

}  // namespace dc
