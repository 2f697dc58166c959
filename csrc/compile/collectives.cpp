#include "collectives.h"

namespace dc {
namespace {

Tensor as_real(const Tensor& flat) { return flat.is_complex() ? at::view_as_real(flat).flatten() : flat; }

// Backends know few dtypes, and a gather needs none.
Tensor as_sendable(const Tensor& flat) {
  const bool known = flat.is_floating_point() && flat.element_size() > 1;
  return known ? flat : flat.view(at::kByte);
}

}  // namespace

void Transfer::wait() {
  if (!pending()) return;
  const Transfer done = std::exchange(*this, {});
  RECORD_USER_SCOPE("deepcompile: wait for " + done.name_);
  try {
    for (const auto& work : done.works_) {
      if (work) work->wait();
    }
  } catch (const std::exception& error) {
    TORCH_CHECK(false, "gave up waiting for the ", done.name_, kWhyRanksGoMissing, error.what());
  }
  if (done.finish_) done.finish_();
}

Group::Group(c10d::ProcessGroup* group, bool gloo)
    : rank(group ? group->getRank() : 0),
      size(group ? group->getSize() : 1),
      gloo(gloo),
      group_(c10::intrusive_ptr<c10d::ProcessGroup>::unsafe_reclaim_from_nonowning(group)) {}

c10::intrusive_ptr<c10d::ProcessGroup> Group::group() const {
  auto group = group_.lock();
  TORCH_CHECK(group, "this model's process group has been destroyed. Call destroy_process_group() last.");
  return group;
}

Tensor Group::shard_of(const Tensor& whole, int owner) const {
  const int64_t length = whole.numel() / size;
  return whole.narrow(0, owner * length, length);
}

Transfer Group::start(const std::string& name, std::vector<Tensor> buffers) const {
  Transfer transfer;
  transfer.name_ = c10::str(name, " on rank ", rank);
  transfer.buffers_ = std::move(buffers);
  return transfer;
}

Transfer Group::all_reduce(const Tensor& whole, const std::string& name) const {
  RECORD_USER_SCOPE("deepcompile: all-reduce of " + name);
  Transfer transfer = start("all-reduce of " + name, {as_real(whole)});
  if (size == 1) return transfer;
  c10d::AllreduceOptions options;
  if (!gloo) options.reduceOp = c10d::ReduceOp::AVG;
  transfer.works_ = {group()->allreduce(transfer.buffers_, options)};
  return transfer;
}

Transfer Group::sum(const Tensor& values, const std::string& name) const {
  Transfer transfer = start("sum of " + name, {values});
  if (size > 1) transfer.works_ = {group()->allreduce(transfer.buffers_)};
  return transfer;
}

Transfer Group::broadcast(const Tensor& values, const std::string& name) const {
  Transfer transfer = start("broadcast of " + name, {values});
  if (size > 1) transfer.works_ = {group()->broadcast(transfer.buffers_)};
  return transfer;
}

Transfer Group::reduce_scatter(const Tensor& shard, const Tensor& whole, Buffers& buffers,
                               const std::string& name) const {
  RECORD_USER_SCOPE("deepcompile: reduce-scatter of " + name);
  Tensor output = as_real(shard), input = as_real(whole);
  Transfer transfer = start("reduce-scatter of " + name, {output, input});
  if (size == 1) return transfer;
  if (gloo) {
    // Gloo's own reduce-scatter is a whole all-reduce between two copies.
    Tensor parts = buffers.empty(input.numel(), input.scalar_type(), input.device());
    std::vector<int64_t> equal;
#if DC_TORCH_AT_LEAST(13)
    transfer.works_ = {group()->all_to_all_single(parts, input, equal, equal)};
#else
    transfer.works_ = {group()->alltoall_base(parts, input, equal, equal)};
#endif
    transfer.finish_ = [output, parts = parts.view({size, output.numel()})]() mutable {
      at::add_out(output, parts[0], parts[1]);  // several times faster than sum()
      for (const int64_t sender : c10::irange(2, parts.size(0))) output.add_(parts[sender]);
    };
    return transfer;
  }
  c10d::ReduceScatterOptions options;
  options.reduceOp = c10d::ReduceOp::AVG;
#if DC_TORCH_AT_LEAST(13)
  transfer.works_ = {group()->reduce_scatter_single(output, input, options)};
#else
  transfer.works_ = {group()->_reduce_scatter_base(output, input, options)};
#endif
  return transfer;
}

Transfer Group::all_gather(const Tensor& whole, const Tensor& shard, const std::string& name) const {
  RECORD_USER_SCOPE("deepcompile: all-gather of " + name);
  Tensor output = as_sendable(whole), input = as_sendable(shard);
  Transfer transfer = start("all-gather of " + name, {output, input});
  if (size > 1 && !gloo) {
#if DC_TORCH_AT_LEAST(13)
    transfer.works_ = {group()->all_gather_single(output, input)};
#else
    transfer.works_ = {group()->_allgather_base(output, input)};
#endif
    return transfer;
  }
  // Gloo's own all-gather goes through a second buffer; broadcasts land in place.
  if (Tensor own = own_shard(output); own.data_ptr() != input.data_ptr()) own.copy_(input);
  for (int owner = 0; size > 1 && owner < size; ++owner) {
    std::vector<Tensor> part{shard_of(output, owner)};
    c10d::BroadcastOptions options;
    options.rootRank = owner;
    transfer.works_.push_back(group()->broadcast(part, options));
  }
  return transfer;
}

}  // namespace dc
