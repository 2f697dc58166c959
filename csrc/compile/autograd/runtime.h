// One model's runtime. It takes the scheduler and the stores through the phases of a step.
#pragma once

#include "schedule/scheduler.h"
#include "store/grad_mirror.h"
#include "store/weights.h"

namespace dc {

struct Callbacks {
  MakeStandIns make_stand_ins;
  std::function<void()> before_backward;  // may be empty
  std::function<void()> on_reduced;       // the graph that holds wait_grad
  std::function<void(int)> check_finite;  // debug mode: the slot of this rank's first non-finite gradient, or -1
};

std::optional<c10::Stream> current_stream(at::Device device);

class Runtime final : public Executor {
 public:
  Runtime(std::shared_ptr<Coordinator> coordinator, Model model, Callbacks callbacks);
  ~Runtime() override;

  // What autograd reports. `expected` tells whether this backward has an edge to a slot.
  void begin_backward(const std::shared_ptr<void>& backward, const std::function<bool(const Slot&)>& expected);
  void delivered(int slot);
  void end_backward(bool nested);

  // Collective: reduces whatever is still local, after which all ranks know which slots have gradients.
  // Tells whether any rank raised `flag`.
  bool flush(const std::string& purpose, bool flag);
  void notice_cleared();  // catches up with zero_grad(), and with a backward that raised
  void zero_grad(int slot);
  Tensor wait_grad(int slot);

  // The optimizer has changed this rank's shard. WeightStore::wait() completes the call.
  void shard_changed(int bucket);

  Phase phase() const override;

  Model model;
  GradientStore gradients{model};
  WeightStore weights{model};
  GradMirror mirror;
  Scheduler scheduler;
  std::optional<c10::Stream> stream;  // see StreamGuard
  std::vector<Tensor> handles;        // how graphs name a slot; see handles.cpp
  std::vector<bool> took_eager_path;  // by slot
  bool sync = true;                   // false inside no_sync()
  bool reductions_run_on = false;     // past the end of backward, until something needs their result or their memory
  bool needs_flush = false;           // local gradients may be waiting, here or on another rank
  int64_t backwards = 0;
  mutable int64_t entries = 0;  // calls into it

 private:
  friend struct RuntimeSnapshot;

  bool is_trainable(int bucket) const override;
  bool has_unsent(int bucket) const override { return gradients.has_unsent(bucket); }
  bool has_unmerged(int bucket) const override { return gradients.has_unmerged(bucket); }
  void gather(int bucket) override;
  void release(int bucket, bool still_read) override;
  void reduce(int bucket, bool serving) override;
  void merge(int bucket, bool serving) override;
  void discard_served() override;

  void take_user_changes();
  bool agree_on_gradients(const std::string& purpose, bool syncs, bool flag);

  struct Deliveries {  // to a slot: one per graph task, of which reentrant checkpoints nest several
    int made = 0, expected = 1;
    bool complete = true;
  };

  const Callbacks callbacks_;
  GradientStore served_{model};   // the others' gradients, kept out of reach of zero_grad() until this rank's backward
  Phase phase_ = Phase::kIdle;    // a backward that raised leaves it as it was
  std::weak_ptr<void> backward_;  // dies with the engine's graph task, also when that raises
  std::vector<Deliveries> deliveries_;
  bool reentrant_ = true;      // whether a slot missing from the graph task may still get a gradient
  bool edited_apart_ = false;  // as in Message
};

// Held by whoever calls into a runtime. Its buffers belong to one stream: a caller on another hands over
// to that, and takes over again at the end.
class StreamGuard {
 public:
  explicit StreamGuard(const Runtime& runtime);
  ~StreamGuard();

 private:
  const CoreGuard core_;
  std::optional<c10::Stream> caller_;
};

// handles.cpp
Tensor new_handle(const std::shared_ptr<Runtime>& runtime, int slot);
std::pair<std::shared_ptr<Runtime>, int> resolve(const Tensor& handle);
void forget_handle(const Tensor& handle);

}  // namespace dc
