#include "store/gradients.h"

namespace dc {

Tensor GradientStore::local_bucket(int index) {
  Tensor& local = buckets_[index].local;
  if (!local.defined()) {
    local = model_.empty(model_.buckets[index].numel, model_.buckets[index].reduce_dtype);
    if (model_.debug) local.fill_(NAN);
  }
  return local;
}

Tensor GradientStore::target_for(int index, at::IntArrayRef sizes) {
  const Slot& slot = model_.slots[index];
  const auto shape = [](at::IntArrayRef dims) { return "(" + c10::Join(", ", dims) + (dims.size() == 1 ? ",)" : ")"); };
  TORCH_CHECK(slot.param.sizes() == at::IntArrayRef(slot.sizes), slot.name, " was resized from ", shape(slot.sizes),
              " to ", shape(slot.param.sizes()), " after prepare() or its first backward. Resize it before that.");
  TORCH_CHECK(sizes == at::IntArrayRef(slot.sizes), "rank ", model_.ranks->rank, ": the gradient of ", slot.name,
              " has shape ", shape(sizes), ", but the parameter has ", shape(slot.sizes),
              ".\nCheck the custom backward that produces it.");
  return slot.in(local_bucket(slot.bucket));
}

void GradientStore::wrote(int index, const Tensor& target) {
  marks[index].written = marks[index].used = marks[index].reached = true;
  if (model_.debug && first_non_finite < 0 && !target.isfinite().all().item<bool>()) first_non_finite = index;
}

void GradientStore::add(int index, const Tensor& grad) {
  Tensor target = target_for(index, grad.sizes());
  const double share = model_.ranks->local_share();
  if (marks[index].written) {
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

void GradientStore::add_product(int index, const Tensor& left, const Tensor& right) {
  Tensor target = target_for(index, {left.size(0), right.size(1)});
  const bool accumulate = marks[index].written;
  const double share = model_.ranks->local_share();
  if (target.scalar_type() == left.scalar_type()) {
    accumulate || share != 1 ? target.addmm_(left, right, accumulate ? 1 : 0, share) : at::mm_out(target, left, right);
  } else if (target.is_cuda() && share == 1 && target.scalar_type() == at::kFloat && left.element_size() == 2 &&
             target.is_contiguous()) {
    accumulate ? at::addmm_out(target, target, left, right, at::kFloat) : at::mm_out(target, left, right, at::kFloat);
  } else {
    return add(index, at::mm(left, right));
  }
  wrote(index, target);
}

void GradientStore::discard_local(int index) {
  TORCH_CHECK(!marks[index].has_grad && !marks[index].sent, "rank ", model_.ranks->rank, ": ", model_.slots[index].name,
              ".grad was replaced or cleared during backward, when a part of it had already been reduced. Let the "
              "custom backward return the gradient, or make the change after backward().");
  marks[index] = {};
}

bool GradientStore::has_unsent(int bucket) const {
  const std::vector<int>& slots = model_.buckets[bucket].slots;
  return std::any_of(slots.begin(), slots.end(), [&](int slot) { return marks[slot].written; });
}

// The whole bucket, with zeros where this rank has no gradient. Later gradients start a new buffer.
Tensor GradientStore::take_local(int index) {
  const Tensor local = local_bucket(index);
  buckets_[index].local.reset();
  std::vector<Tensor> gaps;
  int64_t filled = 0;
  const auto skip_to = [&](int64_t offset) {
    if (offset > filled) gaps.push_back(local.slice(0, filled, offset));
  };
  for (const int member : model_.buckets[index].slots) {
    if (!std::exchange(marks[member].written, false)) continue;
    marks[member].sent = true;
    skip_to(model_.slots[member].offset);
    filled = model_.slots[member].offset + model_.slots[member].numel();
  }
  skip_to(local.numel());
  if (!gaps.empty()) at::_foreach_zero_(gaps);
  return local;
}

void GradientStore::reduce(int index) {
  constexpr size_t kMostInFlight = 2;
  const std::string& label = model_.buckets[index].label;
  const Collectives& ranks = *model_.ranks;
  Gradient& gradient = buckets_[index];
  apply_scale();
  receive(index);
  const Tensor local = take_local(index);
  const bool frees_local = model_.shards_grads && ranks.size > 1;
  const bool has_scratch = model_.shards_state && !ranks.scatters_in_place();
  if (model_.shards_state) {
    gradient.arriving = ranks.own_shard(local);
    if (frees_local && has_scratch) gradient.arriving = model_.empty(gradient.arriving.numel(), local.scalar_type());
    gradient.transfer = ranks.reduce_scatter(gradient.arriving, local, *model_.buffers, label);
  } else {
    gradient.arriving = local;
    gradient.transfer = ranks.all_reduce(local, label);
  }
  ++gradient.reduces;
  model_.note("reduce", index);
  if (frees_local || has_scratch || gradient.reduced.defined()) in_flight_.push_back(index);
  while (in_flight_.size() > kMostInFlight) receive(in_flight_.front());
}

void GradientStore::receive(int index) {
  const Bucket& bucket = model_.buckets[index];
  Gradient& gradient = buckets_[index];
  if (!gradient.arriving.defined()) return;
  in_flight_.erase(std::remove(in_flight_.begin(), in_flight_.end(), index), in_flight_.end());
  const Tensor arrived = std::exchange(gradient.arriving, {});
  model_.note("wait", index);
  gradient.transfer.wait();
  if (gradient.reduced.defined()) {
    gradient.reduced = gradient.reduced.to(bucket.accumulate_dtype).add_(arrived);
  } else {
    // Widening a single backward's bf16 gradient would cost a pass and add nothing. An fp16 one has yet to
    // be unscaled, and would underflow.
    const bool keep = arrived.scalar_type() == at::kBFloat16 && bucket.dtype == at::kBFloat16;
    const bool leaves_whole = model_.shards_grads && arrived.storage().nbytes() > arrived.nbytes();
    gradient.reduced = arrived.to(keep ? bucket.dtype : bucket.accumulate_dtype, false, /*copy=*/leaves_whole);
  }
  model_.note("reduced", index);
}

void GradientStore::average_again() {
  for (const int index : c10::irange(buckets_.size())) {
    receive(index);
    if (const Tensor& reduced = buckets_[index].reduced; reduced.defined()) {
      model_.ranks->all_reduce(reduced.mul_(model_.ranks->local_share()), model_.buckets[index].label).wait();
    }
  }
}

void GradientStore::zero(int index) {
  const Slot& slot = model_.slots[index];
  if (marks[index].written) slot.in(buckets_[slot.bucket].local).zero_();
  if (buckets_[slot.bucket].reduced.defined()) slot.part_of(buckets_[slot.bucket].reduced).zero_();
}

void GradientStore::apply_scale() {
  if (!scale.defined()) return;
  const Tensor factor = std::exchange(scale, {});
  if (factor.is_cpu() && factor.item<double>() == 1) return;  // on a GPU, looking would stall the host
  for (Gradient& gradient : buckets_) {
    if (!gradient.reduced.defined()) continue;
    if (factor.is_cpu()) {
      gradient.reduced.mul_(factor);
    } else {
      at::_foreach_mul_({gradient.reduced}, factor.to(gradient.reduced.dtype()));  // mul_() would not be vectorised
    }
  }
}

}  // namespace dc
