// How a scheduler comes by a plan that all ranks share, and what it does without one. scheduler.h has an example.
#include <algorithm>
#include <utility>

#include "schedule/scheduler.h"

namespace dc {

Scheduler::Scheduler(std::shared_ptr<Coordinator> coordinator, std::vector<Bucket> buckets, bool gathers,
                     bool replicated, bool debug)
    : coordinator_(std::move(coordinator)), buckets_(std::move(buckets)), replicated_(replicated), debug_(debug) {
  // Until a backward has been seen, buckets go in layout order. With gathers, the first one is negotiated.
  for (int index = 0; index < count() && !gathers; ++index) backward_.agreed.push_back(ready(index));
}

void Scheduler::enrol(const std::shared_ptr<Executor>& executor) {
  const std::shared_ptr<Scheduler> self(executor, this);
  executor_ = executor.get();
  self_ = self;
  id_ = coordinator_->enrol(self);
}

Undo Scheduler::undo() {
  return undo_of(negotiations, plan_misses, latest_miss, last_miss_, buckets_, forward_, backward_, plan_, cursor_,
                 until_plan_ends_, frontier_, unplanned_, ends_backward_, last_reduced_, droppable_);
}

Plan Scheduler::plan_for(const Trace& trace) const {
  std::vector<int64_t> bytes;
  // A resident bucket has its memory anyway, so prefetching reaches past it.
  for (const Bucket& bucket : buckets_) bytes.push_back(bucket.resident ? 0 : bucket.bytes);
  return make_plan(trace, bytes, prefetch_bytes_);
}

Plan Scheduler::agreed_plan(bool backward, bool syncs) const {
  Plan plan = plan_for((backward ? backward_ : forward_).agreed);
  const auto is_left_out = [&](const Step& step) {
    if (step.kind != Step::kReduce) return false;
    return !executor_->is_trainable(step.bucket) || (!syncs && buckets_[step.bucket].stays_local);
  };
  plan.erase(std::remove_if(plan.begin(), plan.end(), is_left_out), plan.end());
  return replicated_ && syncs ? with_merges(plan) : plan;
}

// The length of the trace that this rank wants all to plan from, or zero. Only rank 0 proposes.
int64_t Scheduler::proposal(const History& history) const {
  return channel().rank == 0 && history.candidate != history.agreed ? history.candidate.size() : 0;
}

// Gives every rank the proposed trace.
void Scheduler::accept(History& history, int64_t proposal) {
  if (proposal == 0) return;
  const Trace least(proposal, INT64_MIN);
  history.agreed = channel().maximum(channel().rank == 0 ? history.candidate : least, "a new plan");
}

void Scheduler::close(History& history) { coordinator_->outdated |= history.close() && proposal(history) > 0; }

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

// Starts the backward's plan: at once if the ranks expect it here, and otherwise after they have met.
void Scheduler::begin_backward(const std::vector<int>& missing, const std::string& setup, bool syncs) {
  for (int index = 0; index < count(); ++index) buckets_[index].missing = missing[index];
  const std::string purpose = "the start of a backward",
                    occasion = std::to_string(id_) + setup + (syncs && holds_back() ? "+" : "");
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
  Start start{id_, occasion, true, agreed_plan(true, syncs)};
  // Backward usually begins with the weights that forward ended on.
  const bool gathers_first =
      !start.plan.empty() && start.plan[0].kind == Step::kGather && start.plan[0].bucket == first;
  start.skips_first = gathers_first && !reply->proposal && !reply->lacks_first;
  coordinator_->outdated |= gathers_first && reply->proposal;  // `first` was the old plan's, so ask again next time
  start_agreed(start);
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
    message.unsent = message.held_back = false;
    for (int index = 0; index < count(); ++index) {
      (buckets_[index].stays_local ? message.held_back : message.unsent) |= executor_->has_unsent(index);
      message.held_back |= executor_->has_unmerged(index);
    }
    message.missed_backward = served_backwards_ > 0;
    reply = coordinator_->try_to_meet(purpose + " of model " + std::to_string(id_), message, detail);
  }
  if (!ends_backward) coordinator_->end_step();
  if (reply->unsent || (reply->held_back && reply->syncs)) negotiate(-1, reply->syncs);
  if (reply->unsent && ends_backward) {
    note_plan_miss(unplanned_ ? unplanned_
                              : "some rank finished the gradients of " + buckets_[last_reduced_].label +
                                    " later than the plan sends them");
  }
  last_reduced_ = -1;
  return *reply;
}

// One round without a plan: gathers what any rank wants, and reduces what all ranks are done with.
void Scheduler::negotiate(int wanted, bool syncs) {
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
  marks.push_back(wanted_prefetch_);
  marks = channel().maximum(std::move(marks), "the next collectives");
  if (marks.back() >= 0) take_leaner_plan(marks.back(), [&](int bucket) { return mark(bucket, kUnsent); });
  plan_.clear();
  cursor_ = 0;
  if (wanted >= 0) ++frontier_;
  drop_passed();
  for (int index = 0; index < count(); ++index) {
    if (!mark(index, kWanted)) continue;
    note_plan_miss("some rank needed " + buckets_[index].label + " where the plan doesn't gather it");
    launch_gather(index);
    drop_if_idle(index);
    buckets_[index].number = frontier_;
  }
  for (int index = 0; index < count(); ++index) {
    const bool is_due = !mark(index, kUnfinished) && (syncs || !buckets_[index].stays_local);
    if (mark(index, kUnsent) && is_due) launch_reduce(index);
  }
  for (int index = 0; index < count() && syncs && replicated_; ++index) {
    if (mark(index, kUnsent) || mark(index, kUnmerged)) launch_merge(index);
  }
}

void Scheduler::note_plan_miss(const std::string& cause) {
  if (forward_.agreed.empty() && backward_.agreed.empty()) return;  // there is no plan to leave yet
  plan_misses += std::exchange(last_miss_, negotiations) != negotiations;
  latest_miss = cause;
}

void Scheduler::set_memory_plan(int64_t prefetch_bytes, const std::vector<int>& resident,
                                const std::vector<int>& local) {
  prefetch_bytes_ = prefetch_bytes;
  coordinator_->expect_nothing();
  for (Bucket& bucket : buckets_) bucket.resident = bucket.stays_local = false;
  drop_all();
  for (const int index : resident) buckets_[index].resident = true;
  for (const int index : local) buckets_[index].stays_local = true;
}

bool Scheduler::holds_back() const {
  return replicated_ ||
         std::any_of(buckets_.begin(), buckets_.end(), [](const Bucket& each) { return each.stays_local; });
}

void Scheduler::ask_for_leaner_plan(int64_t prefetch_bytes) {
  Message message;
  message.requester = id_;
  wanted_prefetch_ = prefetch_bytes;
  while (wanted_prefetch_ >= 0) {  // until this model's next negotiation, which any rank's request may bring about
    if (coordinator_->try_to_meet("a leaner memory plan for model " + std::to_string(id_), message)) negotiate();
  }
}

// Takes the leaner plan that some rank asked for. Others may be inside a graph, so readers keep what they hold.
void Scheduler::take_leaner_plan(int64_t prefetch_bytes, const std::function<bool(int bucket)>& is_unsent) {
  prefetch_bytes_ = prefetch_bytes;
  wanted_prefetch_ = -1;
  coordinator_->expect_nothing();
  for (int index = 0; index < count(); ++index) {
    if (std::exchange(buckets_[index].stays_local, false) && is_unsent(index)) launch_reduce(index);
    if (!std::exchange(buckets_[index].resident, false) || !buckets_[index].gathered) continue;
    droppable_.insert(index);
    drop_if_idle(index);
  }
}

void Scheduler::gather_if_resident(int index) {
  if (buckets_[index].resident) launch_gather(index);
}

void Scheduler::hold(int index) {
  launch_gather(index);
  ++buckets_[index].holds;
}

// Ends a hold. Even a resident bucket is dropped, or a later edit of a view that the user kept would reach it.
void Scheduler::unhold(int index) {
  Bucket& bucket = buckets_[index];
  if (--bucket.holds > 0) return;
  ++bucket.readers;  // stands for such a view
  drop(index);
  --bucket.readers;
}

}  // namespace dc
