// From what one rank was seen to do, to the order in which all ranks launch collectives. Pure arithmetic.
#pragma once

#include <cstdint>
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
Plan make_plan(const Trace& trace, const std::vector<int64_t>& bucket_bytes, int64_t prefetch_bytes);

// Each bucket's merge follows the next bucket's reduction, by when its own has had time to finish.
Plan with_merges(const Plan& plan);

// One phase's traces. A trace must come twice in a row to replace the agreed one, so that an odd step
// (an evaluation, say) leaves the plan alone.
struct History {
  Trace agreed, seen, previous, candidate;

  void record(int64_t event);
  bool close();  // tells whether there is a new candidate
};

}  // namespace dc
