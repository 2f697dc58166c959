// Sums of reduced shards: with other replicas', and with those that a rank received while it served a plan.
#include "store/gradients.h"

namespace dc {

bool GradientStore::has_unmerged(int index) const {
  return model_.replicated() && (buckets_[index].arriving.defined() || buckets_[index].unmerged.defined());
}

void GradientStore::merge(int index) {
  const Bucket& bucket = model_.buckets[index];
  Gradient& gradient = buckets_[index];
  apply_scale();
  receive(index);
  const Tensor shard = std::exchange(gradient.unmerged, {});
  gradient.merging = shard.defined() ? shard.to(bucket.reduce_dtype)
                                     : model_.empty(bucket.numel / bucket.ranks->size, bucket.reduce_dtype).zero_();
  gradient.merger = bucket.replicas->all_reduce(gradient.merging, bucket.label + " between replicas");
  ++gradient.merges;
}

void GradientStore::take_over(GradientStore& other) {
  for (const int index : c10::irange(buckets_.size())) {
    other.receive(index);
    const Gradient theirs = std::exchange(other.buckets_[index], {});
    if (theirs.unmerged.defined())
      accumulate(buckets_[index].unmerged, theirs.unmerged, theirs.unmerged.scalar_type(), index);
    if (theirs.reduced.defined()) add_to_reduced(index, theirs.reduced);
    buckets_[index].reduces += theirs.reduces;
    buckets_[index].merges += theirs.merges;
  }
}

}  // namespace dc
