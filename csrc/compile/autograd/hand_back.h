// Gradients that no slot takes: those that go back to autograd, and those that eager would never have made.
#pragma once

#include "common.h"

namespace dc {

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
