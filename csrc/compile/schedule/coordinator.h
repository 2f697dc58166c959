// How the ranks agree on what to send next, for all models that they train together.
//
// No collective starts unless every rank has agreed to it, singly or as part of a plan. The ranks remember which
// plan came next at each point of a step. A rank that wants that one again announces it and goes on without
// waiting; one that wants anything else hears of it at its own exchange, and runs the plan for the others' sake.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "comm/channel.h"
#include "schedule/plan.h"
#include "undo.h"

namespace dc {

class Scheduler;

// A text's hash, which after an exchange tells whether all ranks had the same text.
struct Fingerprint {
  explicit Fingerprint(const std::string& text = "");
  bool same_everywhere() const { return most == -negated_least; }
  int64_t most, negated_least;
};

using Objections = std::array<int64_t, 10>;  // to each of the choices in a vote

// What a rank brings to an exchange. Each field comes back as its maximum over the ranks.
struct Message {
  Fingerprint purpose;
  Fingerprint state;      // what else the ranks must have in common
  int64_t announces = 0;  // this rank has started the expected plan
  int64_t requester = 0;  // the model whose weights this rank needs at once
  int64_t outdated = 0;   // the expected plans no longer fit this rank

  // At the start of a forward or backward:
  int64_t proposal = 0;     // the length of a new trace that rank 0 wants all ranks to plan from
  int64_t lacks_first = 0;  // the first bucket that backward needs is no longer gathered

  // When gradients are flushed:
  Fingerprint used;             // which slots got a gradient
  int64_t unsent = 0;           // some bucket holds a local gradient
  int64_t held_back = 0;        // no_sync() has kept a bucket local, or a shard from the other replicas
  int64_t syncs = 0;            // this rank is outside no_sync()
  int64_t missed_backward = 0;  // this rank has run the plan of a backward that it never made
  int64_t edited_apart = 0;     // a custom backward may have added this rank's gradient to a reduced one
  int64_t flag = 0;             // the caller's own

  int64_t votes = 0;  // this rank is at a vote or settles, and goes on even if the others are elsewhere
  Objections objections{};
};

// A plan as the ranks once agreed to start it.
struct Start {
  int model;
  std::string occasion;  // a rank wants this plan if its own words are the same
  bool backward;
  Plan plan;
  bool skips_first = false;  // its first gather is left over from forward
};

class Coordinator {
 public:
  explicit Coordinator(std::shared_ptr<Channel> channel) : channel(std::move(channel)) {}

  int enrol(const std::shared_ptr<Scheduler>& scheduler);

  // Returns once all ranks are here for the same `purpose`, serving the others meanwhile, and raises on all of
  // them if the purposes differ.
  void meet(const std::string& purpose);

  // One try of that: empty if the ranks ran a plan or a negotiation instead. `detail` only goes into error
  // messages, and `wanted` is the bucket of a requester.
  std::optional<Message> try_to_meet(const std::string& purpose, Message message, const std::string& detail = "",
                                     int wanted = -1);

  // Tells which choices some rank objects to. Never a mismatch: if any rank is elsewhere, that objects to all.
  Objections vote(const std::string& purpose, Objections objections);

  // Serves the other ranks until none of them wants a bucket. Never a mismatch: they may be anywhere.
  void settle();

  // Starts the expected plan without waiting, if that is for this occasion.
  bool announce(const std::string& occasion, const std::string& purpose);
  // After a meeting that agreed on a plan: the ranks will expect it at the same point of the next step.
  void expect_again(const Start& start);
  void expect_nothing();
  void end_step() { point_.second = 0; }

  // Raises on all ranks unless they pass the same `purpose`. Safe in the middle of a plan.
  void compare(const std::string& purpose);

  // Other ranks may be waiting for any part of a plan, so it runs to its end before the next exchange.
  void finish_plans();
  void end_forwards();
  Undo undo() { return undo_of(expected_, point_, outdated); }

  const std::shared_ptr<Channel> channel;
  bool outdated = false;  // as in Message, until the other ranks have heard of it

 private:
  using Point = std::pair<int64_t, int>;  // of a step: the last plan's occasion, and the backwards so far

  Message exchange(const std::string& purpose, Message message, const std::string& detail = "");
  void move_past(const Start& start);
  [[noreturn]] void report_mismatch(const std::string& doing);
  std::shared_ptr<Scheduler> scheduler_of(int64_t id) const;
  void for_each_scheduler(void (Scheduler::*method)());

  std::map<int, std::weak_ptr<Scheduler>> schedulers_;
  int enrolled_ = 0;
  // These change only at exchanges, and alike on all ranks.
  std::map<Point, Start> expected_;
  Point point_;
};

}  // namespace dc
