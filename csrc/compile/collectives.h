// The collectives, each in the form that is fastest on its backend.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "buffers.h"

namespace dc {

// A collective in flight. It owns the buffers involved until wait() returns.
class Transfer {
 public:
  bool pending() const { return !name_.empty(); }
  // On CUDA the current stream waits, not the host.
  void wait();

 private:
  friend class Group;
  std::string name_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
  std::vector<Tensor> buffers_;
  std::function<void()> finish_;
};

class Group {
 public:
  // A null group is a world of one.
  Group(c10d::ProcessGroup* group, bool gloo);

  // `name` shows in profiles and errors. Reductions average, given local_share(). A shard may be a view of the whole.
  Transfer all_reduce(const Tensor& whole, const std::string& name) const;
  Transfer reduce_scatter(const Tensor& shard, const Tensor& whole, Buffers& buffers, const std::string& name) const;
  Transfer all_gather(const Tensor& whole, const Tensor& shard, const std::string& name) const;
  Transfer sum(const Tensor& values, const std::string& name) const;
  Transfer broadcast(const Tensor& values, const std::string& name) const;  // from rank 0

  Tensor own_shard(const Tensor& whole) const { return shard_of(whole, rank); }

  // What a local gradient is multiplied by on its way into a slot. Gloo can only sum, and there it is free.
  double local_share() const { return gloo ? 1.0 / size : 1.0; }

  const int rank, size;
  const bool gloo;

 private:
  Tensor shard_of(const Tensor& whole, int owner) const;
  Transfer start(const std::string& name, std::vector<Tensor> buffers) const;
  c10::intrusive_ptr<c10d::ProcessGroup> group() const;

  // Weak, so that destroy_process_group() really ends the group.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace dc
