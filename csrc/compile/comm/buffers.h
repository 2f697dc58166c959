// Memory for whole buckets and their shards.
#pragma once

#include <map>
#include <mutex>

#include "common.h"

namespace dc {

// A GPU's allocator keeps what is freed. On a CPU this does, because faulting in fresh pages each step costs
// more than sending them. It never holds much more than was once in use at a time.
class Buffers : public std::enable_shared_from_this<Buffers> {
 public:
  Tensor empty(int64_t numel, at::ScalarType dtype, at::Device device);

 private:
  Tensor take(int64_t bytes);

  std::mutex mutex_;                     // any thread may free a tensor
  std::multimap<int64_t, Tensor> idle_;  // by size
};

}  // namespace dc
