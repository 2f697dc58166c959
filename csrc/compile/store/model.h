// What one model's stores share: its layout, its ranks, and the log that explain() draws.
#pragma once

#include <chrono>
#include <deque>

#include "comm/waits.h"

namespace dc {

struct Slot {
  std::string name;
  int bucket = 0;
  int64_t offset = 0;
  std::vector<int64_t> sizes, strides;
  int64_t part_begin = 0, part_end = 0;  // its elements in this rank's shard
  Tensor param;
  NodePtr accumulator;  // kept alive, because it carries the hook for eager gradients

  int64_t numel() const { return c10::multiply_integers(sizes); }

  // Its place in a whole bucket. Made by hand, since the dispatcher is too slow for every use of every parameter.
  Tensor in(const Tensor& flat) const {
    Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(flat.storage()), flat.key_set(), flat.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, flat.storage_offset() + offset);
    return view;
  }

  // The same, as the user gets it: with a storage object that spans no other slot, and keeps the bucket alive.
  Tensor alone_in(const Tensor& flat) const {
    return at::for_blob(address_in(flat), sizes)
        .strides(strides)
        .context(new c10::Storage(flat.storage()), [](void* bucket) { delete static_cast<c10::Storage*>(bucket); })
        .allocator(c10::GetAllocator(flat.device().type()))
        .options(flat.options())
        .target_device(flat.device())
        .make_tensor();
  }

  void* address_in(const Tensor& flat) const { return static_cast<char*>(flat.data_ptr()) + offset * flat.itemsize(); }

  Tensor part_of(const Tensor& shard) const { return shard.slice(0, part_begin, part_end); }

  // Changing a parameter's dtype or device gives it a new accumulator, and retires the slot.
  bool trainable() const {
    return param.requires_grad() && torch::autograd::impl::try_get_grad_accumulator(param) == accumulator;
  }
};

struct Bucket {
  std::string label;
  int64_t numel = 0;
  at::ScalarType dtype = at::kFloat, reduce_dtype = at::kFloat, accumulate_dtype = at::kFloat;
  std::vector<int> slots;         // by offset
  std::optional<Tensor> weights;  // the whole; with shards_weights the shard, which may be wider than `dtype`
  // The model's, or for weights that only some of those hold, such as experts, just these.
  std::shared_ptr<Collectives> ranks, replicas;
  bool on_host = false;  // the shard lies in host memory, which the device can address
};

struct Event {
  std::string kind;
  int bucket;
  double seconds;
  int64_t gathered_bytes;
};

struct Model {
  std::vector<Slot> slots;
  std::vector<Bucket> buckets;
  bool shards_state, shards_grads, shards_weights, debug;
  at::Device device;
  std::shared_ptr<Collectives> ranks;     // those that share one copy of the state; at stage 0, all
  std::shared_ptr<Collectives> replicas;  // those that own the same shard
  std::shared_ptr<Buffers> buffers = std::make_shared<Buffers>();

  int64_t gathered_bytes = 0, peak_gathered_bytes = 0;
  Waits waits;
  std::deque<Event> events;  // the most recent ones

  bool replicated() const { return replicas->size > 1; }
  Tensor empty(int64_t numel, at::ScalarType dtype) const { return buffers->empty(numel, dtype, device); }

  void note(const char* kind, int bucket = -1) {
    const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    if (events.size() >= 64 * buckets.size() + 64) events.pop_front();
    events.push_back({kind, bucket, now.count(), gathered_bytes});
  }
};

}  // namespace dc
