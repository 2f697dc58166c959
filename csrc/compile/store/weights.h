// Whole weights: gathered after a step at stages 1 and 2, and around each use at stage 3.
#pragma once

#include "store/beside.h"
#include "store/model.h"

namespace dc {

class WeightStore {
 public:
  struct Gathered {
    Tensor whole;
    Tensor landing;  // debug mode gathers here, and leaves `whole` full of NaN until the wait
    Transfer transfer;
    int64_t gathers = 0;
  };

  explicit WeightStore(Model& model) : model_(model), buckets_(model.buckets.size()) {}

  // Into a new buffer.
  void gather(int index) {
    const Bucket& bucket = model_.buckets[index];
    const Tensor& shard = *bucket.weights;
    Gathered& gathered = buckets_[index];
    gathered.whole = bucket.ranks->size == 1 && !bucket.on_host ? shard : model_.empty(bucket.numel, bucket.dtype);
    if (can_poison(index, gathered.whole)) gathered.landing = at::empty_like(gathered.whole.fill_(NAN));
    model_.gathered_bytes += gathered.whole.nbytes();
    model_.peak_gathered_bytes = std::max(model_.peak_gathered_bytes, model_.gathered_bytes);
    const Tensor& target = gathered.landing.defined() ? gathered.landing : gathered.whole;
    if (bucket.on_host && !model_.device.is_cpu()) return start_beside(index, target, shard);
    start(index, target, shard.scalar_type() == bucket.dtype ? shard : bucket.ranks->own_shard(target).copy_(shard));
  }

  // Where each rank keeps the whole, and has updated its shard of it.
  void gather_in_place(int index) {
    const Tensor& whole = *model_.buckets[index].weights;
    start(index, whole, model_.buckets[index].ranks->own_shard(whole));
  }

  void wait(int index) {
    Gathered& gathered = buckets_[index];
    if (!gathered.transfer.pending()) return;
    model_.note("wait", index);
    model_.waits.time(Waits::kGathers, gathered.transfer, model_.device);
    if (gathered.landing.defined()) gathered.whole.copy_(std::exchange(gathered.landing, {}));
    model_.note("gathered", index);
  }

  void release(int index, bool still_read) {
    wait(index);
    const Tensor whole = std::exchange(buckets_[index].whole, {});
    if (!still_read && can_poison(index, whole)) whole.fill_(NAN);
    model_.gathered_bytes -= whole.nbytes();
    model_.note("release", index);
  }

  Undo undo() { return undo_of(buckets_); }
  const Gathered& operator[](int bucket) const { return buckets_.at(bucket); }

 private:
  bool can_poison(int index, const Tensor& whole) const {
    return model_.debug && model_.buckets[index].ranks->size > 1 && whole.is_floating_point();
  }

  void start(int index, const Tensor& whole, const Tensor& shard) {
    buckets_[index].transfer = model_.buckets[index].ranks->all_gather(whole, shard, model_.buckets[index].label);
    ++buckets_[index].gathers;
    model_.note("gather", index);
  }

  // Copies the shard from the host, and the collective follows that copy. A new plan may replace the shard meanwhile.
  void start_beside(int index, const Tensor& whole, const Tensor& shard) {
    const auto gather = [&] { start(index, whole, model_.buckets[index].ranks->own_shard(whole).copy_(shard)); };
    buckets_[index].transfer.finish = beside_.start(gather, {shard});  // a world of one has no collective to wait for
  }

  Model& model_;
  Beside beside_{model_.device};
  std::vector<Gathered> buckets_;
};

}  // namespace dc
