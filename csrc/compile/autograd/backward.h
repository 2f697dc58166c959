// The link to the autograd engine: whose gradient this is, who wants it, and when backward ends.
#pragma once

#include "autograd/runtime.h"

namespace dc {

// A gradient in a compiled graph: `left`, or with `right` the matrix product of the two.
struct Gradient {
  const Tensor& left;
  const Tensor* right = nullptr;
};

// Takes the gradient for the given edge of the autograd node that is running.
void take_gradient(int64_t edge, Gradient gradient);

// From here on, these parameters' gradients go to the runtime, one for each slot.
void attach(const std::shared_ptr<Runtime>& runtime, const std::vector<Tensor>& params);

// Lets the runtime begin its backward at a gather, before its first gradient.
void join_backward_if_training(const std::shared_ptr<Runtime>& runtime);

// Called with the leaves of a backward that belong to no runtime yet; it may create runtimes for them.
void set_adopter(std::function<void(const std::vector<Tensor>&)> adopter);

}  // namespace dc
