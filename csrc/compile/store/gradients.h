// The path of a gradient: into its slot, and through a collective into this rank's shard.
#pragma once

#include "store/beside.h"
#include "store/model.h"

namespace dc {

class GradientStore {
 public:
  struct Marks {            // of a slot
    bool written = false;   // `local` holds a gradient for it
    bool used = false;      // it got a local gradient since the last flush
    bool sent = false;      // some of that has left this rank
    bool reached = false;   // the latest backward gave it a gradient, on any rank that this one knows of
    bool has_grad = false;  // `reduced` holds a gradient for it
  };

  // A bucket's gradient is whole in `local`, and this rank's shard from then on. Only replicas have the part in [].
  //
  //   local ─reduce()─► arriving ─► [unmerged ─merge()─► merging] ─► reduced
  struct Gradient {
    Tensor local, arriving, unmerged, merging, reduced;
    Tensor home;  // if there is one, `reduced` lies in it: host memory, which the device can address
    Transfer reduction, merger, way_home;
    bool stays_local = false;  // later backwards will add to this one, so `local` is fp32 at least until it is sent
    int64_t reduces = 0, merges = 0;
  };

  explicit GradientStore(Model& model) : marks(model.slots.size()), model_(model), buckets_(model.buckets.size()) {}

  void add(int slot, const Tensor& grad);
  void add_product(int slot, const Tensor& left, const Tensor& right);
  void discard_local(int slot);
  bool has_unsent(int bucket) const;
  bool has_unmerged(int bucket) const;

  void reduce(int bucket);
  void merge(int bucket);
  void receive(int bucket);  // waits for both, and for the way home
  void receive_all();
  void set_home(int bucket, Tensor home);
  void take_over(GradientStore& other);
  void clear(int bucket);
  void average_again();  // for whole gradients that the ranks have edited apart

  void zero(int slot);
  void apply_scale();
  Undo undo() { return undo_of(marks, scale, buckets_, in_flight_); }
  Gradient& operator[](int bucket) { return buckets_.at(bucket); }

  std::vector<Marks> marks;
  Tensor scale;               // a clip factor that `reduced` still has to be multiplied by
  size_t most_in_flight = 2;  // reductions that may hold a whole bucket; backward waits for the oldest beyond that
  int first_non_finite = -1;  // debug mode: a slot

 private:
  Tensor local_bucket(int bucket);
  Tensor converted(const Tensor& flat, at::ScalarType dtype) const;
  Tensor target_for(int slot, at::IntArrayRef sizes);
  void wrote(int slot, const Tensor& target);
  double local_share(const Bucket& bucket, at::ScalarType sent) const;
  Tensor take_local(int bucket);
  void finish_reduction(int bucket);
  void accumulate(Tensor& sum, const Tensor& shard, at::ScalarType first_dtype, int bucket) const;
  void add_to_reduced(int bucket, const Tensor& shard);
  void add_at_home(int bucket, const Tensor& shard, at::ScalarType first_dtype);

  Model& model_;
  std::vector<Gradient> buckets_;
  std::deque<int> in_flight_;  // reductions that hold a buffer which their wait frees
  Beside beside_{model_.device};
  int last_sent_home_ = 0;
};

}  // namespace dc
