// How the ranks agree on what to send next, for all models that they train together.
//
// No collective starts unless every rank has agreed to it, singly or as part of a plan.
#pragma once

#include <map>
#include <memory>

#include "comm/channel.h"

namespace dc {

class Scheduler;

// A text's hash, which after an exchange tells whether all ranks had the same text.
struct Fingerprint {
  explicit Fingerprint(const std::string& text = "");
  bool same_everywhere() const { return most == -negated_least; }
  int64_t most, negated_least;
};

// What a rank brings to a meeting. Each field comes back as its maximum over the ranks.
struct Message {
  Fingerprint purpose;
  Fingerprint state;      // what else the ranks must have in common
  int64_t requester = 0;  // the model whose weights this rank needs at once

  // At the start of a forward or backward:
  int64_t proposal = 0;     // the length of a new trace that rank 0 wants all ranks to plan from
  int64_t lacks_first = 0;  // the first bucket that backward needs is no longer gathered

  // When gradients are flushed:
  int64_t unsent = 0, any_used = 0, any_unused = 0;
  int64_t edited_apart = 0;  // a custom backward may have added this rank's gradient to a reduced one
  int64_t flag = 0;          // the caller's own
};

class Coordinator {
 public:
  explicit Coordinator(std::shared_ptr<Channel> channel) : channel(std::move(channel)) {}

  int enrol(const std::shared_ptr<Scheduler>& scheduler);

  // Returns once all ranks are here for the same `purpose`, serving their requests meanwhile, and raises
  // on all of them if the purposes differ. `detail` only goes into error messages.
  Message meet(const std::string& purpose, Message message = Message(), const std::string& detail = "");

  // Gets `bucket` gathered, or planned, whatever the other ranks are doing.
  void request(Scheduler& scheduler, int bucket, const std::string& purpose, Message message);

  // Raises on all ranks unless they pass the same `purpose`. Safe in the middle of a plan.
  void compare(const std::string& purpose);

  // Other ranks may be waiting for any part of a plan, so it runs to its end before the next agreement.
  void finish_plans();

  const std::shared_ptr<Channel> channel;

 private:
  Message exchange(const std::string& purpose, Message message, const std::string& detail = "");
  [[noreturn]] void report_mismatch(const std::string& doing);
  std::shared_ptr<Scheduler> scheduler_of(int64_t id) const;
  void for_each_scheduler(void (Scheduler::*method)());

  std::map<int, std::weak_ptr<Scheduler>> schedulers_;
  int enrolled_ = 0;
};

}  // namespace dc
