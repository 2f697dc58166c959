// The path of a gradient: into its slot, through a collective, and out to param.grad.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include "runtime.h"

namespace dc {

bool Runtime::in_backward() const {
  return began_ && !backward_.expired() && torch::autograd::get_current_graph_task_id() != -1;
}

void Runtime::begin_backward(const std::shared_ptr<void>& backward, const std::function<bool(const Slot&)>& expected) {
  if (callbacks_.before_backward) callbacks_.before_backward();
  take_user_changes();
  apply_scale();
  show_lazy_grads([](const Slot& slot) { return slot.trainable(); });
  backward_ = backward;
  began_ = unsettled = true;
  communicating_ = sync || stage >= 2;
  first_non_finite_ = -1;
  ++backwards;
  note("backward", -1);
  for (Bucket& bucket : buckets) bucket.incomplete = 0;
  for (Slot& slot : slots) {
    slot.deliveries = 0;
    slot.reached = false;
    slot.complete = !slot.trainable() || (!reentrant_ && !expected(slot));
    buckets[slot.bucket].incomplete += !slot.complete;
  }
  if (communicating_) start_backward();
}

void Runtime::check_shape(int index, at::IntArrayRef sizes) const {
  const Slot& slot = slots[index];
  const auto shape = [](at::IntArrayRef dims) { return "(" + c10::Join(", ", dims) + (dims.size() == 1 ? ",)" : ")"); };
  TORCH_CHECK(slot.param.sizes() == at::IntArrayRef(slot.sizes), slot.name, " was resized from ", shape(slot.sizes),
              " to ", shape(slot.param.sizes()), " after prepare() or its first backward. Resize it before that.");
  TORCH_CHECK(sizes == at::IntArrayRef(slot.sizes), "rank ", channel->group.rank, ": the gradient of ", slot.name,
              " has shape ", shape(sizes), ", but the parameter has ", shape(slot.sizes),
              ".\nCheck the custom backward that produces it.");
}

Tensor Runtime::local_slot(int index) {
  Bucket& bucket = buckets[slots[index].bucket];
  if (!bucket.local.defined()) {
    bucket.local = buffers_->empty(bucket.numel, bucket.reduce_dtype, device);
    if (debug) bucket.local.fill_(NAN);
  }
  return slots[index].in(bucket.local);
}

void Runtime::wrote(int index, const Tensor& target) {
  slots[index].written = slots[index].used = slots[index].reached = true;
  if (debug && first_non_finite_ < 0 && !target.isfinite().all().item<bool>()) first_non_finite_ = index;
}

void Runtime::discard_local(int index) {
  Slot& slot = slots[index];
  TORCH_CHECK(!slot.has_grad && !slot.sent, "rank ", channel->group.rank, ": ", slot.name,
              ".grad was replaced or cleared during backward, when a part of it had already been reduced. Let the "
              "custom backward return the gradient, or make the change after backward().");
  slot.written = slot.used = slot.reached = false;
}

// During backward, what the user puts in param.grad takes the place of this rank's gradient so far.
void Runtime::take_replacement(int index) {
  Slot& slot = slots[index];
  if (!slot.replaced()) return;
  discard_local(index);
  slot.shown.reset();
  if (slot.param.grad().defined()) take_assigned(index);
  show_lazy_grads([&](const Slot& other) { return &other == &slot; });
}

void Runtime::take_assigned(int index) {
  Slot& slot = slots[index];
  const Tensor grad = slot.param.grad();
  TORCH_CHECK(!grad.key_set().has(c10::DispatchKey::Python), "rank ", channel->group.rank, ": ", slot.name,
              ".grad was set to a sharded gradient that is no longer its own. Assign a clone() instead.");
  add_grad(index, grad);
  slot.assigned = EditWatch(grad);
  unsettled = true;
}

void Runtime::add_grad(int index, const Tensor& grad) {
  take_replacement(index);
  check_shape(index, grad.sizes());
  Tensor target = local_slot(index);
  const double share = channel->group.local_share();
  if (slots[index].written) {
    target.add_(grad, share);
  } else if (grad.layout() != at::kStrided) {
    target.zero_().add_(grad, share);
  } else if (share != 1 && grad.scalar_type() == target.scalar_type()) {
    at::mul_out(target, grad, at::scalar_tensor(share, at::kDouble));  // a Scalar would go through a temporary
  } else {
    target.copy_(grad);
    if (share != 1) target.mul_(share);
  }
  wrote(index, target);
}

void Runtime::add_product(int index, const Tensor& left, const Tensor& right) {
  take_replacement(index);
  check_shape(index, {left.size(0), right.size(1)});
  Tensor target = local_slot(index);
  const bool accumulate = slots[index].written;
  const double share = channel->group.local_share();
  if (target.scalar_type() == left.scalar_type()) {
    accumulate || share != 1 ? target.addmm_(left, right, accumulate ? 1 : 0, share) : at::mm_out(target, left, right);
  } else if (device.is_cuda() && share == 1 && target.scalar_type() == at::kFloat && left.element_size() == 2 &&
             target.is_contiguous()) {
    accumulate ? at::addmm_out(target, target, left, right, at::kFloat) : at::mm_out(target, left, right, at::kFloat);
  } else {
    return add_grad(index, at::mm(left, right));
  }
  wrote(index, target);
}

void Runtime::mark_complete(Slot& slot) {
  if (std::exchange(slot.complete, true)) return;
  if (--buckets[slot.bucket].incomplete == 0 && communicating_) backward_history_.record(ready(slot.bucket));
}

void Runtime::delivered(int index) {
  Slot& slot = slots[index];
  if (++slot.deliveries < slot.expected_deliveries) return;
  mark_complete(slot);
  if (communicating_) advance();
}

bool Runtime::dirty(const Bucket& bucket) const {
  return std::any_of(bucket.slots.begin(), bucket.slots.end(), [&](int slot) { return slots[slot].written; });
}

// Sends whatever the bucket holds. A gradient that comes later starts a new local buffer, which the ranks
// reduce when they settle: a wrong guess at completeness costs time, never a gradient.
void Runtime::launch_reduce(int index) {
  constexpr size_t kMostInFlight = 2;
  Bucket& bucket = buckets[index];
  const Group& group = channel->group;
  if (debug) channel->compare("the reduction of " + bucket.label);
  receive(index);
  local_slot(bucket.slots.front());
  const Tensor local = std::exchange(bucket.local, {});

  std::vector<Tensor> gaps;
  int64_t filled = 0;
  const auto skip_to = [&](int64_t offset) {
    if (offset > filled) gaps.push_back(local.slice(0, filled, offset));
  };
  for (const int member : bucket.slots) {
    if (!std::exchange(slots[member].written, false)) continue;
    slots[member].sent = true;
    skip_to(slots[member].offset);
    filled = slots[member].offset + slots[member].numel();
  }
  skip_to(bucket.numel);
  if (!gaps.empty()) at::_foreach_zero_(gaps);

  const bool frees_local = stage >= 2 && group.size > 1;
  if (stage == 0) {
    bucket.arriving = local;
    bucket.reducing = group.all_reduce(local, bucket.label);
  } else {
    bucket.arriving = group.own_shard(local);  // NCCL is fastest in place
    if (frees_local && group.gloo)
      bucket.arriving = buffers_->empty(bucket.arriving.numel(), bucket.reduce_dtype, device);
    bucket.reducing = group.reduce_scatter(bucket.arriving, local, *buffers_, bucket.label);
  }
  ++bucket.reduces;
  note("reduce", index);
  // Only buffers that the wait would free count against the limit.
  if (frees_local || bucket.reduced.defined() || (stage > 0 && group.gloo)) in_flight_.push_back(index);
  while (in_flight_.size() > kMostInFlight) receive(in_flight_.front());
}

void Runtime::receive(int index) {
  Bucket& bucket = buckets[index];
  if (!bucket.arriving.defined()) return;
  in_flight_.erase(std::remove(in_flight_.begin(), in_flight_.end(), index), in_flight_.end());
  const Tensor arrived = std::exchange(bucket.arriving, {});
  note("wait", index);
  bucket.reducing.wait();
  if (bucket.reduced.defined()) {
    bucket.reduced = bucket.reduced.to(bucket.accumulate_dtype).add_(arrived);
  } else {
    // Widening a single backward's bf16 gradient would cost a pass and add nothing. An fp16 one has yet to
    // be unscaled, and would underflow.
    const bool keep = arrived.scalar_type() == at::kBFloat16 && bucket.dtype == at::kBFloat16;
    const bool leaves_whole = stage >= 2 && arrived.storage().nbytes() > arrived.nbytes();
    bucket.reduced = arrived.to(keep ? bucket.dtype : bucket.accumulate_dtype, false, /*copy=*/leaves_whole);
  }
  note("reduced", index);
}

// The slot's elements in this rank's shard of the reduced gradient.
Tensor Runtime::part(const Slot& slot) const {
  const Tensor& reduced = buckets[slot.bucket].reduced;
  const int64_t length = reduced.numel(), begin = slot.offset - (stage == 0 ? 0 : channel->group.rank * length);
  return reduced.slice(0, std::clamp<int64_t>(begin, 0, length), std::clamp<int64_t>(begin + slot.numel(), 0, length));
}

Tensor Runtime::wait_grad(int index) {
  const Slot& slot = slots[index];
  TORCH_CHECK(!unsettled, "wait_grad ran before the gradient of ", slot.name,
              " was complete. Put it in the graph of kind 'reduced', which runs at the end of backward.");
  if (!slot.has_grad) return at::empty({0}, at::device(device).dtype(buckets[slot.bucket].dtype));
  receive(slot.bucket);
  return part(slot);
}

bool Runtime::agree_on_grads(const std::string& purpose, bool flag) {
  std::string held, waiting;
  bool any_used = false, any_unused = false;
  for (const Slot& slot : slots) {
    held += slot.has_grad ? '1' : '0';
    any_used |= slot.used;
    any_unused |= slot.used != slot.trainable();
  }
  settling_ = true;
  const auto done = c10::make_scope_exit([this] { settling_ = false; });
  channel->finish_plans();
  bool any_dirty = false;
  for (const Bucket& bucket : buckets) {
    any_dirty |= dirty(bucket);
    if (waiting.empty() && bucket.arriving.defined()) waiting = ", with " + bucket.label + " in flight";
  }
  const int64_t hash = fingerprint(held);
  const int64_t flags = any_dirty ? 2 : any_used ? 1 : 0;
  const auto reply =
      channel->meet(c10::str(purpose, " of model ", id),
                    {hash, -hash, flags, any_unused, flag, std::exchange(edited_apart_, false)}, waiting);
  TORCH_CHECK(reply[0] == -reply[1], "rank ", channel->group.rank, ": at ", purpose,
              ", the ranks have cleared different gradients. Call zero_grad() on every rank alike.");
  if (reply[2] == 2) {
    apply_scale();
    negotiate();
  }
  if (reply[2] > 0) {
    const Tensor used = at::empty({static_cast<int64_t>(slots.size())}, at::kByte);
    uint8_t* anywhere = used.data_ptr<uint8_t>();
    for (const size_t slot : c10::irange(slots.size())) anywhere[slot] = std::exchange(slots[slot].used, false);
    if (reply[3]) channel->exchange(used, purpose);
    for (const size_t slot : c10::irange(slots.size())) {
      slots[slot].sent = false;
      slots[slot].has_grad |= anywhere[slot];
      slots[slot].reached |= anywhere[slot];
    }
  }
  for (const int index : c10::irange(reply[5] ? buckets.size() : 0)) {
    receive(index);
    if (const Tensor& reduced = buckets[index].reduced; reduced.defined()) {
      channel->group.all_reduce(reduced.mul_(channel->group.local_share()), label(index)).wait();
    }
  }
  unsettled = false;
  return reply[4];
}

void Runtime::end_backward(bool nested) {
  reentrant_ = nested || (reentrant_ && backwards > 1);
  std::vector<Slot*> cleared;  // after their last gradient, which is the same as after backward
  std::set<uint32_t> edit_counts;
  for (const int index : c10::irange(slots.size())) {
    Slot& slot = slots[index];
    if (slot.replaced()) slot.param.grad().defined() ? take_replacement(index) : cleared.push_back(&slot);
    if (const EditWatch watch = std::exchange(slot.plain, {})) edit_counts.insert(watch.edits());
    if (slot.deliveries > 0) slot.expected_deliveries = slot.deliveries;
    mark_complete(slot);
  }
  // zero_grad() and clipping edit all gradients alike. A custom backward that adds to param.grad edits only some.
  edited_apart_ |= edit_counts.size() > 1;
  if (!communicating_) {
    began_ = false;
    return;
  }
  Trace& seen = backward_history_.seen;
  const std::unordered_set<int64_t> recorded(seen.begin(), seen.end());
  for (const int bucket : c10::irange(buckets.size())) {
    if (!recorded.count(ready(bucket))) seen.push_back(ready(bucket));
  }
  backward_history_.close();
  agree_on_grads("the end of a backward", false);
  drop_all();
  began_ = false;
  if (sync && callbacks_.after_backward) callbacks_.after_backward();
  show_grads();
  for (Slot* slot : cleared) slot->param.mutable_grad().reset();
  note("backward done", -1);
  if (debug) callbacks_.check_finite(first_non_finite_);
}

bool Runtime::settle(const std::string& purpose, bool flag) {
  TORCH_CHECK(!in_backward(), "rank ", channel->group.rank, ": ", purpose,
              " came during backward, when gradients are not reduced yet. Move it after backward(), or into a "
              "hook from register_post_accumulate_grad_hook(). A custom backward must return its gradients.");
  take_user_changes();
  const bool anywhere = agree_on_grads(purpose, flag);
  show_grads();
  return anywhere;
}

// Catches up with zero_grad(), and with a backward that raised. Never waits for another rank's call.
void Runtime::notice_user_changes() {
  if (in_backward()) return;
  if (std::exchange(began_, false)) {
    finish_plan();
    backward_history_.seen.clear();
    for (Slot& slot : slots) slot.damaged = slot.shown.defined();
  }
  for (const int index : c10::irange(buckets.size())) {
    receive(index);
    Bucket& bucket = buckets[index];
    std::vector<Slot*> cleared;
    bool keeps_any = false;
    for (const int member : bucket.slots) {
      Slot& slot = slots[member];
      if (slot.replaced()) {
        slot.shown.reset();
        slot.assigned = slot.plain = {};
        slot.shown_data = nullptr;
        slot.written = slot.used = slot.sent = slot.has_grad = slot.damaged = false;
        cleared.push_back(&slot);
      }
      keeps_any |= slot.shown.defined();
    }
    if (!keeps_any) {
      bucket.local.reset();
      bucket.reduced.reset();
    } else if (bucket.reduced.defined() && !cleared.empty()) {
      if (stage == 0) {
        // The user may still hold a cleared gradient, so the kept ones move to a new buffer.
        bucket.reduced = bucket.reduced.clone();
        for (const int member : bucket.slots) {
          if (slots[member].shown_data) show_plain_grad(slots[member]);
        }
      }
      for (const Slot* slot : cleared) part(*slot).zero_();
    }
  }
}

// A tensor that the user put in param.grad counts as this rank's local gradient.
void Runtime::take_user_changes() {
  notice_user_changes();
  for (const int index : c10::irange(slots.size())) {
    Slot& slot = slots[index];
    TORCH_CHECK(!slot.damaged, "rank ", channel->group.rank, ": a backward failed halfway, so the gradient of ",
                slot.name, " is incomplete. Call zero_grad() on every rank before going on.");
    TORCH_CHECK(
        slot.assigned.edits() == 0, "rank ", channel->group.rank, ": the tensor that was assigned to ", slot.name,
        ".grad has been edited, but the gradient is a copy of it by now. Edit .grad itself, or use zero_grad().");
    const Tensor grad = slot.param.grad();
    const bool retired = slot.param.requires_grad() && !slot.trainable();
    TORCH_CHECK(!retired || !buckets[slot.bucket].weights.defined(), slot.name,
                " changed its dtype or device after prepare(). Pass param_dtype= and device= to prepare() instead.");
    if (grad.defined() && !slot.shown.defined() && !retired) take_assigned(index);
  }
  if (unsettled) show_lazy_grads([](const Slot& slot) { return slot.used; });
}

void Runtime::zero_grad(int index) {
  Slot& slot = slots[index];
  if (in_backward()) return discard_local(index);
  if (began_) notice_user_changes();
  slot.damaged = false;
  if (slot.written) local_slot(index).zero_();
  if (buckets[slot.bucket].reduced.defined()) part(slot).zero_();
}

void Runtime::apply_scale() {
  if (!scale.defined()) return;
  const Tensor factor = std::exchange(scale, {});
  if (factor.is_cpu() && factor.item<double>() == 1) return;  // on a GPU, looking would stall the host
  for (Bucket& bucket : buckets) {
    if (!bucket.reduced.defined()) continue;
    if (device.is_cpu()) {
      bucket.reduced.mul_(factor);
    } else {
      at::_foreach_mul_({bucket.reduced}, factor.to(bucket.reduced.dtype()));  // mul_() would not be vectorised
    }
  }
}

void Runtime::show_lazy_grads(const std::function<bool(const Slot&)>& wanted) {
  std::vector<int> missing;
  for (const int index : c10::irange(slots.size())) {
    const Slot& slot = slots[index];
    if (wanted(slot) && (!slot.shown.defined() || slot.shown_data)) missing.push_back(index);
  }
  if (missing.empty()) return;
  const std::vector<Tensor> lazy = callbacks_.lazy_grads(missing);
  for (const size_t position : c10::irange(missing.size())) {
    Slot& slot = slots[missing[position]];
    slot.param.mutable_grad() = slot.shown = lazy[position];
    slot.shown_data = nullptr;
  }
}

// A tensor that is shown already stays the same object, as it would in eager accumulation.
void Runtime::show_plain_grad(Slot& slot) {
  const Tensor& reduced = buckets[slot.bucket].reduced;
  if (slot.shown_data == reduced.storage().data()) return;
  const Tensor view = slot.in(reduced);
  if (slot.shown_data) {
    slot.shown.set_data(view);
  } else {
    slot.param.mutable_grad() = slot.shown = view;
  }
  slot.plain = EditWatch(slot.shown);
  slot.shown_data = reduced.storage().data();
}

void Runtime::show_grads() {
  for (const int bucket : c10::irange(buckets.size())) receive(bucket);
  if (stage > 0) show_lazy_grads([](const Slot& slot) { return slot.has_grad; });
  for (Slot& slot : slots) {
    if (!slot.has_grad && slot.shown.defined()) {
      slot.param.mutable_grad() = slot.shown = Tensor();
      slot.shown_data = nullptr;
    } else if (slot.has_grad && stage == 0) {
      show_plain_grad(slot);
    }
  }
}

}  // namespace dc
