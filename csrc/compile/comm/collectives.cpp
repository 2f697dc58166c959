// Launches collectives through c10d. Each returns a Transfer at once, and runs beside the graph until its wait().
#include "comm/collectives.h"

namespace dc {
namespace {

Tensor as_real(const Tensor& flat) { return flat.is_complex() ? at::view_as_real(flat).flatten() : flat; }

// Backends know few dtypes, and a gather needs none.
Tensor as_sendable(const Tensor& flat) {
  const bool known = flat.is_floating_point() && flat.element_size() > 1;
  return known ? flat : flat.view(at::kByte);
}

}  // namespace

void give_up(int rank, const std::string& awaited, const std::exception& cause) {
  TORCH_CHECK(false, "rank ", rank, ": gave up waiting for ", awaited,
              ". Another rank has died, raised or stalled: look at its output. Or it never makes this call, which "
              "every rank must. Or it waits in a collective of your own or of another model's group: ranks whose "
              "paths through the model differ must make those after backward(). Ranks that exchange tokens inside "
              "the model, for experts or attention, must use the same parameters in the same order.\n",
              cause.what());
}

// On a GPU the current stream waits, and the host goes on.
void Transfer::wait() {
  if (!pending()) return;
  const Transfer done = std::exchange(*this, {});
  RECORD_USER_SCOPE("deepcompile: wait for " + done.name + " on rank " + std::to_string(done.rank));
  try {
    for (const auto& work : done.works) {
      if (work) work->wait();
    }
  } catch (const std::exception& error) {
    give_up(done.rank, "the " + done.name, error);
  }
  if (done.finish) done.finish();
}

Collectives::Collectives(c10d::ProcessGroup* group, int job_rank)
    : rank(group ? group->getRank() : 0),
      size(group ? group->getSize() : 1),
      job_rank(job_rank),
      group_(c10::intrusive_ptr<c10d::ProcessGroup>::unsafe_reclaim_from_nonowning(group)) {}

c10::intrusive_ptr<c10d::ProcessGroup> Collectives::group() const {
  auto group = group_.lock();
  TORCH_CHECK(group, kGroupDestroyed);
  return group;
}

Tensor Collectives::shard_of(const Tensor& whole, int holder) const {
  const int64_t length = whole.numel() / size;
  return whole.narrow(0, holder * length, length);
}

// `name` shows in profiles and errors. In a world of one there is nothing to launch.
Transfer Collectives::start(const std::string& name, std::vector<Tensor> buffers,
                            const std::function<void(Transfer&)>& launch) const {
  RECORD_USER_SCOPE("deepcompile: " + name);
  Transfer transfer{job_rank, name, std::move(buffers)};
  if (size > 1) launch(transfer);
  return transfer;
}

Transfer Collectives::all_reduce(const Tensor& whole, const std::string& name) const {
  return start("all-reduce of " + name, {as_real(whole)}, [&](Transfer& transfer) {
    c10d::AllreduceOptions options;
    options.reduceOp = averaging(whole);
    transfer.works = {group()->allreduce(transfer.buffers, options)};
  });
}

Transfer Collectives::reduce_scatter(const Tensor& shard, const Tensor& whole, Buffers& buffers,
                                     const std::string& name) const {
  return start("reduce-scatter of " + name, {as_real(shard), as_real(whole)},
               [&](Transfer& transfer) { start_scatter(transfer, transfer.buffers[0], transfer.buffers[1], buffers); });
}

Transfer Collectives::all_gather(const Tensor& whole, const Tensor& shard, const std::string& name) const {
  if (size == 1 && whole.data_ptr() != shard.data_ptr()) whole.copy_(shard);
  return start("all-gather of " + name, {as_sendable(whole), as_sendable(shard)},
               [&](Transfer& transfer) { start_gather(transfer, transfer.buffers[0], transfer.buffers[1]); });
}

Transfer Collectives::sum(const Tensor& values, const std::string& name) const {
  return start("sum of " + name, {values},
               [&](Transfer& transfer) { transfer.works = {group()->allreduce(transfer.buffers)}; });
}

Transfer Collectives::broadcast(const Tensor& values, const std::string& name) const {
  return start("broadcast of " + name, {values},
               [&](Transfer& transfer) { transfer.works = {group()->broadcast(transfer.buffers)}; });
}

Transfer Collectives::all_to_all(const Tensor& received, const Tensor& sent, std::vector<int64_t> received_sizes,
                                 std::vector<int64_t> sent_sizes, const std::string& name) const {
  if (size == 1) received.copy_(sent);
  for (auto* sizes : {&received_sizes, &sent_sizes}) {
    for (int64_t& each : *sizes) each *= sent.is_complex() ? 2 : 1;
  }
  return start("all-to-all of " + name, {as_real(received), as_real(sent)}, [&](Transfer& transfer) {
    transfer.works = {group()->all_to_all_single(transfer.buffers[0], transfer.buffers[1], received_sizes, sent_sizes)};
  });
}

void Collectives::start_scatter(Transfer& transfer, Tensor shard, Tensor whole, Buffers&) const {
  c10d::ReduceScatterOptions options;
  options.reduceOp = averaging(whole);
  transfer.works = {group()->reduce_scatter_single(shard, whole, options)};
}

void Collectives::start_gather(Transfer& transfer, Tensor whole, Tensor shard) const {
  transfer.works = {group()->all_gather_single(whole, shard)};
}

}  // namespace dc
