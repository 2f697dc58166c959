// When each of one model's collectives starts. It knows buckets only by number, and no tensors.
//
// No collective starts unless all ranks will start it. Here two ranks run a stage-3 forward whose plan is "gather A,
// gather B", and this time rank 1 takes a branch that needs bucket C too:
//
//   rank 0                                    rank 1
//   needs A. The ranks expect this plan       the same
//   here, so it *announces* it: it posts
//   a message, and doesn't wait
//   follows the plan: gathers A and B         gathers A and B
//   its forward ends, and it *settles*:       needs C, which the plan lacks, and *requests* it
//   it waits until nobody needs its shards
//               both *negotiate*: they exchange what each wants, and gather C
//   waits again                               its forward ends too, and both go on
//
// Had rank 1 needed C first, it would have heard of the announcement, *served* the plan for rank 0's sake, and then
// asked again. Negotiating is slower than a plan, and works for any program.
#pragma once

#include <functional>
#include <set>

#include "schedule/coordinator.h"
#include "schedule/plan.h"

namespace dc {

//   kIdle ──► kBackward ──► kFlushing ──► kIdle       a backward
//   kIdle ──► kLocalBackward ──► kIdle                one that sends nothing, inside no_sync()
//   kIdle ──► kFlushing ──► kIdle                     clipping, a step, or a read of a gradient
enum class Phase { kIdle, kLocalBackward, kBackward, kFlushing };

// What a scheduler asks and commands. Every rank gets the same gathers, reductions and merges, in the same order.
struct Executor {
  virtual ~Executor() = default;
  virtual Phase phase() const = 0;
  virtual bool is_trainable(int bucket) const = 0;
  virtual bool has_unsent(int bucket) const = 0;
  virtual bool has_unmerged(int bucket) const = 0;
  virtual void gather(int bucket) = 0;
  virtual void release(int bucket, bool still_read) = 0;
  // When `serving`, this rank has not begun the backward: it sends zeros, and sets aside what it gets.
  virtual void reduce(int bucket, bool serving) = 0;
  virtual void merge(int bucket, bool serving) = 0;
  virtual void discard_served() = 0;
};

class Scheduler {
 public:
  struct Bucket {
    std::string label;
    int64_t bytes = 0;
    int missing = 0;  // gradients that this backward has yet to deliver
    bool gathered = false;
    bool resident = false;      // stays gathered until the weights change
    bool stays_local = false;   // its gradient is not reduced inside no_sync()
    bool unread = false;        // gathered ahead of its need
    int readers = 0;            // between acquire() and release()
    int holds = 0;              // open gathered() contexts
    int number = -1, keep = 0;  // as in Step
  };

  // With `debug`, the ranks compare each collective before it starts.
  Scheduler(std::shared_ptr<Coordinator> coordinator, std::vector<Bucket> buckets, bool gathers, bool replicated,
            bool debug);
  void enrol(const std::shared_ptr<Executor>& executor);

  // `missing` is by bucket. Ranks follow one plan only if their `setup` is the same.
  void begin_backward(const std::vector<int>& missing, const std::string& setup, bool syncs);
  void delivered(int bucket);
  void end_backward();
  void abandon_backward();
  // Collective: reduces whatever any rank has not sent yet, but for what no_sync() holds back on all ranks.
  Message flush(const std::string& purpose, Message message);

  // Whole weights. Before all but the first two, the caller has met the other ranks.
  void acquire(int bucket);
  void release(int bucket);
  void hold(int bucket);
  void unhold(int bucket);
  void drop(int bucket);
  void gather_if_resident(int bucket);  // ahead of the forward that will need it
  void set_memory_plan(int64_t prefetch_bytes, const std::vector<int>& resident, const std::vector<int>& local);
  void drop_all();
  // One rank may call it alone: all ranks prefetch only so much from now on, and keep nothing resident or local.
  void ask_for_leaner_plan(int64_t prefetch_bytes);

  // At the end of a forward: returns once no rank needs this one's shards, so that it may wait for them elsewhere.
  void settle();
  bool forward_has_ended() const { return !forward_.seen.empty() && forward_.seen.back() == kForwardEnds; }

  // For the coordinator.
  void finish_plan();
  void end_forward() { close(forward_); }
  void follow(const Start& start);  // makes it the current plan
  void serve(const Start& start);   // runs all of it now, for ranks that have started it
  void forget_served();
  void negotiate(int wanted = -1, bool syncs = false);

  // Whether the next run will follow the same plans as the last.
  bool is_settled() const { return !proposal(forward_) && !proposal(backward_) && !owes_backward(); }
  bool holds_back() const;  // whether no_sync() leaves anything for a later backward to send
  bool owes_backward() const { return served_backwards_ > 0; }
  Undo undo();

  Plan agreed_plan(bool backward, bool syncs = true) const;
  const Bucket& bucket(int index) const { return buckets_.at(index); }
  Channel& channel() const { return *coordinator_->channel; }
  int id() const { return id_; }

  int64_t negotiations = 0;
  int64_t plan_misses = 0;  // those of them that a plan should have spared
  std::string latest_miss;  // why the last of those was needed

 private:
  int count() const { return buckets_.size(); }
  bool in_backward() const { return executor_->phase() == Phase::kBackward; }
  Plan plan_for(const Trace& trace) const;
  int64_t proposal(const History& history) const;
  void accept(History& history, int64_t proposal);
  void close(History& history);
  void start_agreed(const Start& start);
  void request(int bucket);
  void note_plan_miss(const std::string& cause);
  void take_leaner_plan(int64_t prefetch_bytes, const std::function<bool(int bucket)>& is_unsent);
  void need(int bucket);
  void advance();
  void launch_next(bool skip = false);
  void launch_gather(int bucket);
  void launch_reduce(int bucket);
  void launch_merge(int bucket);
  void drop_if_idle(int bucket);
  void drop_passed();

  const std::shared_ptr<Coordinator> coordinator_;
  std::vector<Bucket> buckets_;
  const bool replicated_, debug_;
  Executor* executor_ = nullptr;
  std::weak_ptr<Scheduler> self_;  // shares the executor's life
  int id_ = 0;

  History forward_, backward_;
  Plan plan_;
  size_t cursor_ = 0;
  // Ranks delete a model at different times, but all must launch the whole of its plan.
  std::shared_ptr<Scheduler> until_plan_ends_;
  int frontier_ = 0;
  bool serving_ = false;
  int served_backwards_ = 0;         // whose plan this rank has run before beginning them
  const char* unplanned_ = nullptr;  // why this backward has no plan, until it is flushed
  bool ends_backward_ = false;
  int64_t prefetch_bytes_ = 0;
  int64_t wanted_prefetch_ = -1;  // what ask_for_leaner_plan() asks for, until the other ranks have heard of it
  int64_t last_miss_ = 0;         // the number of its negotiation
  int last_reduced_ = -1;         // since the last flush; for error messages
  std::set<int> droppable_;       // gathered, and not resident
};

}  // namespace dc
