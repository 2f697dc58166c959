// How the ranks of one group agree on what to send next.
//
// No collective starts unless every rank has agreed to it, singly or as part of a plan. Agreements are a
// few bytes between hosts, on a gloo group of their own, so they never wait for a device.
#pragma once

#include <array>
#include <map>
#include <thread>

#include "collectives.h"

namespace dc {

class Runtime;

class Channel {
 public:
  // Numbers that ride on a meeting. Each comes back as its maximum over the ranks.
  using Fields = std::array<int64_t, 6>;

  // `control` is null where there is nobody to agree with.
  Channel(c10d::ProcessGroup* data, bool gloo, c10d::Backend* control);

  int enrol(const std::shared_ptr<Runtime>& runtime);

  // Returns once all ranks are here for the same `purpose`, serving their requests meanwhile, and raises
  // on all of them if the purposes differ. `detail` only goes into error messages.
  Fields meet(const std::string& purpose, Fields fields = {}, const std::string& detail = "");

  // Other ranks may be waiting for any part of a plan, so it runs to its end before the next agreement.
  void finish_plans();

  // Gets `bucket` gathered, or planned, whatever the other ranks are doing.
  void request(Runtime& runtime, int bucket);

  // Raises on all ranks unless they pass the same `purpose`. Safe in the middle of a plan.
  void compare(const std::string& purpose);

  // Replaces each element by its maximum over the ranks.
  void exchange(const Tensor& values, const std::string& purpose) const;

  // Raises if another thread has met the ranks since this one did: they might order the two differently.
  void check_turn() const;

  const Group group;

 private:
  struct Header {
    int64_t purpose, negated_purpose, requester;
    Fields fields;
    bool unanimous() const { return purpose == -negated_purpose; }
  };

  Header post(const std::string& purpose, int64_t requester, Fields fields, const std::string& detail) const;
  [[noreturn]] void report_mismatch(const std::string& doing) const;
  std::shared_ptr<Runtime> requester_of(const Header& header) const;

  c10::intrusive_ptr<c10d::Backend> control_;
  std::map<int, std::weak_ptr<Runtime>> runtimes_;
  int enrolled_ = 0;
  std::thread::id last_to_meet_ = std::this_thread::get_id();
};

}  // namespace dc
