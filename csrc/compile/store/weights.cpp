#include "store/weights.h"

namespace dc {

static bool can_poison(const Model& model, const Tensor& whole) {
  return model.debug && model.ranks->size > 1 && whole.is_floating_point();
}

void WeightStore::start(int index, const Tensor& whole, const Tensor& shard) {
  buckets_[index].transfer = model_.ranks->all_gather(whole, shard, model_.buckets[index].label);
  ++buckets_[index].gathers;
  model_.note("gather", index);
}

void WeightStore::gather(int index) {
  const Bucket& bucket = model_.buckets[index];
  const Tensor& shard = *bucket.weights;
  Gathered& gathered = buckets_[index];
  gathered.whole = model_.ranks->size == 1 ? shard : model_.empty(bucket.numel, bucket.dtype);
  if (can_poison(model_, gathered.whole)) gathered.landing = at::empty_like(gathered.whole.fill_(NAN));
  model_.gathered_bytes += gathered.whole.nbytes();
  model_.peak_gathered_bytes = std::max(model_.peak_gathered_bytes, model_.gathered_bytes);
  const Tensor& target = gathered.landing.defined() ? gathered.landing : gathered.whole;
  start(index, target, shard.scalar_type() == bucket.dtype ? shard : model_.ranks->own_shard(target).copy_(shard));
}

void WeightStore::gather_in_place(int index) {
  const Tensor& whole = *model_.buckets[index].weights;
  start(index, whole, model_.ranks->own_shard(whole));
}

void WeightStore::wait(int index) {
  Gathered& gathered = buckets_[index];
  if (!gathered.transfer.pending()) return;
  model_.note("wait", index);
  model_.waits.time(Waits::kGathers, gathered.transfer, model_.device);
  if (gathered.landing.defined()) gathered.whole.copy_(std::exchange(gathered.landing, {}));
  model_.note("gathered", index);
}

void WeightStore::release(int index, bool still_read) {
  wait(index);
  const Tensor whole = std::exchange(buckets_[index].whole, {});
  if (!still_read && can_poison(model_, whole)) whole.fill_(NAN);
  model_.gathered_bytes -= whole.nbytes();
  model_.note("release", index);
}

}  // namespace dc
