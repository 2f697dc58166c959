// When each collective starts.
//
// Ranks follow an agreed plan without talking. A rank that needs something the plan doesn't hold runs the
// plan to its end and then negotiates, which is slower and works for any program.
#include "runtime.h"

namespace dc {

Plan Runtime::agreed_plan(bool backward) const {
  std::vector<int64_t> bytes;
  for (const Bucket& bucket : buckets) bytes.push_back(bucket.numel * c10::elementSize(bucket.dtype));
  Plan plan = make_plan((backward ? backward_history_ : forward_).agreed, bytes, prefetch_bytes_);
  const auto reduces_nothing = [&](const Step& step) {
    const std::vector<int>& members = buckets[step.bucket].slots;
    return !step.gather && std::none_of(members.begin(), members.end(), [&](int i) { return slots[i].trainable(); });
  };
  plan.erase(std::remove_if(plan.begin(), plan.end(), reduces_nothing), plan.end());
  return plan;
}

// The length of a new trace that rank 0 wants all ranks to plan from, or 0.
int64_t Runtime::proposal(const History& history) const {
  return channel->group.rank == 0 && history.candidate != history.agreed ? history.candidate.size() : 0;
}

void Runtime::adopt(History& history, int64_t proposal) {
  if (proposal == 0) return;
  history.agreed = channel->group.rank == 0 ? history.candidate : Trace(proposal);
  channel->exchange(at::from_blob(history.agreed.data(), {proposal}, at::kLong), "a new plan");
}

void Runtime::start_plan(Plan plan, int frontier) {
  plan_ = std::move(plan);
  cursor_ = 0;
  until_plan_ends_ = plan_.empty() || channel->group.size == 1 ? nullptr : shared_from_this();
  frontier_ = frontier;
  for (Bucket& bucket : buckets) {
    bucket.number = -1;
    bucket.keep = 0;
    bucket.unread = false;
  }
}

// All ranks need `bucket`. Follows the forward plan from there on, if it holds the bucket.
bool Runtime::start_forward(int bucket, int64_t proposal) {
  if (in_backward()) return false;
  adopt(forward_, proposal);
  Plan plan = agreed_plan(false);
  const auto first = std::find_if(plan.begin(), plan.end(), [&](const Step& step) { return step.bucket == bucket; });
  if (first == plan.end()) return false;
  start_plan(Plan(first, plan.end()), first->number);
  return true;
}

void Runtime::start_backward() {
  channel->finish_plans();
  std::string identity = std::to_string(id);
  for (const Slot& slot : slots) identity += slot.trainable() ? 't' : 'f';
  const int64_t hash = fingerprint(identity);
  const Trace& agreed = backward_history_.agreed;
  const int first = agreed.empty() ? 0 : agreed.front() / 2;
  const bool lacks_first = agreed.empty() || !buckets[first].whole.defined();
  const auto reply = channel->meet("the start of a backward", {hash, -hash, proposal(backward_history_), lacks_first},
                                   ", before sending " + label(first));
  // Ranks that reach two models in a different order, or freeze different parameters, negotiate it all.
  if (reply[0] != -reply[1]) return start_plan({}, 0);
  adopt(backward_history_, reply[2]);
  start_plan(agreed_plan(true), 0);
  // Backward usually begins with the weights that forward ended on.
  if (!reply[2] && !reply[3] && !plan_.empty() && plan_.front().gather && plan_.front().bucket == first) {
    launch_next(/*skip=*/true);
  }
}

void Runtime::launch_next(bool skip) {
  const Step step = plan_[cursor_++];
  if (cursor_ == plan_.size()) until_plan_ends_.reset();  // every caller holds a reference of its own
  if (!step.gather) return launch_reduce(step.bucket);
  if (!skip) launch_gather(step.bucket);
  buckets[step.bucket].number = step.number;
  buckets[step.bucket].keep = step.keep;
}

void Runtime::advance() {
  while (cursor_ < plan_.size()) {
    const Step& step = plan_[cursor_];
    if (step.gather ? step.start > frontier_ : buckets[step.bucket].incomplete > 0) return;
    launch_next();
  }
}

void Runtime::finish_plan() {
  if (cursor_ == plan_.size()) return;
  const Inside inside(*this);
  while (cursor_ < plan_.size()) {
    const Step step = plan_[cursor_];
    const Bucket& bucket = buckets[step.bucket];
    launch_next();
    if (step.gather && bucket.readers == 0 && !stays_gathered(bucket)) drop(step.bucket);
  }
}

void Runtime::need(int index) {
  Bucket& bucket = buckets[index];
  History& history = in_backward() ? backward_history_ : forward_;
  history.record(needed(index));
  if (&history == &forward_ && history.seen.size() > 16 * buckets.size()) {
    // A loop of forwards has no end that shows. Its trace is better than none, but replaces none.
    history.previous.empty() ? history.close() : history.seen.clear();
  }

  const auto planned = [&]() -> const Step* {
    const auto step = std::find_if(plan_.begin() + cursor_, plan_.end(),
                                   [&](const Step& step) { return step.gather && step.bucket == index; });
    return step == plan_.end() ? nullptr : &*step;
  };
  // A resident bucket is never waited for, so it moves the frontier here.
  if (stays_gathered(bucket) && frontier_ >= bucket.keep) {
    if (const Step* step = planned()) frontier_ = std::max(frontier_, step->number);
  }
  if (!bucket.whole.defined() && !planned()) channel->request(*this, index);
  while (!bucket.whole.defined()) {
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
void Runtime::negotiate(int wanted) {
  const Inside inside(*this);
  const int64_t count = buckets.size();
  const Tensor marks = at::zeros({3, count}, at::kByte);
  uint8_t* wants = marks.data_ptr<uint8_t>();
  uint8_t *unfinished = wants + count, *unsent = unfinished + count;
  for (const int index : c10::irange(count)) {
    wants[index] = index == wanted;
    unfinished[index] = !settling_ && (!in_backward() || buckets[index].incomplete > 0);
    unsent[index] = dirty(buckets[index]);
  }
  channel->exchange(marks, "the next collectives");
  plan_.clear();
  cursor_ = 0;
  if (wanted >= 0) ++frontier_;
  drop_passed();
  for (const int index : c10::irange(count)) {
    if (!wants[index]) continue;
    launch_gather(index);
    if (buckets[index].readers == 0 && !stays_gathered(buckets[index])) drop(index);
    buckets[index].number = frontier_;
  }
  for (const int index : c10::irange(count)) {
    if (unsent[index] && !unfinished[index]) launch_reduce(index);
  }
}

}  // namespace dc
