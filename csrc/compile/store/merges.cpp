// Sums of reduced shards: with other replicas', with those received while serving a plan, and in host memory.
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

// Fetches the earlier sum, adds the shard, and sends the result home. A kernel that added in place would hold the whole
// device for as long as those copies take. One bucket travels at a time, which bounds the buffers.
void GradientStore::add_at_home(int index, const Tensor& shard, at::ScalarType first_dtype) {
  buckets_[std::exchange(last_sent_home_, index)].way_home.wait();
  Gradient& gradient = buckets_[index];
  const Tensor earlier = gradient.reduced;
  const Tensor fetched = earlier.defined() ? at::empty_like(earlier) : Tensor();
  const auto dtype = earlier.defined() ? model_.buckets[index].accumulate_dtype : first_dtype;
  const Tensor sum = shard.to(dtype, false, /*copy=*/true);
  gradient.reduced = gradient.home.view(dtype).narrow(0, 0, sum.numel());
  const auto add = [&] { gradient.reduced.copy_(earlier.defined() ? sum.add_(fetched.copy_(earlier)) : sum); };
  const auto finish = beside_.start(add, {earlier, fetched, sum});
  gradient.way_home = {model_.ranks->job_rank, "sum of " + model_.buckets[index].label, {}, {}, finish};
}

// A gradient leaves its old home at once, or it would keep that memory.
void GradientStore::set_home(int index, Tensor home) {
  Gradient& gradient = buckets_[index];
  gradient.way_home.wait();
  const Tensor old = std::exchange(gradient.home, std::move(home));
  if (old.defined() && gradient.reduced.defined() && gradient.reduced.is_alias_of(old))
    gradient.reduced = gradient.reduced.clone();
}

}  // namespace dc
