// One model's buckets. gradients.cpp fills and reduces them, parameters.cpp gathers their weights, and
// schedule.cpp decides when either is sent.
#pragma once

#include <deque>
#include <optional>
#include <set>

#include "channel.h"
#include "plan.h"

namespace dc {

// Counts in-place edits of a tensor, without keeping it alive.
class EditWatch {
 public:
  EditWatch() = default;
  explicit EditWatch(const Tensor& tensor) {
    if (!tensor.is_inference()) counter_ = tensor.unsafeGetTensorImpl()->version_counter(), seen_ = tensor._version();
  }
  explicit operator bool() const { return counter_.has_value(); }
  uint32_t edits() const { return counter_ ? counter_->current_version() - seen_ : 0; }

 private:
  std::optional<c10::VariableVersion> counter_;
  uint32_t seen_ = 0;
};

struct Slot {
  std::string name;
  Tensor param;
  int bucket = 0;
  int64_t offset = 0;
  std::vector<int64_t> sizes, strides;

  NodePtr accumulator;               // kept alive, because it carries the hook for eager gradients
  Tensor shown;                      // what the runtime last put in param.grad
  const void* shown_data = nullptr;  // its storage; null if it came from Callbacks::lazy_grads
  bool written = false;              // Bucket::local holds a gradient for it
  bool used = false;                 // it got a local gradient since the ranks last settled
  bool sent = false;                 // some of that has left this rank
  bool reached = false;              // the latest backward gave it a gradient, on any rank that this one knows of
  bool has_grad = false;             // Bucket::reduced holds a gradient for it
  bool damaged = false;              // a backward failed since its gradient was last cleared
  bool complete = true;              // no more is expected in this backward
  int deliveries = 0, expected_deliveries = 1;  // one per graph task; reentrant checkpoints nest several
  bool took_eager_path = false;

  EditWatch assigned;  // on a tensor that the user put in param.grad
  EditWatch plain;     // on the view of the reduced gradient that was last shown

  Tensor in(const Tensor& flat) const;  // its place in a whole bucket
  int64_t numel() const { return c10::multiply_integers(sizes); }
  bool trainable() const;
  bool replaced() const;  // the user has cleared param.grad, or put another tensor there
};

struct Bucket {
  std::string label;
  int64_t numel = 0;
  at::ScalarType dtype = at::kFloat, reduce_dtype = at::kFloat, accumulate_dtype = at::kFloat;
  Tensor weights;          // the whole; at stage 3 the shard, which may be wider than `dtype`
  std::vector<int> slots;  // by offset

  // A gradient moves from `local` (whole) through `arriving` to `reduced` (this rank's shard).
  Tensor local, arriving, reduced;
  Transfer reducing;
  int incomplete = 0;

  Tensor whole;  // the gathered weights, at stage 3
  Transfer gathering;
  Tensor landing;         // debug mode gathers here, and leaves `whole` poisoned until the wait
  int readers = 0;        // between allgather_param and release_param
  int holds = 0;          // open gathered() contexts
  bool resident = false;  // stays gathered until the weights change
  bool unread = false;
  int number = -1, keep = 0;  // as in Step

  int64_t gathers = 0, reduces = 0;
};

struct Callbacks {
  // Tensors to stand in param.grad for these slots while no plain tensor can.
  std::function<std::vector<Tensor>(const std::vector<int>&)> lazy_grads;
  std::function<void()> before_backward;
  // Runs once a backward's collectives are launched: the graph that holds wait_grad.
  std::function<void()> after_backward;
  // Debug mode: the slot of this rank's first non-finite gradient, or -1.
  std::function<void(int)> check_finite;
};

struct Event {
  std::string kind;
  int bucket;
  double seconds;
  int64_t gathered_bytes;
};

class Runtime : public std::enable_shared_from_this<Runtime> {
 public:
  static std::shared_ptr<Runtime> create(std::shared_ptr<Channel> channel, int stage, bool debug, at::Device device,
                                         std::vector<Slot> slots, std::vector<Bucket> buckets, Callbacks callbacks);
  Runtime(std::shared_ptr<Channel> channel, int stage, bool debug, at::Device device);
  ~Runtime();

  // gradients.cpp
  void begin_backward(const std::shared_ptr<void>& backward, const std::function<bool(const Slot&)>& expected);
  void add_grad(int slot, const Tensor& grad);
  void add_product(int slot, const Tensor& left, const Tensor& right);
  void delivered(int slot);
  void end_backward(bool nested);
  bool in_backward() const;
  // Collective: reduces whatever is still local, after which all ranks know which slots have gradients.
  bool settle(const std::string& purpose, bool flag = false);
  void notice_user_changes();
  void zero_grad(int slot);
  void apply_scale();
  Tensor wait_grad(int slot);
  void check_shape(int slot, at::IntArrayRef sizes) const;

  // parameters.cpp
  Tensor allgather_param(int slot);
  void wait_allgather(int bucket);
  void release_param(int bucket);
  Tensor hold(int bucket);
  void unhold(int bucket);
  void publish(int bucket);
  void set_memory_plan(int64_t prefetch, const std::vector<int>& resident);

  // schedule.cpp
  void finish_plan();
  void end_forward() { forward_.close(); }
  int64_t forward_proposal() const { return proposal(forward_); }
  bool start_forward(int bucket, int64_t proposal);
  void negotiate(int wanted = -1);
  Plan agreed_plan(bool backward) const;

  const std::string& label(int bucket) const { return buckets[bucket].label; }
  void note(const char* kind, int bucket);

  const std::shared_ptr<Channel> channel;
  const int stage;
  const bool debug;
  const at::Device device;
  const std::optional<c10::Stream> stream;  // see Inside
  int id = 0;
  std::vector<Slot> slots;
  std::vector<Bucket> buckets;
  std::vector<Tensor> handles;  // how graphs name a slot; see ops.cpp
  bool sync = true;             // false inside no_sync()
  bool unsettled = false;       // local gradients may be waiting, here or on another rank
  Tensor scale;                 // a clip factor that `reduced` still has to be multiplied by
  int64_t backwards = 0;
  int64_t gathered_bytes = 0, peak_gathered_bytes = 0;
  std::deque<Event> events;  // the most recent ones

 private:
  Tensor local_slot(int slot);
  void wrote(int slot, const Tensor& target);
  void discard_local(int slot);
  void take_replacement(int slot);
  void take_assigned(int slot);
  Tensor part(const Slot& slot) const;
  void take_user_changes();
  void mark_complete(Slot& slot);
  bool dirty(const Bucket& bucket) const;
  void launch_reduce(int bucket);
  void receive(int bucket);
  bool agree_on_grads(const std::string& purpose, bool flag);
  void show_lazy_grads(const std::function<bool(const Slot&)>& wanted);
  void show_plain_grad(Slot& slot);
  void show_grads();

  bool stays_gathered(const Bucket& bucket) const;
  void launch_gather(int bucket);
  void drop(int bucket);
  void drop_passed();
  void drop_all();

  int64_t proposal(const History& history) const;
  void adopt(History& history, int64_t proposal);
  void start_plan(Plan plan, int frontier);
  void start_backward();
  void need(int bucket);
  void launch_next(bool skip = false);
  void advance();

  Callbacks callbacks_;
  const std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
  std::weak_ptr<void> backward_;  // dies with the engine's graph task, also when that raises
  bool began_ = false, communicating_ = false, settling_ = false;
  bool edited_apart_ = false;  // stage 0: a custom backward may have added this rank's gradient to a reduced one
  bool reentrant_ = true;      // whether a slot missing from the graph task may still get a gradient
  int first_non_finite_ = -1;
  std::deque<int> in_flight_;  // reductions that hold a buffer which their wait frees
  std::set<int> gathered_;     // buckets with a `whole` that is to be dropped

  History forward_, backward_history_;
  Plan plan_;
  size_t cursor_ = 0;
  // Ranks delete a model at different times, but all must launch the whole of its plan.
  std::shared_ptr<Runtime> until_plan_ends_;
  int frontier_ = 0;
  int64_t prefetch_bytes_ = 0;
};

// Held by whoever calls into a runtime. Its buffers are ordinary tensors, whatever mode the caller is in,
// and belong to one stream: a caller on another hands over to it, and takes over again at the end.
class Inside {
 public:
  explicit Inside(const Runtime& runtime);
  ~Inside();

 private:
  const std::lock_guard<std::recursive_mutex> lock_{process_mutex};
  PlainMode plain_;
  std::optional<c10::Stream> caller_;
};

// backward.cpp: routes the slot's eager gradients to the runtime.
void attach(const std::shared_ptr<Runtime>& runtime, int slot);
// ops.cpp
Tensor new_handle(const std::shared_ptr<Runtime>& runtime, int slot);
void forget_handle(const Tensor& handle);

}  // namespace dc
