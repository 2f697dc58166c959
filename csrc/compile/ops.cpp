// The operators that rewritten graphs call. They say what is ready or needed; the runtime decides what to send.
//
// Dynamo reuses one graph for many layers and models, so no graph names a slot. A gradient is named by its edge: the
// graph runs inside one autograd node, whose n-th edge leads to the graph's n-th tensor input. Anything else is named
// by a handle, a one-element tensor that is an input of the graph.
#include <torch/library.h>

#include "autograd/backward.h"

TORCH_LIBRARY(dc, library) {
  library.set_python_module("deepcompile._torch.ops");
  const std::vector<at::Tag> any_strides{at::Tag::flexible_layout};
  library.def("reduce_grad(Tensor(a) grad, int edge) -> Tensor(a)", any_strides);
  library.def("reduce_grad_mm(Tensor left, Tensor right, int edge) -> ()", any_strides);
  library.def("sync_grad(Tensor(a) grad) -> Tensor(a)", any_strides);
  // A handle stands for its slot's memory. The alias marks say that the result is not the caller's to reuse.
  library.def("wait_grad(Tensor(a) handle) -> Tensor(a)");
  library.def("allgather_param(Tensor(a) handle, int[] size, int[] stride, ScalarType dtype) -> Tensor(a)");
  library.def("wait_allgather(Tensor(a) param, Tensor handle) -> Tensor(a)");
  library.def("release_param(Tensor(a!) param, Tensor handle) -> ()");
  // What AOTAutograd traces, since it refuses aliasing operators. A pass turns it into the three above.
  library.def("read_param(Tensor handle, int[] size, int[] stride, ScalarType dtype) -> Tensor");
}

namespace dc {
namespace {

// Adds a gradient to its parameter's slot. If that was the last one which the slot awaits, tells the scheduler.
void take_gradient(int64_t edge, Gradient gradient) {
  const CoreGuard core;
  const NodePtr node = torch::autograd::get_current_node();
  TORCH_CHECK(node && edge < node->num_outputs(),
              "dc::reduce_grad ran outside its graph's backward. Compiled autograd and CUDA graphs do that: "
              "switch them off for this model.");
  if (!wants_gradient(*node, edge)) return;
  const auto [runtime, slot] = slot_behind(node->next_edge(edge));
  if (!runtime) return hand_back(*node, edge, gradient);  // torch.autograd.grad(), a hook or DDP wants it instead

  const StreamGuard guard(*runtime);
  join_backward(runtime);                  // the first time, this starts the backward's plan
  runtime->mirror.take_replacement(slot);  // in case a custom backward has assigned to param.grad
  if (gradient.right) {
    runtime->gradients.add_product(slot, gradient.left, *gradient.right);
  } else {
    runtime->gradients.add(slot, gradient.left);
  }
  if (was_last_edge(runtime->model.slots[slot])) runtime->delivered(slot);  // calls Scheduler::delivered()
}

// Returns an alias, so that the graph can go on with the gradient. The slot has a copy by then.
Tensor reduce_grad(const Tensor& grad, int64_t edge) {
  take_gradient(edge, {grad});
  return grad.alias();
}

// The same for the gradient left @ right, which is computed straight into the slot.
void reduce_grad_mm(const Tensor& left, const Tensor& right, int64_t edge) { take_gradient(edge, {left, &right}); }

// Gives this rank's own gradient to the chain rule. reduce_grad only reads it, on the stream that made it, so there is
// nothing to wait for.
Tensor sync_grad(const Tensor& grad) { return grad.alias(); }

// Gives this rank's part of a reduced gradient, once its collective is done.
Tensor wait_grad(const Tensor& handle) {
  const auto [runtime, slot] = resolve(handle);
  const StreamGuard guard(*runtime);
  return runtime->wait_grad(slot);
}

// Stage 3: gives a whole parameter, whose values may still be on their way. The next two wait for them, and let go.
Tensor allgather_param(const Tensor& handle, at::IntArrayRef, at::IntArrayRef, at::ScalarType) {
  const auto [runtime, slot] = resolve(handle);
  const StreamGuard guard(*runtime);
  join_backward_if_training(runtime);
  const Slot& place = runtime->model.slots[slot];
  runtime->scheduler.acquire(place.bucket);
  return place.in(runtime->weights[place.bucket].whole);
}

Tensor wait_allgather(const Tensor& param, const Tensor& handle) {
  const auto [runtime, slot] = resolve(handle);
  const int bucket = runtime->model.slots[slot].bucket;
  const std::lock_guard lock(process_mutex);
  if (runtime->weights[bucket].transfer.pending()) {  // only for a bucket's first parameter
    const StreamGuard guard(*runtime);
    runtime->weights.wait(bucket);
  }
  return param;
}

void release_param(const Tensor& param, const Tensor& handle) {
  const auto [runtime, slot] = resolve(handle);
  const StreamGuard guard(*runtime);
  // Inductor keeps its reference for as long as the handle lives, so the tensor lets go of the memory.
  param.unsafeGetTensorImpl()->set_storage_keep_dtype(c10::Storage::create_legacy(param.device()));
  param.unsafeGetTensorImpl()->set_sizes_contiguous({0});
  param.unsafeGetTensorImpl()->set_storage_offset(0);
  runtime->scheduler.release(runtime->model.slots[slot].bucket);
}

// Gives a copy of a whole parameter, which outlives the release.
Tensor read_param(const Tensor& handle, at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype) {
  const Tensor param = wait_allgather(allgather_param(handle, size, stride, dtype), handle);
  Tensor copy = param.clone();
  release_param(param, handle);
  return copy;
}

}  // namespace
}  // namespace dc

TORCH_LIBRARY_IMPL(dc, CompositeExplicitAutograd, library) {
  library.impl("reduce_grad", dc::reduce_grad);
  library.impl("reduce_grad_mm", dc::reduce_grad_mm);
  library.impl("sync_grad", dc::sync_grad);
  library.impl("wait_grad", dc::wait_grad);
  library.impl("allgather_param", dc::allgather_param);
  library.impl("wait_allgather", dc::wait_allgather);
  library.impl("release_param", dc::release_param);
  library.impl("read_param", dc::read_param);
}

// They run where autograd is already done, and its fallback would cost a boxed call each time.
TORCH_LIBRARY_IMPL(dc, Autograd, library) {
  for (const char* name :
       {"reduce_grad", "reduce_grad_mm", "sync_grad", "allgather_param", "wait_allgather", "release_param"}) {
    library.impl(name, torch::CppFunction::makeFallthrough());
  }
}
