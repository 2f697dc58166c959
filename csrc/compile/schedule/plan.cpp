#include "schedule/plan.h"

#include <algorithm>
#include <utility>

namespace dc {

Plan make_plan(const Trace& trace, const std::vector<int64_t>& bucket_bytes, int64_t prefetch_bytes) {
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

Plan with_merges(const Plan& plan) {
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

void History::record(int64_t event) {
  if (seen.empty() || seen.back() != event) seen.push_back(event);
}

bool History::close() {
  if (seen.empty()) return false;
  const bool is_new = (previous.empty() || seen == previous) && seen != candidate;
  if (is_new) candidate = seen;
  previous = std::exchange(seen, {});
  return is_new;
}

}  // namespace dc
