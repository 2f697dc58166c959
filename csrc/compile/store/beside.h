// A stream for copies from and to host memory, beside the one that computes.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include "common.h"

namespace dc {

class Beside {
 public:
  explicit Beside(at::Device device) : device_(device) {}

  // Starts `copies` behind all that the current stream has queued. Calling the result makes the current stream wait
  // for them, and `used` lives until then. A CPU makes them at once.
  std::function<void()> start(const std::function<void()>& copies, std::vector<Tensor> used) {
    if (device_.is_cpu()) return copies(), nullptr;
    const c10::impl::VirtualGuardImpl streams(device_.type());
    if (!stream_) stream_ = streams.getStreamFromGlobalPool(device_, /*isHighPriority=*/true);
    c10::Event ready(device_.type());
    ready.record(streams.getStream(device_));
    ready.block(*stream_);
    const c10::StreamGuard guard(*stream_);
    copies();
    const auto done = std::make_shared<c10::Event>(device_.type());
    done->record(*stream_);
    return [done, device = device_, used = std::move(used)] {
      done->block(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    };
  }

 private:
  at::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace dc
