#include "runtime.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <chrono>

namespace dc {
namespace {

std::optional<c10::Stream> current_stream(at::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Makes `next` the current stream, after all that the current one has queued. Returns that one.
c10::Stream hand_over_to(c10::Stream next) {
  const c10::Stream previous = c10::impl::VirtualGuardImpl(next.device_type()).exchangeStream(next);
  c10::Event queued(next.device_type());
  queued.record(previous);
  queued.block(next);
  return previous;
}

}  // namespace

Inside::Inside(const Runtime& runtime) {
  if (current_stream(runtime.device) != runtime.stream) caller_ = hand_over_to(*runtime.stream);
}

Inside::~Inside() {
  if (caller_) hand_over_to(*caller_);
}

// Made by hand: it is called for every use of every parameter and is worth keeping out of the dispatcher.
Tensor Slot::in(const Tensor& flat) const {
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(flat.storage()), flat.key_set(), flat.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, flat.storage_offset() + offset);
  return view;
}

bool Slot::trainable() const {
  // Changing a parameter's dtype or device gives it a new accumulator, and retires the slot.
  return param.requires_grad() && torch::autograd::impl::try_get_grad_accumulator(param) == accumulator;
}

bool Slot::replaced() const {
  const Tensor& grad = param.grad();
  return shown.defined() && (!grad.is_same(shown) || (shown_data && grad.storage().data() != shown_data));
}

Runtime::Runtime(std::shared_ptr<Channel> channel, int stage, bool debug, at::Device device)
    : channel(std::move(channel)), stage(stage), debug(debug), device(device), stream(current_stream(device)) {}

std::shared_ptr<Runtime> Runtime::create(std::shared_ptr<Channel> channel, int stage, bool debug, at::Device device,
                                         std::vector<Slot> slots, std::vector<Bucket> buckets, Callbacks callbacks) {
  PlainMode plain;
  auto runtime = std::make_shared<Runtime>(channel, stage, debug, device);
  runtime->id = channel->enrol(runtime);
  runtime->slots = std::move(slots);
  runtime->buckets = std::move(buckets);
  runtime->callbacks_ = std::move(callbacks);
  for (const int slot : c10::irange(runtime->slots.size())) {
    runtime->buckets[runtime->slots[slot].bucket].slots.push_back(slot);
    runtime->handles.push_back(new_handle(runtime, slot));
  }
  for (Bucket& bucket : runtime->buckets) {
    const auto place = [&](int slot) { return std::pair(runtime->slots[slot].offset, runtime->slots[slot].numel()); };
    std::sort(bucket.slots.begin(), bucket.slots.end(), [&](int a, int b) { return place(a) < place(b); });
  }
  // Until a backward has been seen, buckets go in layout order. Stage 3 negotiates its first one instead.
  for (const int bucket : c10::irange(stage < 3 ? runtime->buckets.size() : 0)) {
    runtime->backward_history_.agreed.push_back(ready(bucket));
  }
  return runtime;
}

Runtime::~Runtime() {
  for (const Tensor& handle : handles) forget_handle(handle);
  for (Slot& slot : slots) {
    const bool lazy = slot.shown.defined() && !slot.shown_data;
    if (lazy && slot.param.grad().is_same(slot.shown)) slot.param.mutable_grad().reset();
  }
}

void Runtime::note(const char* kind, int bucket) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  if (events.size() >= 64 * buckets.size() + 64) events.pop_front();
  events.push_back({kind, bucket, now.count(), gathered_bytes});
}

}  // namespace dc
