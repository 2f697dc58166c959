#include "autograd/runtime.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

namespace dc {
namespace {

// Makes `next` the current stream, after all that the current one has queued. Returns that one.
c10::Stream hand_over_to(c10::Stream next) {
  const c10::Stream previous = c10::impl::VirtualGuardImpl(next.device_type()).exchangeStream(next);
  c10::Event queued(next.device_type());
  queued.record(previous);
  queued.block(next);
  return previous;
}

std::vector<Scheduler::Bucket> schedule_of(const Model& model) {
  std::vector<Scheduler::Bucket> buckets;
  for (const Bucket& bucket : model.buckets) {
    buckets.push_back({bucket.label, bucket.numel * static_cast<int64_t>(c10::elementSize(bucket.dtype))});
  }
  return buckets;
}

}  // namespace

std::optional<c10::Stream> current_stream(at::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

StreamGuard::StreamGuard(const Runtime& runtime) {
  ++runtime.entries;
  if (current_stream(runtime.model.device) != runtime.stream) caller_ = hand_over_to(*runtime.stream);
}

StreamGuard::~StreamGuard() {
  if (caller_) hand_over_to(*caller_);
}

Runtime::Runtime(std::shared_ptr<Coordinator> coordinator, Model described, Callbacks callbacks)
    : model(std::move(described)),
      mirror(model, gradients, callbacks.make_stand_ins),
      scheduler(std::move(coordinator), schedule_of(model), model.shards_weights, model.replicated(), model.debug),
      stream(current_stream(model.device)),
      took_eager_path(model.slots.size()),
      callbacks_(std::move(callbacks)),
      deliveries_(model.slots.size()) {}

Runtime::~Runtime() { std::for_each(handles.begin(), handles.end(), forget_handle); }

Phase Runtime::phase() const {
  const bool backward_runs = !backward_.expired() && torch::autograd::get_current_graph_task_id() != -1;
  return backward_runs || phase_ == Phase::kFlushing ? phase_ : Phase::kIdle;
}

bool Runtime::is_trainable(int bucket) const {
  const std::vector<int>& slots = model.buckets[bucket].slots;
  return std::any_of(slots.begin(), slots.end(), [&](int slot) { return model.slots[slot].trainable(); });
}

// Another model's call may lead to these, so each takes the guard.
void Runtime::gather(int bucket) {
  const StreamGuard guard(*this);
  weights.gather(bucket);
}

void Runtime::release(int bucket, bool still_read) {
  const StreamGuard guard(*this);
  weights.release(bucket, still_read);
}

void Runtime::reduce(int bucket, bool serving) {
  const StreamGuard guard(*this);
  (serving ? served_ : gradients).reduce(bucket);
}

void Runtime::merge(int bucket, bool serving) {
  const StreamGuard guard(*this);
  (serving ? served_ : gradients).merge(bucket);
}

void Runtime::discard_served() {
  const StreamGuard guard(*this);
  for (const int bucket : c10::irange(model.buckets.size())) served_.clear(bucket);
}

void Runtime::shard_changed(int bucket) {
  if (model.shards_weights) return scheduler.drop(bucket);
  if (model.shards_state) weights.gather_in_place(bucket);
}

void Runtime::begin_backward(const std::shared_ptr<void>& backward, const std::function<bool(const Slot&)>& expected) {
  if (callbacks_.before_backward) callbacks_.before_backward();
  take_user_changes();
  gradients.apply_scale();
  gradients.first_non_finite = -1;
  mirror.expose_stand_ins([&](int slot) { return model.slots[slot].trainable(); });
  backward_ = backward;
  phase_ = sync || model.shards_grads ? Phase::kBackward : Phase::kLocalBackward;
  for (const int index : c10::irange(model.buckets.size())) {
    gradients[index].stays_local = phase_ == Phase::kLocalBackward || (!sync && scheduler.bucket(index).stays_local);
  }
  needs_flush = true;
  ++backwards;
  model.note("backward");
  std::vector<int> missing(model.buckets.size());
  std::string trainable;
  for (const int index : c10::irange(model.slots.size())) {
    const Slot& slot = model.slots[index];
    gradients.marks[index].reached = false;
    deliveries_[index].made = 0;
    deliveries_[index].complete = !slot.trainable() || (!reentrant_ && !expected(slot));
    missing[slot.bucket] += !deliveries_[index].complete;
    trainable += slot.trainable() ? 't' : 'f';
  }
  if (phase_ == Phase::kLocalBackward) return;
  scheduler.begin_backward(missing, trainable, sync);
  gradients.take_over(served_);
}

void Runtime::delivered(int slot) {
  Deliveries& deliveries = deliveries_[slot];
  if (++deliveries.made < deliveries.expected || std::exchange(deliveries.complete, true)) return;
  if (phase_ == Phase::kBackward) scheduler.delivered(model.slots[slot].bucket);
}

void Runtime::end_backward(bool nested) {
  reentrant_ = nested || (reentrant_ && backwards > 1);
  std::vector<Tensor> cleared;  // after their last gradient, which is the same as after backward
  for (const int slot : c10::irange(model.slots.size())) {
    const Tensor& param = model.slots[slot].param;
    if (mirror.is_replaced(slot)) param.grad().defined() ? mirror.take_replacement(slot) : cleared.push_back(param);
    if (deliveries_[slot].made > 0) deliveries_[slot].expected = deliveries_[slot].made;
    // A custom backward that returned nothing for it may have added to its plain gradient, unseen through .data.
    const GradientStore::Marks& marks = gradients.marks[slot];
    edited_apart_ |= !model.shards_state && deliveries_[slot].made > 0 && marks.has_grad && !marks.reached;
  }
  for (const int index : c10::irange(model.buckets.size())) gradients[index].stays_local = false;
  edited_apart_ |= mirror.take_uneven_edits();
  if (phase_ == Phase::kLocalBackward) {
    phase_ = Phase::kIdle;
    return;
  }
  scheduler.end_backward();
  agree_on_gradients("the end of a backward", sync, false);
  scheduler.drop_all();
  phase_ = Phase::kIdle;
  if (sync) callbacks_.on_reduced();
  if (!reductions_run_on) gradients.receive_all();
  mirror.expose_reduced();
  for (const Tensor& param : cleared) param.mutable_grad().reset();
  model.note("backward done");
  if (model.debug) callbacks_.check_finite(gradients.first_non_finite);
}

bool Runtime::flush(const std::string& purpose, bool flag) {
  TORCH_CHECK(phase() == Phase::kIdle, "rank ", model.ranks->job_rank, ": ", purpose,
              " came during backward, when gradients are not reduced yet. Move it after backward(), or into a "
              "hook from register_post_accumulate_grad_hook(). A custom backward must return its gradients, and "
              "DDP must not wrap the model.");
  take_user_changes();
  const bool anywhere = agree_on_gradients(purpose, true, flag);
  gradients.receive_all();
  mirror.expose_reduced();
  return anywhere;
}

bool Runtime::agree_on_gradients(const std::string& purpose, bool syncs, bool flag) {
  const auto restore =
      c10::make_scope_exit([this, before = std::exchange(phase_, Phase::kFlushing)] { phase_ = before; });
  Message message;
  std::string held;
  Integers used;
  for (const int slot : c10::irange(model.slots.size())) {
    held += gradients.marks[slot].has_grad ? '1' : '0';
    used.push_back(gradients.marks[slot].used);
  }
  message.state = Fingerprint(held);
  message.used = Fingerprint({used.begin(), used.end()});
  message.syncs = syncs;
  message.edited_apart = std::exchange(edited_apart_, false);
  message.flag = flag;
  const Message reply = scheduler.flush(purpose, message);
  TORCH_CHECK(reply.state.same_everywhere(), "rank ", model.ranks->job_rank, ": at ", purpose,
              ", the ranks have cleared different gradients. Call zero_grad() on every rank alike.");
  if (!reply.used.same_everywhere()) used = scheduler.channel().maximum(std::move(used), purpose);
  for (const int slot : c10::irange(model.slots.size())) {
    GradientStore::Marks& marks = gradients.marks[slot];
    marks.used = marks.sent = false;
    if (used[slot]) marks.has_grad = marks.reached = true;
  }
  if (reply.edited_apart) gradients.average_again();
  needs_flush = scheduler.holds_back() && !reply.syncs;
  return reply.flag;
}

// Never waits for a call that another rank has yet to make.
void Runtime::notice_cleared() {
  if (phase() != Phase::kIdle) return;
  if (std::exchange(phase_, Phase::kIdle) != Phase::kIdle) {
    scheduler.abandon_backward();
    mirror.mark_damaged();
  }
  mirror.notice_cleared();
}

void Runtime::take_user_changes() {
  notice_cleared();
  needs_flush |= mirror.take_assigned();
  if (needs_flush) mirror.expose_stand_ins([&](int slot) { return gradients.marks[slot].used; });
}

void Runtime::zero_grad(int slot) {
  if (phase() != Phase::kIdle) return gradients.discard_local(slot);
  if (phase_ != Phase::kIdle) notice_cleared();
  mirror.zero(slot);
}

Tensor Runtime::wait_grad(int index) {
  const Slot& slot = model.slots[index];
  TORCH_CHECK(!needs_flush, "wait_grad ran before the gradient of ", slot.name,
              " was complete. Put it in the graph of kind 'reduced', which runs at the end of backward.");
  if (!gradients.marks[index].has_grad)
    return at::empty({0}, at::device(model.device).dtype(model.buckets[slot.bucket].dtype));
  gradients.receive(slot.bucket);
  return slot.part_of(gradients[slot.bucket].reduced);
}

}  // namespace dc
