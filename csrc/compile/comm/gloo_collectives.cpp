// The collectives that gloo does faster in another form than its own.
#include "comm/collectives.h"

namespace dc {
namespace {

class GlooCollectives final : public Collectives {
  using Collectives::Collectives;

  bool sums(at::ScalarType) const override { return true; }  // it can't average
  bool scatters_in_place() const override { return false; }

  // Gloo's own reduce-scatter is a whole all-reduce between two copies.
  void start_scatter(Transfer& transfer, Tensor shard, Tensor whole, Buffers& buffers) const override {
    Tensor parts = buffers.empty(whole.numel(), whole.scalar_type(), whole.device());
    std::vector<int64_t> equal;
    transfer.works = {group()->all_to_all_single(parts, whole, equal, equal)};
    transfer.finish = [shard, parts = parts.view({size, shard.numel()})]() mutable {
      at::add_out(shard, parts[0], parts[1]);  // several times faster than sum()
      for (const int64_t sender : c10::irange(2, parts.size(0))) shard.add_(parts[sender]);
    };
  }

  // Gloo's own all-gather goes through a second buffer; broadcasts land in place.
  void start_gather(Transfer& transfer, Tensor whole, Tensor shard) const override {
    own_shard(whole).copy_(shard);
    for (const int root : c10::irange(size)) {
      std::vector<Tensor> part{shard_of(whole, root)};
      c10d::BroadcastOptions options;
      options.rootRank = root;
      transfer.works.push_back(group()->broadcast(part, options));
    }
  }
};

}  // namespace

std::shared_ptr<Collectives> Collectives::create(c10d::ProcessGroup* group, bool gloo, int job_rank) {
  return gloo ? std::make_shared<GlooCollectives>(group, job_rank) : std::make_shared<Collectives>(group, job_rank);
}

}  // namespace dc
