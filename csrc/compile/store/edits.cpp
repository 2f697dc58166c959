// What a training loop does to gradients besides adding to them: clearing, scaling and editing.
#include "store/gradients.h"

namespace dc {

void GradientStore::discard_local(int index) {
  TORCH_CHECK(!marks[index].has_grad && !marks[index].sent, "rank ", model_.ranks->job_rank, ": ",
              model_.slots[index].name,
              ".grad was replaced or cleared during backward, when a part of it had already been reduced. Let the "
              "custom backward return the gradient, or make the change after backward().");
  marks[index] = {};
}

void GradientStore::clear(int index) {
  receive(index);
  buckets_[index].local = buckets_[index].unmerged = buckets_[index].reduced = Tensor();
}

void GradientStore::average_again() {
  for (const int index : c10::irange(buckets_.size())) {
    receive(index);
    if (const Tensor& reduced = buckets_[index].reduced; reduced.defined()) {
      const Bucket& bucket = model_.buckets[index];
      bucket.ranks->all_reduce(reduced.mul_(local_share(bucket, reduced.scalar_type())), bucket.label).wait();
    }
  }
}

void GradientStore::zero(int index) {
  const Slot& slot = model_.slots[index];
  receive(slot.bucket);
  if (marks[index].written) slot.in(buckets_[slot.bucket].local).zero_();
  for (const Tensor& shard : {buckets_[slot.bucket].unmerged, buckets_[slot.bucket].reduced}) {
    if (shard.defined()) slot.part_of(shard).zero_();
  }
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
