// A handle is a one-element tensor that names a slot, so that a graph can take any layer's parameter as an input.
#include "autograd/runtime.h"

namespace dc {
namespace {

struct Handles {
  std::mutex mutex;
  std::unordered_map<int64_t, std::pair<std::weak_ptr<Runtime>, int>> slots;  // by the handle's value
  std::unordered_map<const void*, int64_t> values;                            // spares a read from the device
  int64_t issued = 0;
};
Handles& all_handles = *new Handles;  // runtimes may outlive static destructors

}  // namespace

Tensor new_handle(const std::shared_ptr<Runtime>& runtime, int slot) {
  const std::lock_guard lock(all_handles.mutex);
  const int64_t value = ++all_handles.issued;
  Tensor handle = at::full({1}, value, at::device(runtime->model.device).dtype(at::kLong));
  all_handles.slots[value] = {runtime, slot};
  all_handles.values[handle.const_data_ptr()] = value;
  return handle;
}

std::pair<std::shared_ptr<Runtime>, int> resolve(const Tensor& handle) {
  const std::lock_guard lock(all_handles.mutex);
  const auto known = all_handles.values.find(handle.const_data_ptr());
  // Saved-tensor hooks may have copied the handle.
  const auto entry = all_handles.slots.find(known == all_handles.values.end() ? handle.item<int64_t>() : known->second);
  auto runtime = entry == all_handles.slots.end() ? nullptr : entry->second.first.lock();
  TORCH_CHECK(runtime, "this sharded tensor's model has been deleted. Keep the model while its tensors are in use.");
  return {std::move(runtime), entry->second.second};
}

void forget_handle(const Tensor& handle) {
  const std::lock_guard lock(all_handles.mutex);
  all_handles.slots.erase(all_handles.values.at(handle.const_data_ptr()));
  all_handles.values.erase(handle.const_data_ptr());
}

}  // namespace dc
