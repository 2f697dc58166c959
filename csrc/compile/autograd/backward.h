// The link to the autograd engine: whose gradient this is, who wants it, and when backward ends.
#pragma once

#include "autograd/runtime.h"

namespace dc {

// The runtime and slot of the parameter that the edge leads to. Empty if autograd itself must get the gradient.
std::pair<std::shared_ptr<Runtime>, int> slot_behind(const torch::autograd::Edge& edge);

// Has the runtime begin this backward, unless it has, and end it when the outermost backward() is about to return.
void join_backward(const std::shared_ptr<Runtime>& runtime);

// Counts one edge into the slot's parameter as delivered. Tells whether this backward has no other left.
bool was_last_edge(const Slot& slot);

// From here on, these parameters' gradients go to the runtime, one for each slot.
void attach(const std::shared_ptr<Runtime>& runtime, const std::vector<Tensor>& params);

// Lets the runtime begin its backward at a gather, before its first gradient.
void join_backward_if_training(const std::shared_ptr<Runtime>& runtime);

// Called with the leaves of a backward that belong to no runtime yet; it may create runtimes for them.
void set_adopter(std::function<void(const std::vector<Tensor>&)> adopter);

// A gradient in a compiled graph: `left`, or with `right` the matrix product of the two.
struct Gradient {
  const Tensor& left;
  const Tensor* right = nullptr;
};

// False if this backward doesn't lead along the edge, or the edge feeds only outputs that it doesn't use.
bool wants_gradient(Node& node, int64_t edge);

// Makes a copy of the gradient the running node's result for this edge.
void hand_back(Node& node, int64_t edge, Gradient gradient);

}  // namespace dc
