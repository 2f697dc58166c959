// The collectives of one process group, each in the form that is fastest on its backend.
#pragma once

#include <torch/version.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "comm/buffers.h"

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 13
#define all_to_all_single alltoall_base
#define reduce_scatter_single _reduce_scatter_base
#define all_gather_single _allgather_base
#endif

namespace dc {

inline constexpr const char* kGroupDestroyed =
    "this model's process group has been destroyed. Call destroy_process_group() last.";

// Raises the error of a wait for other ranks, with its likely causes.
[[noreturn]] void give_up(int rank, const std::string& awaited, const std::exception& cause);

// A collective in flight. It owns the buffers involved until wait() returns.
struct Transfer {
  int rank = 0;
  std::string name;
  std::vector<Tensor> buffers;
  std::vector<c10::intrusive_ptr<c10d::Work>> works;
  std::function<void()> finish;

  bool pending() const { return !name.empty(); }
  void wait();  // on CUDA the current stream waits, not the host
};

// As it stands, for NCCL. A null group is a world of one.
class Collectives {
 public:
  static std::shared_ptr<Collectives> create(c10d::ProcessGroup* group, bool gloo, int job_rank);
  Collectives(c10d::ProcessGroup* group, int job_rank);
  virtual ~Collectives() = default;

  // These two average gradients that were multiplied by local_share(). `name` shows in profiles and errors.
  Transfer all_reduce(const Tensor& whole, const std::string& name) const;
  Transfer reduce_scatter(const Tensor& shard, const Tensor& whole, Buffers& buffers, const std::string& name) const;
  double local_share(at::ScalarType dtype) const { return sums(dtype) ? 1.0 / size : 1; }
  // Whether reduce_scatter() needs no memory but the whole, of which the shard is then best a view.
  virtual bool scatters_in_place() const { return true; }

  Transfer all_gather(const Tensor& whole, const Tensor& shard, const std::string& name) const;
  Transfer sum(const Tensor& values, const std::string& name) const;
  Transfer broadcast(const Tensor& values, const std::string& name) const;  // from rank 0
  // Flat tensors, each cut into one piece for each rank. The sizes count elements.
  Transfer all_to_all(const Tensor& received, const Tensor& sent, std::vector<int64_t> received_sizes,
                      std::vector<int64_t> sent_sizes, const std::string& name) const;

  Tensor shard_of(const Tensor& whole, int holder) const;
  Tensor own_shard(const Tensor& whole) const { return shard_of(whole, rank); }

  const int rank, size;
  const int job_rank;  // among all ranks of the model, for messages

 protected:
  // Dividing a gradient on its way into a slot is free, and NCCL has faster ways to sum than to average. But a
  // small fp16 gradient would underflow.
  virtual bool sums(at::ScalarType dtype) const { return c10::toRealValueType(dtype) != at::kHalf; }
  c10d::ReduceOp averaging(const Tensor& values) const {
    return sums(values.scalar_type()) ? c10d::ReduceOp::SUM : c10d::ReduceOp::AVG;
  }
  virtual void start_scatter(Transfer& transfer, Tensor shard, Tensor whole, Buffers& buffers) const;
  virtual void start_gather(Transfer& transfer, Tensor whole, Tensor shard) const;
  c10::intrusive_ptr<c10d::ProcessGroup> group() const;

 private:
  Transfer start(const std::string& name, std::vector<Tensor> buffers,
                 const std::function<void(Transfer&)>& launch) const;

  // Weak, so that destroy_process_group() really ends the group.
  c10::weak_intrusive_ptr<c10d::ProcessGroup> group_;
};

}  // namespace dc
