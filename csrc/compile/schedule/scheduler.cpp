#include "schedule/scheduler.h"

#include <algorithm>

namespace dc {

// True on all ranks or on none, so a gather that it skips is skipped everywhere.
static bool stays_gathered(const Scheduler::Bucket& bucket) {
  return bucket.gathered && (bucket.resident || bucket.holds > 0);
}

Scheduler::Scheduler(std::shared_ptr<Coordinator> coordinator, std::vector<Bucket> buckets, bool gathers, bool debug)
    : coordinator_(std::move(coordinator)), buckets_(std::move(buckets)), debug_(debug) {
  // Until a backward has been seen, buckets go in layout order. With gathers, the first one is negotiated.
  for (int index = 0; index < count() && !gathers; ++index) backward_.agreed.push_back(ready(index));
}

void Scheduler::enrol(const std::shared_ptr<Executor>& owner) {
  const std::shared_ptr<Scheduler> self(owner, this);
  executor_ = owner.get();
  self_ = self;
  id_ = coordinator_->enrol(self);
}

Plan Scheduler::agreed_plan(bool backward) const {
  std::vector<int64_t> bytes;
  for (const Bucket& bucket : buckets_) bytes.push_back(bucket.bytes);
  Plan plan = make_plan((backward ? backward_ : forward_).agreed, bytes, prefetch_bytes_);
  const auto is_frozen = [&](const Step& step) { return !step.gather && !executor_->is_trainable(step.bucket); };
  plan.erase(std::remove_if(plan.begin(), plan.end(), is_frozen), plan.end());
  return plan;
}

int64_t Scheduler::proposal(const History& history) const {
  return channel().rank == 0 && history.candidate != history.agreed ? history.candidate.size() : 0;
}

void Scheduler::accept(History& history, int64_t proposal) {
  if (proposal == 0) return;
  history.agreed = channel().maximum(channel().rank == 0 ? history.candidate : Trace(proposal), "a new plan");
}

void Scheduler::start_plan(Plan plan, int frontier) {
  plan_ = std::move(plan);
  cursor_ = 0;
  until_plan_ends_ = plan_.empty() || channel().size == 1 ? nullptr : self_.lock();
  frontier_ = frontier;
  for (Bucket& bucket : buckets_) bucket.number = -1, bucket.keep = 0, bucket.unread = false;
}

// All ranks need `bucket`. Follows the forward plan from there on, if it holds the bucket.
bool Scheduler::start_forward(int bucket, int64_t proposal) {
  if (in_backward()) return false;
  accept(forward_, proposal);
  Plan plan = agreed_plan(false);
  const auto first = std::find_if(plan.begin(), plan.end(), [&](const Step& step) { return step.bucket == bucket; });
  if (first == plan.end()) return false;
  start_plan(Plan(first, plan.end()), first->number);
  return true;
}

void Scheduler::begin_backward(const std::vector<int>& missing, const std::string& setup) {
  for (int index = 0; index < count(); ++index) buckets_[index].missing = missing[index];
  coordinator_->finish_plans();
  const int first = backward_.agreed.empty() ? 0 : backward_.agreed.front() / 2;
  Message message;
  message.state = Fingerprint(std::to_string(id_) + setup);
  message.proposal = proposal(backward_);
  message.lacks_first = backward_.agreed.empty() || !buckets_[first].gathered;
  const Message reply =
      coordinator_->meet("the start of a backward", message, ", before sending " + buckets_[first].label);
  // Ranks that reach two models in a different order, or freeze different parameters, negotiate it all.
  if (!reply.state.same_everywhere()) return start_plan({}, 0);
  accept(backward_, reply.proposal);
  start_plan(agreed_plan(true), 0);
  // Backward usually begins with the weights that forward ended on.
  const bool gathers_first = !plan_.empty() && plan_.front().gather && plan_.front().bucket == first;
  if (gathers_first && !reply.proposal && !reply.lacks_first) launch_next(/*skip=*/true);
}

void Scheduler::delivered(int bucket) {
  if (--buckets_[bucket].missing == 0) backward_.record(ready(bucket));
  advance();
}

void Scheduler::end_backward() {
  const std::set<int64_t> recorded(backward_.seen.begin(), backward_.seen.end());
  for (int index = 0; index < count(); ++index) {
    buckets_[index].missing = 0;
    if (!recorded.count(ready(index))) backward_.seen.push_back(ready(index));
  }
  backward_.close();
}

void Scheduler::abandon_backward() {
  finish_plan();
  backward_.seen.clear();
}

Message Scheduler::flush(const std::string& purpose, Message message) {
  coordinator_->finish_plans();
  const std::string detail = last_reduced_ < 0 ? "" : ", with " + buckets_[last_reduced_].label + " in flight";
  for (int index = 0; index < count(); ++index) message.unsent |= executor_->has_unsent(index);
  const Message reply = coordinator_->meet(purpose + " of model " + std::to_string(id_), message, detail);
  if (reply.unsent) negotiate();
  last_reduced_ = -1;
  return reply;
}

void Scheduler::launch_next(bool skip) {
  const Step step = plan_[cursor_++];
  if (cursor_ == plan_.size()) until_plan_ends_.reset();  // every caller holds a reference of its own
  if (!step.gather) return launch_reduce(step.bucket);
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

// A gradient that comes later waits for the flush: a wrong guess at completeness costs time, never a gradient.
void Scheduler::launch_reduce(int index) {
  if (debug_) coordinator_->compare("the reduction of " + buckets_[index].label);
  executor_->reduce(index);
  last_reduced_ = index;
}

void Scheduler::advance() {
  while (cursor_ < plan_.size()) {
    const Step& step = plan_[cursor_];
    if (step.gather ? step.start > frontier_ : buckets_[step.bucket].missing > 0) return;
    launch_next();
  }
}

void Scheduler::finish_plan() {
  while (cursor_ < plan_.size()) {
    const Step step = plan_[cursor_];
    launch_next();
    if (step.gather) drop_if_idle(step.bucket);
  }
}

void Scheduler::acquire(int index) {
  ++buckets_[index].readers;
  if (buckets_[index].holds == 0) need(index);
  buckets_[index].unread = false;
}

void Scheduler::need(int index) {
  Bucket& bucket = buckets_[index];
  (in_backward() ? backward_ : forward_).record(needed(index));
  // Nothing marks the end of a forward in a loop of them, as in generation. Plan from such a trace only if
  // there is no other.
  if (forward_.seen.size() > 16 * buckets_.size()) forward_.previous.empty() ? forward_.close() : forward_.seen.clear();

  const auto planned = [&]() -> const Step* {
    const auto step = std::find_if(plan_.begin() + cursor_, plan_.end(),
                                   [&](const Step& step) { return step.gather && step.bucket == index; });
    return step == plan_.end() ? nullptr : &*step;
  };
  // A resident bucket is never waited for, so it moves the frontier here.
  if (stays_gathered(bucket) && frontier_ >= bucket.keep) {
    if (const Step* step = planned()) frontier_ = std::max(frontier_, step->number);
  }
  if (!bucket.gathered && !planned()) {
    Message message;
    message.requester = id_;
    message.proposal = proposal(forward_);
    const std::string model = " of model " + std::to_string(id_) + (in_backward() ? " in backward" : "");
    coordinator_->request(*this, index, "the all-gather of " + bucket.label + model, message);
  }
  while (!bucket.gathered) {
    if (plan_[cursor_].gather) frontier_ = std::max(frontier_, plan_[cursor_].number);
    drop_passed();
    launch_next();
  }
  frontier_ = std::max(frontier_, bucket.number);
  if (plan_.empty()) bucket.keep = frontier_ + 2;
  drop_passed();
  advance();
}

// One round without a plan: gathers what any rank wants, and reduces what all ranks are done with.
void Scheduler::negotiate(int wanted) {
  enum Mark { kWanted, kUnfinished, kUnsent, kMarks };
  const bool flushing = executor_->phase() == Phase::kFlushing;
  Integers marks(count() * kMarks);
  const auto mark = [&](int bucket, Mark kind) -> int64_t& { return marks[bucket * kMarks + kind]; };
  for (int index = 0; index < count(); ++index) {
    mark(index, kWanted) = index == wanted;
    mark(index, kUnfinished) = !flushing && (!in_backward() || buckets_[index].missing > 0);
    mark(index, kUnsent) = executor_->has_unsent(index);
  }
  marks = channel().maximum(std::move(marks), "the next collectives");
  plan_.clear();
  cursor_ = 0;
  if (wanted >= 0) ++frontier_;
  drop_passed();
  for (int index = 0; index < count(); ++index) {
    if (!mark(index, kWanted)) continue;
    launch_gather(index);
    drop_if_idle(index);
    buckets_[index].number = frontier_;
  }
  for (int index = 0; index < count(); ++index) {
    if (mark(index, kUnsent) && !mark(index, kUnfinished)) launch_reduce(index);
  }
}

void Scheduler::release(int index) {
  Bucket& bucket = buckets_[index];
  bucket.readers = std::max(bucket.readers - 1, 0);
  if (frontier_ >= bucket.keep) drop_if_idle(index);
}

// A reader's tensor keeps the memory alive, so dropping is always safe.
void Scheduler::drop(int index) {
  Bucket& bucket = buckets_[index];
  if (bucket.gathered) executor_->release(index, bucket.readers > 0);
  bucket.gathered = false;
  droppable_.erase(index);
}

void Scheduler::drop_if_idle(int index) {
  if (buckets_[index].readers == 0 && !stays_gathered(buckets_[index])) drop(index);
}

void Scheduler::drop_passed() {
  constexpr int kGrace = 2;  // this rank's graph may need an unread bucket a little later than planned
  for (const int index : std::set<int>(droppable_)) {
    if (frontier_ >= buckets_[index].keep + (buckets_[index].unread ? kGrace : 0)) drop_if_idle(index);
  }
}

void Scheduler::drop_all() {
  for (int index = 0; index < count(); ++index) {
    buckets_[index].readers = 0;  // a graph that raised has left some behind
    drop_if_idle(index);
  }
}

void Scheduler::hold(int index) {
  launch_gather(index);
  ++buckets_[index].holds;
}

// A resident bucket is dropped too, or a later edit of a view that the user kept would reach it.
void Scheduler::unhold(int index) {
  Bucket& bucket = buckets_[index];
  if (--bucket.holds > 0) return;
  ++bucket.readers;  // stands for such a view
  drop(index);
  --bucket.readers;
}

void Scheduler::set_memory_plan(int64_t prefetch_bytes, const std::vector<int>& resident) {
  prefetch_bytes_ = prefetch_bytes;
  for (Bucket& bucket : buckets_) bucket.resident = false;
  drop_all();
  for (const int index : resident) buckets_[index].resident = true;
}

}  // namespace dc
