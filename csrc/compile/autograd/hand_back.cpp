// Gradients that no slot takes: those that go back to autograd, and those that eager would never have made.
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "autograd/backward.h"

namespace dc {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// The graph returns None for a rewritten gradient. This puts it back for whoever else wants it.
struct HandBack final : autograd::FunctionPostHook {
  std::map<int64_t, Tensor> grads;
  std::map<int64_t, int> idle;  // edges, each with the graph task in which it gets no gradient

  bool is_idle(int64_t edge) const {
    const auto entry = idle.find(edge);
    return entry != idle.end() && entry->second == autograd::get_current_graph_task_id();
  }

  variable_list operator()(const variable_list& outputs, const variable_list&) override {
    variable_list result = outputs;
    for (const auto& [edge, task] : idle) {
      if (is_idle(edge)) result.at(edge).reset();
    }
    for (auto& [edge, grad] : std::exchange(grads, {})) {
      if (at::GradMode::is_enabled()) {
        // Under create_graph=True a constant would drop second derivatives silently.
        autograd::DelayedError error(
            "torch.compile does not support double backward. Run this part of the model uncompiled.", 1);
        grad = error.apply({grad.set_requires_grad(true)})[0];
      }
      result[edge] = std::move(grad);
    }
    return result;
  }
};

HandBack* find_hand_back(Node& node) {
  return node.post_hooks().empty() ? nullptr : dynamic_cast<HandBack*>(node.post_hooks().front().get());
}

HandBack& hand_back_of(Node& node) {
  if (!find_hand_back(node)) node.post_hooks().insert(node.post_hooks().begin(), std::make_unique<HandBack>());
  return *find_hand_back(node);
}

bool any_defined(const variable_list& grads) {
  return std::any_of(grads.begin(), grads.end(), [](const Tensor& grad) { return grad.defined(); });
}

// Autograd runs the nodes behind an idle edge, which eager would never reach. These keep None from a user's hooks.
struct SparedPreHook final : autograd::FunctionPreHook {
  std::unique_ptr<autograd::FunctionPreHook> hook;
  variable_list operator()(const variable_list& grads) override { return any_defined(grads) ? (*hook)(grads) : grads; }
};

struct SparedPostHook final : autograd::FunctionPostHook {
  std::unique_ptr<autograd::FunctionPostHook> hook;
  variable_list operator()(const variable_list& outputs, const variable_list& inputs) override {
    return any_defined(inputs) ? (*hook)(outputs, inputs) : outputs;
  }
};

template <typename Spared, typename Hook>
void spare(std::vector<std::unique_ptr<Hook>>& hooks) {
  for (auto& hook : hooks) {
    if (dynamic_cast<Spared*>(hook.get()) || dynamic_cast<HandBack*>(hook.get())) continue;
    auto spared = std::make_unique<Spared>();
    spared->hook = std::move(hook);
    hook = std::move(spared);
  }
}

// In this backward, these edges of the running node get no gradient, whatever the node computes for them.
void leave_idle(at::IntArrayRef edges) {
  const NodePtr node = autograd::get_current_node();
  TORCH_CHECK(node, "dc::leave_idle ran outside a backward.");
  for (const int64_t edge : edges) {
    hand_back_of(*node).idle[edge] = autograd::get_current_graph_task_id();
    Node* next = node->next_edges().at(edge).function.get();
    if (!next) continue;
    spare<SparedPreHook>(next->tensor_pre_hooks());
    if (!dynamic_cast<autograd::AccumulateGrad*>(next)) spare<SparedPostHook>(next->post_hooks());  // DDP needs its own
  }
}

}  // namespace

bool wants_gradient(Node& node, int64_t edge) {
  const HandBack* hook = find_hand_back(node);
  return node.task_should_compute_output(edge) && !(hook && hook->is_idle(edge));
}

void hand_back(Node& node, int64_t edge, Gradient gradient) {
  // Post-hooks run after the engine has checked shapes and dtypes.
  const auto& next = node.next_edge(edge);
  const auto& expected = next.function->input_metadata(next.input_nr);
  const Tensor grad = gradient.right ? at::mm(gradient.left, *gradient.right) : gradient.left.clone();
  TORCH_CHECK(expected.is_same_shape(grad), "a gradient has shape ", grad.sizes(), ", but its parameter has ",
              expected.shape_as_dim_vector(), ".\nCheck the custom backward that produces it.");
  hand_back_of(node).grads[edge] = grad.to(expected.options().dtype());
}

}  // namespace dc

TORCH_LIBRARY_FRAGMENT(dc, library) {
  library.def("leave_idle(int[] edges) -> ()",
              torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, dc::leave_idle));
}
