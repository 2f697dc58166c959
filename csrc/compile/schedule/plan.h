// From what one rank was seen to do, to the order in which all ranks launch collectives. Pure arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace dc {

// What happened in one forward or backward: which buckets' weights were needed, and when their
// gradients were ready.
using Trace = std::vector<int64_t>;
inline int64_t needed(int bucket) { return 2 * bucket; }
inline int64_t ready(int bucket) { return 2 * bucket + 1; }
inline constexpr int64_t kForwardEnds = -1;  // a model has returned; several forwards may precede one backward

// Gathers are numbered in the order of need. The frontier is the highest number needed so far. With room to
// prefetch one bucket, the trace "needed 2, ready 2, needed 1, ready 1" of a backward gives this plan:
//
//   gather 2 (number 0, start 0, keep 1), gather 1 (number 1, start 0, keep 2), reduce 2, reduce 1
struct Step {
  enum Kind { kGather, kReduce, kMerge };  // the last averages a reduced shard with the other replicas'
  int bucket;
  Kind kind;
  int number = 0;
  int start = 0;  // the frontier at which the gather is launched
  int keep = 0;   // the frontier at which its result is dropped
};
using Plan = std::vector<Step>;

// A gather starts early while less than `prefetch_bytes` of others lie between it and the frontier.
inline Plan make_plan(const Trace& trace, const std::vector<int64_t>& bucket_bytes, int64_t prefetch_bytes) {
  constexpr int kHeldAcross = 2;  // other gathers between two needs that share one gather
  Plan gathers;
  std::vector<Plan> reduces_after(1);  // by the number of gathers needed so far
  std::vector<int> latest(bucket_bytes.size(), -1);
  for (const int64_t event : trace) {
    if (event == kForwardEnds) continue;
    const int bucket = event / 2, count = gathers.size();
    Step* earlier = latest[bucket] < 0 ? nullptr : &gathers[latest[bucket]];
    if (event == ready(bucket)) {
      reduces_after.back().push_back({bucket, Step::kReduce});
    } else if (earlier && count - earlier->keep <= kHeldAcross) {
      earlier->keep = count;
    } else {
      int start = std::max(count - 1, 0);
      int64_t between = 0;
      while (start > 0 && (between += bucket_bytes[gathers[start].bucket]) < prefetch_bytes) --start;
      start = std::max({start, earlier ? earlier->keep : 0, count ? gathers.back().start : 0});
      gathers.push_back({bucket, Step::kGather, count, start, count + 1});
      reduces_after.emplace_back();
      latest[bucket] = count;
    }
  }
  Plan plan;
  auto gather = gathers.begin();
  for (int count = 0; count < static_cast<int>(reduces_after.size()); ++count) {
    for (; gather != gathers.end() && gather->start < count; ++gather) plan.push_back(*gather);
    plan.insert(plan.end(), reduces_after[count].begin(), reduces_after[count].end());
  }
  return plan;
}

// Each bucket's merge follows the next bucket's reduction, by when its own has had time to finish.
inline Plan with_merges(const Plan& plan) {
  Plan result;
  int previous = -1;
  for (const Step& step : plan) {
    result.push_back(step);
    if (step.kind != Step::kReduce) continue;
    if (previous >= 0) result.push_back({previous, Step::kMerge});
    previous = step.bucket;
  }
  if (previous >= 0) result.push_back({previous, Step::kMerge});
  return result;
}

// One phase's traces. A trace must come twice in a row to replace the agreed one, so that an odd step
// (an evaluation, say) leaves the plan alone.
struct History {
  Trace agreed, seen, previous, candidate;

  void record(int64_t event) {
    if (seen.empty() || seen.back() != event) seen.push_back(event);
  }

  // Tells whether there is a new candidate.
  bool close() {
    if (seen.empty()) return false;
    const bool is_new = (previous.empty() || seen == previous) && seen != candidate;
    if (is_new) candidate = seen;
    previous = std::exchange(seen, {});
    return is_new;
  }
};

}  // namespace dc
