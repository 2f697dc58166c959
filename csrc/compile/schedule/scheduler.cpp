#include "schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace dc {

// True on all ranks or on none, so a gather that it skips is skipped everywhere.
static bool stays_gathered(const Scheduler::Bucket& bucket) {
  return bucket.gathered && (bucket.resident || bucket.holds > 0);
}

Scheduler::Scheduler(std::shared_ptr<Coordinator> coordinator, std::vector<Bucket> buckets, bool gathers,
                     bool replicated, bool debug)
    : coordinator_(std::move(coordinator)), buckets_(std::move(buckets)), replicated_(replicated), debug_(debug) {
  // Until a backward has been seen, buckets go in layout order. With gathers, the first one is negotiated.
  for (int index = 0; index < count() && !gathers; ++index) backward_.agreed.push_back(ready(index));
}

void Scheduler::enrol(const std::shared_ptr<Executor>& owner) {
  const std::shared_ptr<Scheduler> self(owner, this);
  executor_ = owner.get();
  self_ = self;
  id_ = coordinator_->enrol(self);
}

Plan Scheduler::plan_for(const Trace& trace) const {
  std::vector<int64_t> bytes;
  for (const Bucket& bucket : buckets_) bytes.push_back(bucket.bytes);
  return make_plan(trace, bytes, prefetch_bytes_);
}

Plan Scheduler::agreed_plan(bool backward, bool merges) const {
  Plan plan = plan_for((backward ? backward_ : forward_).agreed);
  const auto is_frozen = [&](const Step& step) {
    return step.kind == Step::kReduce && !executor_->is_trainable(step.bucket);
  };
  plan.erase(std::remove_if(plan.begin(), plan.end(), is_frozen), plan.end());
  return replicated_ && merges ? with_merges(plan) : plan;
}

int64_t Scheduler::proposal(const History& history) const {
  return channel().rank == 0 && history.candidate != history.agreed ? history.candidate.size() : 0;
}

void Scheduler::accept(History& history, int64_t proposal) {
  if (proposal == 0) return;
  const Trace least(proposal, INT64_MIN);
  history.agreed = channel().maximum(channel().rank == 0 ? history.candidate : least, "a new plan");
}

void Scheduler::close(History& history) { coordinator_->outdated |= history.close() && proposal(history) > 0; }

Undo Scheduler::undo() {
  return undo_of(negotiations, detours, latest_detour, last_detour_, buckets_, forward_, backward_, plan_, cursor_,
                 until_plan_ends_, frontier_, unplanned_, ends_backward_, last_reduced_, droppable_);
}

void Scheduler::follow(const Start& start) {
  plan_ = start.plan;
  cursor_ = 0;
  until_plan_ends_ = plan_.empty() || channel().size == 1 ? nullptr : self_.lock();
  frontier_ = 0;
  for (Bucket& bucket : buckets_) bucket.number = -1, bucket.keep = 0, bucket.unread = false;
  if (start.skips_first) launch_next(/*skip=*/true);
}

void Scheduler::start_agreed(const Start& start) {
  if (!debug_) coordinator_->expect_again(start);  // its comparisons need every rank at an exchange
  follow(start);
}

void Scheduler::serve(const Start& start) {
  served_backwards_ += start.backward;
  serving_ = true;
  follow(start);
  finish_plan();
}

void Scheduler::forget_served() {
  if (std::exchange(served_backwards_, 0) > 0) executor_->discard_served();
}

// Gets the bucket gathered, or planned, whatever the other ranks are doing.
void Scheduler::request(int bucket) {
  const std::string purpose = "the all-gather of " + buckets_[bucket].label + " of model " + std::to_string(id_) +
                              (in_backward() ? " in backward" : "");
  Message message;
  message.requester = id_;
  message.proposal = proposal(forward_);
  coordinator_->finish_plans();
  while (!buckets_[bucket].gathered && !coordinator_->announce(purpose, purpose)) {
    const auto reply = coordinator_->try_to_meet(purpose, message, "", bucket);
    if (!reply) continue;
    if (in_backward()) return negotiate(bucket);
    // All ranks need it, so they follow the agreed trace from there to the end of that forward, if it holds the bucket.
    accept(forward_, reply->proposal);
    const Trace& trace = forward_.agreed;
    const auto first = std::find(trace.begin(), trace.end(), needed(bucket));
    if (first == trace.end()) return negotiate(bucket);
    return start_agreed({id_, purpose, false, plan_for(Trace(first, std::find(first, trace.end(), kForwardEnds)))});
  }
}

void Scheduler::settle() {
  // Inside gathered(), each rank is on its own.
  if (std::any_of(buckets_.begin(), buckets_.end(), [](const Bucket& bucket) { return bucket.holds > 0; })) return;
  if (!forward_.seen.empty()) forward_.record(kForwardEnds);
  coordinator_->settle();
}

void Scheduler::begin_backward(const std::vector<int>& missing, const std::string& setup, bool merges) {
  for (int index = 0; index < count(); ++index) buckets_[index].missing = missing[index];
  const std::string purpose = "the start of a backward",
                    occasion = std::to_string(id_) + setup + (merges && replicated_ ? "+" : "");
  const int first = backward_.agreed.empty() ? 0 : backward_.agreed.front() / 2;
  const std::string detail = ", before sending " + buckets_[first].label;
  coordinator_->finish_plans();
  coordinator_->end_forwards();
  unplanned_ = nullptr;
  std::optional<Message> reply;
  while (!reply) {
    if (served_backwards_ > 0) {
      --served_backwards_;
      unplanned_ = "other ranks began backward while this one was on another path";
      return;
    }
    if (coordinator_->announce(occasion, purpose + detail)) return;
    Message message;
    message.state = Fingerprint(occasion);
    message.proposal = proposal(backward_);
    message.lacks_first = backward_.agreed.empty() || !buckets_[first].gathered;
    reply = coordinator_->try_to_meet(purpose, message, detail);
  }
  if (!reply->state.same_everywhere()) {
    unplanned_ = "the ranks freeze different parameters, or reach two models in a different order";
    return follow({id_, occasion, true, {}});
  }
  accept(backward_, reply->proposal);
  Start start{id_, occasion, true, agreed_plan(true, merges)};
  // Backward usually begins with the weights that forward ended on.
  const bool gathers_first =
      !start.plan.empty() && start.plan[0].kind == Step::kGather && start.plan[0].bucket == first;
  start.skips_first = gathers_first && !reply->proposal && !reply->lacks_first;
  coordinator_->outdated |= gathers_first && reply->proposal;  // `first` was the old plan's, so ask again next time
  start_agreed(start);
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
  close(backward_);
  ends_backward_ = true;
}

void Scheduler::abandon_backward() {
  finish_plan();
  backward_.seen.clear();
}

Message Scheduler::flush(const std::string& purpose, Message message) {
  coordinator_->finish_plans();
  const std::string detail = last_reduced_ < 0 ? "" : ", with " + buckets_[last_reduced_].label + " in flight";
  const bool ends_backward = std::exchange(ends_backward_, false);
  coordinator_->end_forwards();
  std::optional<Message> reply;
  while (!reply) {  // serving the others may change any of these
    message.unsent = message.unmerged = false;
    for (int index = 0; index < count(); ++index) {
      message.unsent |= executor_->has_unsent(index);
      message.unmerged |= executor_->has_unmerged(index);
    }
    message.missed_backward = served_backwards_ > 0;
    reply = coordinator_->try_to_meet(purpose + " of model " + std::to_string(id_), message, detail);
  }
  if (!ends_backward) coordinator_->end_step();
  if (reply->unsent || (reply->unmerged && reply->merges)) negotiate(-1, reply->merges);
  if (reply->unsent && ends_backward) {
    note_detour(unplanned_ ? unplanned_
                           : "some rank finished the gradients of " + buckets_[last_reduced_].label +
                                 " later than the plan sends them");
  }
  last_reduced_ = -1;
  return *reply;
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

// A gradient that comes later waits for the flush: a wrong guess at completeness costs time, never a gradient.
void Scheduler::launch_reduce(int index) {
  if (debug_) coordinator_->compare("the reduction of " + buckets_[index].label);
  executor_->reduce(index, serving_);
  last_reduced_ = index;
}

void Scheduler::launch_merge(int index) {
  if (debug_) coordinator_->compare("the all-reduce between replicas of " + buckets_[index].label);
  executor_->merge(index, serving_);
}

void Scheduler::advance() {
  while (cursor_ < plan_.size()) {
    const Step& step = plan_[cursor_];
    if (step.kind == Step::kGather ? step.start > frontier_ : buckets_[step.bucket].missing > 0) return;
    launch_next();
  }
}

void Scheduler::finish_plan() {
  while (cursor_ < plan_.size()) {
    const Step step = plan_[cursor_];
    launch_next();
    if (step.kind == Step::kGather) drop_if_idle(step.bucket);
  }
  serving_ = false;
}

void Scheduler::acquire(int index) {
  ++buckets_[index].readers;
  if (buckets_[index].holds == 0) need(index);
  buckets_[index].unread = false;
}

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

// One round without a plan: gathers what any rank wants, and reduces what all ranks are done with.
void Scheduler::negotiate(int wanted, bool merges) {
  enum Mark { kWanted, kUnfinished, kUnsent, kUnmerged, kMarks };
  ++negotiations;
  const bool flushing = executor_->phase() == Phase::kFlushing;
  Integers marks(count() * kMarks);
  const auto mark = [&](int bucket, Mark kind) -> int64_t& { return marks[bucket * kMarks + kind]; };
  for (int index = 0; index < count(); ++index) {
    mark(index, kWanted) = index == wanted;
    mark(index, kUnfinished) = !flushing && (!in_backward() || buckets_[index].missing > 0);
    mark(index, kUnsent) = executor_->has_unsent(index);
    mark(index, kUnmerged) = executor_->has_unmerged(index);
  }
  marks.push_back(shed_to_);
  marks = channel().maximum(std::move(marks), "the next collectives");
  if (marks.back() >= 0) shed_everywhere(marks.back());
  plan_.clear();
  cursor_ = 0;
  if (wanted >= 0) ++frontier_;
  drop_passed();
  for (int index = 0; index < count(); ++index) {
    if (!mark(index, kWanted)) continue;
    note_detour("some rank needed " + buckets_[index].label + " where the plan doesn't gather it");
    launch_gather(index);
    drop_if_idle(index);
    buckets_[index].number = frontier_;
  }
  for (int index = 0; index < count(); ++index) {
    if (mark(index, kUnsent) && !mark(index, kUnfinished)) launch_reduce(index);
  }
  for (int index = 0; index < count() && merges && replicated_; ++index) {
    if (mark(index, kUnsent) || mark(index, kUnmerged)) launch_merge(index);
  }
}

void Scheduler::note_detour(const std::string& cause) {
  if (forward_.agreed.empty() && backward_.agreed.empty()) return;  // there is no plan to leave yet
  detours += std::exchange(last_detour_, negotiations) != negotiations;
  latest_detour = cause;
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
  coordinator_->expect_nothing();
  for (Bucket& bucket : buckets_) bucket.resident = false;
  drop_all();
  for (const int index : resident) buckets_[index].resident = true;
}

void Scheduler::shed(int64_t prefetch_bytes) {
  Message message;
  message.requester = id_;
  shed_to_ = prefetch_bytes;
  while (shed_to_ >= 0) {  // until this model's next negotiation, which any rank's request may bring about
    if (coordinator_->try_to_meet("a leaner memory plan for model " + std::to_string(id_), message)) negotiate();
  }
}

// The other ranks may be inside a graph, so their readers keep what they hold.
void Scheduler::shed_everywhere(int64_t prefetch_bytes) {
  prefetch_bytes_ = prefetch_bytes;
  shed_to_ = -1;
  coordinator_->expect_nothing();
  for (int index = 0; index < count(); ++index) {
    if (!std::exchange(buckets_[index].resident, false) || !buckets_[index].gathered) continue;
    droppable_.insert(index);
    drop_if_idle(index);
  }
}

}  // namespace dc
