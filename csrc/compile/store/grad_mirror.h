// Keeps param.grad and the gradient store alike: exposes the store there, and notices what the user does to it.
#pragma once

#include "store/gradients.h"

namespace dc {

// Tensors to stand in param.grad for these slots while no plain tensor can.
using MakeStandIns = std::function<std::vector<Tensor>(const std::vector<int>&)>;

class GradMirror {
 public:
  GradMirror(Model& model, GradientStore& store, MakeStandIns make_stand_ins);
  ~GradMirror();

  // From the store to param.grad.
  void expose_stand_ins(const std::function<bool(int slot)>& wanted);
  void expose_reduced();

  // From param.grad to the store, outside backward. The second tells whether the user had assigned any.
  void notice_cleared();
  bool take_assigned();

  // During backward, what the user puts in param.grad takes the place of this rank's gradient so far.
  void take_replacement(int slot);
  bool is_replaced(int slot) const;
  // Whether plain gradients were edited in place as only a custom backward would: some, but not all alike.
  bool take_uneven_edits();

  void mark_damaged();  // after a backward that raised
  void zero(int slot);

  // To read the state as data, and to set it again.
  enum Kind : char { kNone = '-', kStandIn = 's', kPlain = 'p' };
  Kind kind(int slot) const;
  bool is_plain() const;  // no gradient is damaged, assigned or unevenly edited
  void expose_as(const std::function<char(int slot)>& kind, const std::vector<bool>& keeps);
  Undo undo();

 private:
  // Counts in-place edits of a tensor, without keeping it alive.
  struct EditWatch {
    std::optional<c10::VariableVersion> counter;
    uint32_t seen = 0;
    static EditWatch on(const Tensor& tensor);
    uint32_t edits() const { return counter ? counter->current_version() - seen : 0; }
  };

  struct Exposed {
    Tensor grad;                    // what was last put in param.grad
    const void* storage = nullptr;  // null for a stand-in
    bool damaged = false;
    EditWatch assigned;  // on the user's tensor, of which the store holds a copy
    EditWatch plain;     // on the latest view of the reduced gradient
  };

  bool has_uneven_edits() const;
  void take_assigned(int slot);
  void expose_plain(int slot);

  Model& model_;
  GradientStore& store_;
  const MakeStandIns make_stand_ins_;
  std::vector<Exposed> exposed_;
};

}  // namespace dc
