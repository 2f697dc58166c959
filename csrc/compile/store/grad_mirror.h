// Keeps param.grad and the gradient store alike: exposes the store there, and notices what the user does to it.
#pragma once

#include <set>

#include "store/gradients.h"

namespace dc {

// Tensors to stand in param.grad for these slots while no plain tensor can.
using MakeStandIns = std::function<std::vector<Tensor>(const std::vector<int>&)>;

class GradMirror {
 public:
  GradMirror(Model& model, GradientStore& store, MakeStandIns make_stand_ins)
      : model_(model), store_(store), make_stand_ins_(std::move(make_stand_ins)), exposed_(model.slots.size()) {}

  ~GradMirror() {
    for (const int slot : c10::irange(exposed_.size())) {
      const bool stands_in = exposed_[slot].grad.defined() && !exposed_[slot].storage;
      if (stands_in && !is_replaced(slot)) model_.slots[slot].param.mutable_grad().reset();
    }
  }

  // These two go from the store to param.grad.
  void expose_stand_ins(const std::function<bool(int)>& wanted) {
    std::vector<int> missing;
    for (const int slot : c10::irange(exposed_.size())) {
      if (wanted(slot) && (!exposed_[slot].grad.defined() || exposed_[slot].storage)) missing.push_back(slot);
    }
    if (missing.empty()) return;
    const std::vector<Tensor> stand_ins = make_stand_ins_(missing);
    for (const size_t position : c10::irange(missing.size())) {
      const int slot = missing[position];
      model_.slots[slot].param.mutable_grad() = exposed_[slot].grad = stand_ins[position];
      exposed_[slot].storage = nullptr;
    }
  }

  void expose_reduced() {
    if (model_.shards_state) expose_stand_ins([&](int slot) { return store_.marks[slot].has_grad; });
    for (const int slot : c10::irange(exposed_.size())) {
      if (!store_.marks[slot].has_grad && exposed_[slot].grad.defined()) {
        model_.slots[slot].param.mutable_grad().reset();
        exposed_[slot] = {};
      } else if (store_.marks[slot].has_grad && !model_.shards_state) {
        expose_plain(slot);
      }
    }
  }

  // This and the next go from param.grad to the store, outside backward.
  void notice_cleared() {
    for (const int bucket : c10::irange(model_.buckets.size())) {
      GradientStore::Gradient& gradient = store_[bucket];
      std::vector<int> cleared, kept;
      for (const int slot : model_.buckets[bucket].slots) {
        if (is_replaced(slot)) {
          exposed_[slot] = {};
          store_.marks[slot] = {};
          cleared.push_back(slot);
        } else if (exposed_[slot].grad.defined()) {
          kept.push_back(slot);
        }
      }
      if (kept.empty()) store_.clear(bucket);
      if (cleared.empty()) continue;
      store_.receive(bucket);
      // The user may still hold a cleared plain gradient, so the kept ones move to a new buffer.
      if (!model_.shards_state && gradient.reduced.defined()) gradient.reduced = gradient.reduced.clone();
      for (const int slot : kept) {
        if (exposed_[slot].storage) expose_plain(slot);
      }
      for (const int slot : cleared) store_.zero(slot);
    }
  }

  // Tells whether the user had assigned any.
  bool take_assigned() {
    bool any = false;
    for (const int index : c10::irange(exposed_.size())) {
      const Slot& slot = model_.slots[index];
      TORCH_CHECK(!exposed_[index].damaged, "rank ", model_.ranks->job_rank,
                  ": a backward failed halfway, so the gradient of ", slot.name,
                  " is incomplete. Call zero_grad() on every rank before going on.");
      TORCH_CHECK(
          exposed_[index].assigned.edits() == 0, "rank ", model_.ranks->job_rank, ": the tensor that was assigned to ",
          slot.name,
          ".grad has been edited, but the gradient is a copy of it by now. Edit .grad itself, or use zero_grad().");
      const bool retired = slot.param.requires_grad() && !slot.trainable();
      TORCH_CHECK(!retired || !model_.buckets[slot.bucket].weights, slot.name,
                  " changed its dtype or device after prepare(). Pass param_dtype= and device= to prepare() instead.");
      if (!slot.param.grad().defined() || exposed_[index].grad.defined() || retired) continue;
      take_assigned(index);
      any = true;
    }
    return any;
  }

  // During backward, what the user puts in param.grad takes the place of this rank's gradient so far.
  void take_replacement(int index) {
    if (!is_replaced(index)) return;
    store_.discard_local(index);
    exposed_[index] = {};
    if (model_.slots[index].param.grad().defined()) take_assigned(index);
    expose_stand_ins([&](int slot) { return slot == index; });
  }

  bool is_replaced(int slot) const {
    const Exposed& exposed = exposed_[slot];
    if (!exposed.grad.defined()) return false;
    const Tensor& grad = model_.slots[slot].param.grad();
    return !grad.is_same(exposed.grad) || (exposed.storage && grad.storage().data() != exposed.storage);
  }

  // Whether plain gradients were edited in place as only a custom backward would: some, but not all alike.
  bool take_uneven_edits() {
    const bool uneven = has_uneven_edits();
    for (Exposed& exposed : exposed_) exposed.plain = {};
    return uneven;
  }

  // After a backward that raised.
  void mark_damaged() {
    for (Exposed& exposed : exposed_) exposed.damaged = exposed.grad.defined();
  }

  void zero(int slot) {
    exposed_[slot].damaged = false;
    store_.zero(slot);
  }

  // The next four read the state as data, and set it again.
  enum Kind : char { kNone = '-', kStandIn = 's', kPlain = 'p' };

  Kind kind(int slot) const {
    return !exposed_[slot].grad.defined() ? kNone : exposed_[slot].storage ? kPlain : kStandIn;
  }

  // Whether no gradient is damaged, assigned or unevenly edited.
  bool is_plain() const {
    for (const int slot : c10::irange(exposed_.size())) {
      const bool assigned = kind(slot) == kNone && model_.slots[slot].param.grad().defined();
      if (assigned || exposed_[slot].damaged || exposed_[slot].assigned.counter) return false;
    }
    return !has_uneven_edits();
  }

  void expose_as(const std::function<char(int)>& kind, const std::vector<bool>& keeps) {
    for (const int slot : c10::irange(exposed_.size())) {
      if (!keeps[slot]) {
        model_.slots[slot].param.mutable_grad().reset();
        exposed_[slot] = {};
      }
      if (kind(slot) == kPlain) expose_plain(slot);
    }
    expose_stand_ins([&](int slot) { return kind(slot) == kStandIn; });
  }

  Undo undo() {
    return [this, saved = exposed_] {
      exposed_ = saved;
      for (const int slot : c10::irange(saved.size())) model_.slots[slot].param.mutable_grad() = saved[slot].grad;
    };
  }

 private:
  // Counts in-place edits of a tensor, without keeping it alive.
  struct EditWatch {
    std::optional<c10::VariableVersion> counter;
    uint32_t seen = 0;

    static EditWatch on(const Tensor& tensor) {
      if (tensor.is_inference()) return {};
      return {tensor.unsafeGetTensorImpl()->version_counter(), static_cast<uint32_t>(tensor._version())};
    }

    uint32_t edits() const { return counter ? counter->current_version() - seen : 0; }
  };

  struct Exposed {
    Tensor grad;                    // what was last put in param.grad
    const void* storage = nullptr;  // null for a stand-in
    bool damaged = false;
    EditWatch assigned;  // on the user's tensor, of which the store holds a copy
    EditWatch plain;     // on the latest view of the reduced gradient
  };

  bool has_uneven_edits() const {
    std::set<uint32_t> counts;
    for (const Exposed& exposed : exposed_) {
      if (exposed.plain.counter) counts.insert(exposed.plain.edits());
    }
    return counts.size() > 1;
  }

  // A tensor that the user put in param.grad counts as this rank's local gradient.
  void take_assigned(int index) {
    const Slot& slot = model_.slots[index];
    const Tensor grad = slot.param.grad();
    TORCH_CHECK(!grad.key_set().has(c10::DispatchKey::Python), "rank ", model_.ranks->job_rank, ": ", slot.name,
                ".grad was set to a sharded gradient that is no longer its own. Assign a clone() instead.");
    store_.add(index, grad);
    exposed_[index].assigned = EditWatch::on(grad);
  }

  // A plain tensor that is there already stays the same object, as it would in eager accumulation.
  void expose_plain(int index) {
    const Slot& slot = model_.slots[index];
    Exposed& exposed = exposed_[index];
    const Tensor& reduced = store_[slot.bucket].reduced;
    if (exposed.storage == slot.address_in(reduced)) return;
    if (exposed.storage) {
      exposed.grad.set_data(slot.alone_in(reduced));
    } else {
      slot.param.mutable_grad() = exposed.grad = slot.alone_in(reduced);
    }
    exposed.storage = slot.address_in(reduced);
    exposed.plain = EditWatch::on(exposed.grad);
  }

  Model& model_;
  GradientStore& store_;
  const MakeStandIns make_stand_ins_;
  std::vector<Exposed> exposed_;
};

}  // namespace dc
