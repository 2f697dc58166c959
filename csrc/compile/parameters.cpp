// Whole weights: gathered after a step at stages 1 and 2, and around each use at stage 3.
#include "runtime.h"

namespace dc {

// True on all ranks or on none, so a gather that it skips is skipped everywhere.
bool Runtime::stays_gathered(const Bucket& bucket) const {
  return bucket.whole.defined() && (bucket.resident || bucket.holds > 0);
}

void Runtime::launch_gather(int index) {
  Bucket& bucket = buckets[index];
  if (stays_gathered(bucket)) return;
  const Group& group = channel->group;
  if (debug) channel->compare("the all-gather of " + bucket.label);
  drop(index);
  bucket.whole = group.size == 1 ? bucket.weights : buffers_->empty(bucket.numel, bucket.dtype, device);
  if (debug && group.size > 1 && bucket.whole.is_floating_point()) {
    bucket.landing = at::empty_like(bucket.whole.fill_(NAN));
  }
  const Tensor& target = bucket.landing.defined() ? bucket.landing : bucket.whole;
  const bool cast = bucket.weights.scalar_type() != bucket.dtype;
  const Tensor shard = cast ? group.own_shard(target).copy_(bucket.weights) : bucket.weights;
  bucket.gathering = group.all_gather(target, shard, bucket.label);
  bucket.unread = true;
  if (!bucket.resident) gathered_.insert(index);
  ++bucket.gathers;
  gathered_bytes += bucket.whole.nbytes();
  peak_gathered_bytes = std::max(peak_gathered_bytes, gathered_bytes);
  note("gather", index);
}

Tensor Runtime::allgather_param(int index) {
  const Slot& slot = slots[index];
  Bucket& bucket = buckets[slot.bucket];
  ++bucket.readers;
  if (bucket.holds == 0) need(slot.bucket);
  bucket.unread = false;
  return slot.in(bucket.whole);
}

void Runtime::wait_allgather(int index) {
  Bucket& bucket = buckets[index];
  if (!bucket.gathering.pending()) return;
  note("wait", index);
  bucket.gathering.wait();
  if (bucket.landing.defined()) bucket.whole.copy_(std::exchange(bucket.landing, {}));
  note("gathered", index);
}

void Runtime::release_param(int index) {
  Bucket& bucket = buckets[index];
  bucket.readers = std::max(bucket.readers - 1, 0);
  if (bucket.readers == 0 && frontier_ >= bucket.keep && !stays_gathered(bucket)) drop(index);
}

// A reader's tensor keeps the memory alive, so dropping is always safe.
void Runtime::drop(int index) {
  Bucket& bucket = buckets[index];
  if (!bucket.whole.defined()) return;
  wait_allgather(index);
  const Tensor whole = std::exchange(bucket.whole, {});
  gathered_.erase(index);
  if (debug && bucket.readers == 0 && channel->group.size > 1 && whole.is_floating_point()) whole.fill_(NAN);
  gathered_bytes -= whole.nbytes();
  note("release", index);
}

void Runtime::drop_passed() {
  constexpr int kGrace = 2;  // this rank's graph may need an unread bucket a little later than planned
  for (const int index : std::set<int>(gathered_)) {
    const Bucket& bucket = buckets[index];
    const bool passed = frontier_ >= bucket.keep + (bucket.unread ? kGrace : 0);
    if (passed && bucket.readers == 0 && !stays_gathered(bucket)) drop(index);
  }
}

void Runtime::drop_all() {
  for (const int index : c10::irange(buckets.size())) {
    buckets[index].readers = 0;  // a graph that raised has left some behind
    if (!stays_gathered(buckets[index])) drop(index);
  }
}

// For gathered(). The caller has met the other ranks.
Tensor Runtime::hold(int index) {
  channel->check_turn();
  launch_gather(index);
  wait_allgather(index);
  ++buckets[index].holds;
  return buckets[index].whole;
}

void Runtime::unhold(int index) {
  Bucket& bucket = buckets[index];
  if (--bucket.holds > 0) return;  // a resident one goes too, or a later edit of a kept view would reach it
  ++bucket.readers;                // the user may keep a view, so no poison
  drop(index);
  --bucket.readers;
}

// The optimizer has changed this rank's shard. wait_allgather() completes the call.
void Runtime::publish(int index) {
  Bucket& bucket = buckets[index];
  const Group& group = channel->group;
  if (stage == 3) {
    drop(index);
  } else if (stage > 0) {
    channel->check_turn();
    bucket.gathering = group.all_gather(bucket.weights, group.own_shard(bucket.weights), bucket.label);
    ++bucket.gathers;
    note("gather", index);
  }
}

// The caller has met the other ranks, and all pass the same plan.
void Runtime::set_memory_plan(int64_t prefetch, const std::vector<int>& resident) {
  prefetch_bytes_ = prefetch;
  for (Bucket& bucket : buckets) bucket.resident = false;
  drop_all();
  for (const int index : resident) buckets[index].resident = true;
}

}  // namespace dc
