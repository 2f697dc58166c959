// Memory for whole buckets and their shards.
#pragma once

#include <map>
#include <mutex>

#include "common.h"

namespace dc {

// A GPU's allocator keeps what is freed. On a CPU this does, because faulting in fresh pages each step costs
// more than sending them. It never holds much more than was once in use at a time.
class Buffers : public std::enable_shared_from_this<Buffers> {
 public:
  Tensor empty(int64_t numel, at::ScalarType dtype, at::Device device) {
    const auto options = at::device(device).dtype(dtype);
    if (!device.is_cpu()) return at::empty({numel}, options);
    const int64_t bytes = numel * c10::elementSize(dtype);
    Tensor block = take_idle(bytes);
    if (!block.defined()) block = at::empty({bytes}, at::kByte);
    const auto give_back = [block, pool = weak_from_this()](void*) {
      if (const auto buffers = pool.lock()) {
        const std::lock_guard lock(buffers->mutex_);
        buffers->idle_.emplace(block.numel(), block);
      }
    };
    return at::from_blob(block.data_ptr(), {numel}, give_back, options);
  }

 private:
  // An idle block that fits. If there is none, frees those too small that a new one replaces.
  Tensor take_idle(int64_t bytes) {
    std::multimap<int64_t, Tensor> replaced;  // freed after the lock is released
    const std::lock_guard lock(mutex_);
    const auto fitting = idle_.lower_bound(bytes);
    if (fitting != idle_.end() && fitting->first < 2 * bytes) return std::move(idle_.extract(fitting).mapped());
    for (int64_t freed = 0; freed < bytes && idle_.begin() != fitting;) {
      freed += replaced.insert(idle_.extract(idle_.begin()))->first;
    }
    return {};
  }

  // Any thread may free a tensor. Never held across a call of torch: that can run Python, which frees tensors too.
  std::mutex mutex_;
  std::multimap<int64_t, Tensor> idle_;  // by size
};

}  // namespace dc
