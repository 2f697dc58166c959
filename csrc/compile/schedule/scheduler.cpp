// Follows a plan: launches each of its collectives as soon as it is next and may start.
//
// A plan is a list of reductions and, at stage 3, gathers. All ranks have the same one (see agreement.cpp), so they
// launch the same collectives in the same order without talking. Gathers are numbered in the order in which graphs
// need them, and the frontier is the highest number needed so far.
#include "schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace dc {

// True on all ranks or on none, so a gather that it skips is skipped everywhere.
static bool stays_gathered(const Scheduler::Bucket& bucket) {
  return bucket.gathered && (bucket.resident || bucket.holds > 0);
}

void Scheduler::follow(const Start& start) {
  plan_ = start.plan;
  cursor_ = 0;
  // Other ranks count on the whole plan, so this scheduler stays alive for it even if its model is deleted.
  until_plan_ends_ = plan_.empty() || channel().size == 1 ? nullptr : self_.lock();
  frontier_ = 0;
  for (Bucket& bucket : buckets_) bucket.number = -1, bucket.keep = 0, bucket.unread = false;
  if (start.skips_first) launch_next(/*skip=*/true);
}

// One more of the bucket's parameters has its whole local gradient.
void Scheduler::delivered(int bucket) {
  if (--buckets_[bucket].missing == 0) backward_.record(ready(bucket));
  advance();
}

// Launches steps until one must wait: a reduction for its gradients, or a gather for the frontier.
void Scheduler::advance() {
  while (cursor_ < plan_.size()) {
    const Step& step = plan_[cursor_];
    if (step.kind == Step::kGather ? step.start > frontier_ : buckets_[step.bucket].missing > 0) return;
    launch_next();
  }
}

void Scheduler::launch_next(bool skip) {
  const Step step = plan_[cursor_++];
  if (cursor_ == plan_.size()) until_plan_ends_.reset();  // every caller holds a reference of its own
  if (step.kind == Step::kReduce) return launch_reduce(step.bucket);
  if (step.kind == Step::kMerge) return launch_merge(step.bucket);
  if (!skip) launch_gather(step.bucket);
  buckets_[step.bucket].number = step.number;
  buckets_[step.bucket].keep = step.keep;
}

void Scheduler::launch_gather(int index) {
  Bucket& bucket = buckets_[index];
  if (stays_gathered(bucket)) return;
  if (debug_) coordinator_->compare("the all-gather of " + bucket.label);
  drop(index);
  executor_->gather(index);
  bucket.gathered = bucket.unread = true;
  if (!bucket.resident) droppable_.insert(index);
}

// Calls GradientStore::reduce(). A gradient that comes later is sent when backward ends, so a wrong guess at
// completeness costs time, never a gradient.
void Scheduler::launch_reduce(int index) {
  if (debug_) coordinator_->compare("the reduction of " + buckets_[index].label);
  executor_->reduce(index, serving_);  // a rank that only serves the others sends zeros
  last_reduced_ = index;
}

void Scheduler::launch_merge(int index) {
  if (debug_) coordinator_->compare("the all-reduce between replicas of " + buckets_[index].label);
  executor_->merge(index, serving_);
}

// Launches the rest of the plan, ready or not, because other ranks may be waiting for it.
void Scheduler::finish_plan() {
  while (cursor_ < plan_.size()) {
    const Step step = plan_[cursor_];
    launch_next();
    if (step.kind == Step::kGather) drop_if_idle(step.bucket);
  }
  serving_ = false;
}

// Stage 3, from here on. A graph is about to read a parameter of this bucket.
void Scheduler::acquire(int index) {
  ++buckets_[index].readers;
  if (buckets_[index].holds == 0) need(index);
  buckets_[index].unread = false;
}

// Makes sure that the bucket's gather has started, and moves the frontier to it.
void Scheduler::need(int index) {
  Bucket& bucket = buckets_[index];
  (in_backward() ? backward_ : forward_).record(needed(index));
  // A loop of forwards, as in generation, never closes its trace. Plan from such a trace only if there is no other.
  if (forward_.seen.size() > 16 * buckets_.size()) forward_.previous.empty() ? close(forward_) : forward_.seen.clear();

  const auto planned = [&]() -> const Step* {
    const auto step = std::find_if(plan_.begin() + cursor_, plan_.end(), [&](const Step& step) {
      return step.kind == Step::kGather && step.bucket == index;
    });
    return step == plan_.end() ? nullptr : &*step;
  };
  // A resident bucket is never waited for, so it moves the frontier here.
  if (stays_gathered(bucket) && frontier_ >= bucket.keep) {
    if (const Step* step = planned()) frontier_ = std::max(frontier_, step->number);
  }
  if (!bucket.gathered && !planned()) request(index);
  while (!bucket.gathered) {
    if (plan_[cursor_].kind == Step::kGather) frontier_ = std::max(frontier_, plan_[cursor_].number);
    drop_passed();
    launch_next();
  }
  frontier_ = std::max(frontier_, bucket.number);
  if (plan_.empty()) bucket.keep = frontier_ + 2;
  drop_passed();
  advance();
}

void Scheduler::release(int index) {
  Bucket& bucket = buckets_[index];
  bucket.readers = std::max(bucket.readers - 1, 0);
  if (frontier_ >= bucket.keep) drop_if_idle(index);
}

// Lets go of the gathered weights. That is always safe, since a reader's tensor keeps the memory alive.
void Scheduler::drop(int index) {
  Bucket& bucket = buckets_[index];
  if (bucket.gathered) executor_->release(index, bucket.readers > 0);
  bucket.gathered = false;
  droppable_.erase(index);
}

void Scheduler::drop_if_idle(int index) {
  if (buckets_[index].readers == 0 && !stays_gathered(buckets_[index])) drop(index);
}

// Drops the buckets that the frontier has left behind.
void Scheduler::drop_passed() {
  constexpr int kGrace = 2;  // this rank's graph may need an unread bucket a little later than planned
  for (auto next = droppable_.begin(); next != droppable_.end();) {
    const int index = *next++;  // dropping erases it
    if (frontier_ >= buckets_[index].keep + (buckets_[index].unread ? kGrace : 0)) drop_if_idle(index);
  }
}

void Scheduler::drop_all() {
  for (int index = 0; index < count(); ++index) {
    buckets_[index].readers = 0;  // a graph that raised has left some behind
    drop_if_idle(index);
  }
}

}  // namespace dc
