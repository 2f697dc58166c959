// The path of a gradient: into its slot in a local bucket, through a collective, and into this rank's shard.
//
//   add() ─► local ─reduce()─► arriving ─receive()─► reduced
#include "store/gradients.h"

namespace dc {

// This rank's own gradients of a bucket, whole. The first of them allocates it.
Tensor GradientStore::local_bucket(int index) {
  const Bucket& bucket = model_.buckets[index];
  const bool stays_local = buckets_[index].stays_local;
  const auto dtype = stays_local ? at::promote_types(bucket.reduce_dtype, at::kFloat) : bucket.reduce_dtype;
  Tensor& local = buckets_[index].local;
  if (!local.defined()) {
    local = model_.empty(bucket.numel, dtype);
    if (model_.debug) local.fill_(NAN);
  } else if (stays_local) {
    local = converted(local, dtype);
  }
  return local;
}

Tensor GradientStore::converted(const Tensor& flat, at::ScalarType dtype) const {
  return flat.scalar_type() == dtype ? flat : model_.empty(flat.numel(), dtype).copy_(flat);
}

// The place in the local bucket for a gradient of this shape.
Tensor GradientStore::target_for(int index, at::IntArrayRef sizes) {
  const Slot& slot = model_.slots[index];
  const auto shape = [](at::IntArrayRef dims) { return "(" + c10::Join(", ", dims) + (dims.size() == 1 ? ",)" : ")"); };
  TORCH_CHECK(slot.param.sizes() == at::IntArrayRef(slot.sizes), slot.name, " was resized from ", shape(slot.sizes),
              " to ", shape(slot.param.sizes()), " after prepare() or its first backward. Resize it before that.");
  TORCH_CHECK(sizes == at::IntArrayRef(slot.sizes), "rank ", model_.ranks->job_rank, ": the gradient of ", slot.name,
              " has shape ", shape(sizes), ", but the parameter has ", shape(slot.sizes),
              ".\nCheck the custom backward that produces it.");
  return slot.in(local_bucket(slot.bucket));
}

// Notes that the slot has a gradient. gradients.h explains the marks.
void GradientStore::wrote(int index, const Tensor& target) {
  marks[index].written = marks[index].used = marks[index].reached = true;
  if (model_.debug && first_non_finite < 0 && !target.isfinite().all().item<bool>()) first_non_finite = index;
}

// The factor that turns the collective's sum into an average. It is free on the way into the slot.
double GradientStore::local_share(const Bucket& bucket, at::ScalarType sent) const {
  // An expert's local gradient already sums the batches of so many ranks.
  const int batches = model_.ranks->size * model_.replicas->size / (bucket.ranks->size * bucket.replicas->size);
  return bucket.ranks->local_share(sent) * bucket.replicas->local_share(sent) / batches;
}

// Writes a gradient into its slot, or adds it to an earlier one there.
void GradientStore::add(int index, const Tensor& grad) {
  Tensor target = target_for(index, grad.sizes());
  const Bucket& bucket = model_.buckets[model_.slots[index].bucket];
  const double share = local_share(bucket, bucket.reduce_dtype);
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

// The same for left @ right, with no temporary where a matmul can write the slot's dtype.
void GradientStore::add_product(int index, const Tensor& left, const Tensor& right) {
  Tensor target = target_for(index, {left.size(0), right.size(1)});
  const bool accumulate = marks[index].written;
  const Bucket& bucket = model_.buckets[model_.slots[index].bucket];
  const double share = local_share(bucket, bucket.reduce_dtype);
  if (target.scalar_type() == left.scalar_type()) {
    accumulate || share != 1 ? target.addmm_(left, right, accumulate ? 1 : 0, share) : at::mm_out(target, left, right);
  } else if (target.is_cuda() && target.scalar_type() == at::kFloat && left.element_size() == 2 &&
             target.is_contiguous()) {
    accumulate || share != 1 ? at::addmm_out(target, target, left, right, at::kFloat, accumulate ? 1 : 0, share)
                             : at::mm_out(target, left, right, at::kFloat);
  } else {
    return add(index, at::mm(left, right));
  }
  wrote(index, target);
}

bool GradientStore::has_unsent(int bucket) const {
  const std::vector<int>& slots = model_.buckets[bucket].slots;
  return std::any_of(slots.begin(), slots.end(), [&](int slot) { return marks[slot].written; });
}

// Takes the local bucket out of the store, with zeros where this rank has no gradient. Later ones start a new buffer.
Tensor GradientStore::take_local(int index) {
  const Tensor local = converted(local_bucket(index), model_.buckets[index].reduce_dtype);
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

// Starts the bucket's collective: a reduce-scatter, or at stage 0 an all-reduce. The scheduler says when.
void GradientStore::reduce(int index) {
  const std::string& label = model_.buckets[index].label;
  const Collectives& ranks = *model_.buckets[index].ranks;
  Gradient& gradient = buckets_[index];
  apply_scale();   // a clip's factor belongs only to what has arrived so far
  receive(index);  // an earlier backward's reduction of this bucket
  const Tensor local = take_local(index);
  const bool frees_local = model_.shards_grads && ranks.size > 1;
  const bool has_scratch = model_.shards_state && !ranks.scatters_in_place();  // gloo needs a second buffer
  if (model_.shards_state) {
    gradient.arriving = ranks.own_shard(local);
    if (frees_local && has_scratch) gradient.arriving = model_.empty(gradient.arriving.numel(), local.scalar_type());
    gradient.reduction = ranks.reduce_scatter(gradient.arriving, local, *model_.buffers, label);
  } else {
    gradient.arriving = local;
    gradient.reduction = ranks.all_reduce(local, label);
  }
  ++gradient.reduces;
  model_.note("reduce", index);
  if (frees_local || has_scratch || gradient.reduced.defined() || gradient.home.defined()) in_flight_.push_back(index);
  while (in_flight_.size() > most_in_flight) finish_reduction(in_flight_.front());
}

// Waits for that collective, adds its result to the shard, and so frees the local bucket.
void GradientStore::finish_reduction(int index) {
  Gradient& gradient = buckets_[index];
  if (!gradient.arriving.defined()) return;
  in_flight_.erase(std::remove(in_flight_.begin(), in_flight_.end(), index), in_flight_.end());
  const Tensor arrived = std::exchange(gradient.arriving, {});
  model_.note("wait", index);
  model_.waits.time(Waits::kReductions, gradient.reduction, model_.device);
  if (model_.replicated()) {  // with shard_size, merge() has yet to add the other replicas' shards
    accumulate(gradient.unmerged, arrived, arrived.scalar_type(), index);
  } else {
    add_to_reduced(index, arrived);
  }
  model_.note("reduced", index);
}

// Adds a shard to a sum. A first one takes `first_dtype`, and a sum of several is fp32 at least.
void GradientStore::accumulate(Tensor& sum, const Tensor& shard, at::ScalarType first_dtype, int index) const {
  const bool leaves_whole = model_.shards_grads && shard.storage().nbytes() > shard.nbytes();
  sum = sum.defined() ? sum.to(model_.buckets[index].accumulate_dtype).add_(shard)
                      : shard.to(first_dtype, false, /*copy=*/leaves_whole);
}

void GradientStore::add_to_reduced(int index, const Tensor& shard) {
  const Bucket& bucket = model_.buckets[index];
  // Widening a single backward's bf16 gradient would cost a pass and add nothing. An fp16 one has yet to
  // be unscaled, and would underflow.
  const bool keep = shard.scalar_type() == at::kBFloat16 && bucket.dtype == at::kBFloat16;
  const auto first_dtype = keep ? bucket.dtype : bucket.accumulate_dtype;
  if (buckets_[index].home.defined()) return add_at_home(index, shard, first_dtype);
  accumulate(buckets_[index].reduced, shard, first_dtype, index);
}

// Makes `reduced` complete: waits for the reduction and, if there are replicas, for the all-reduce between them.
void GradientStore::receive(int index) {
  Gradient& gradient = buckets_[index];
  finish_reduction(index);
  model_.waits.time(Waits::kReductions, gradient.merger, model_.device);
  if (gradient.merging.defined()) add_to_reduced(index, std::exchange(gradient.merging, {}));
  gradient.way_home.wait();
}

// Runtime calls this when backward ends, or at the latest before clipping and the step.
void GradientStore::receive_all() {
  for (const int index : c10::irange(buckets_.size())) receive(index);
}

}  // namespace dc
