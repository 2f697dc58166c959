#include "comm/waits.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace dc {

static std::shared_ptr<c10::Event> record_time(at::Device device) {
  if (device.is_cpu()) return nullptr;
  auto event = std::make_shared<c10::Event>(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

void Waits::time(Kind kind, Transfer& transfer, at::Device device) {
  constexpr size_t kMost = 1 << 14;  // a loop may run on without a step
  if (taking_ && taking_->size() > kMost) taking_.reset();
  if (!taking_ || transfer.works.empty()) return transfer.wait();
  const auto start = std::chrono::steady_clock::now();
  const auto before = record_time(device);
  transfer.wait();
  const std::chrono::duration<double> on_host = std::chrono::steady_clock::now() - start;
  taking_->push_back({kind, on_host.count(), before, record_time(device)});
}

void Waits::sample(bool next) {
  if (taking_ && !taking_->empty()) taken_ = std::move(taking_);
  taking_.reset();
  if (next) taking_.emplace();
}

std::optional<Waits::Seconds> Waits::latest() const {
  if (!taken_) return std::nullopt;
  Seconds sums{};
  for (const Wait& wait : *taken_) {
    if (wait.after) wait.after->synchronize();
    sums[wait.kind] += wait.after ? wait.before->elapsedTime(*wait.after) / 1e3 : wait.seconds;
  }
  return sums;
}

}  // namespace dc
