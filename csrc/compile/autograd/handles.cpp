// A handle is a one-element tensor that names a slot, so that a graph can take any layer's parameter as an input.
#include <atomic>

#include "autograd/runtime.h"

namespace dc {
namespace {

struct Handles {
  std::mutex mutex;  // never held across an operator: that can run Python, which may delete a model
  std::unordered_map<int64_t, std::pair<std::weak_ptr<Runtime>, int>> slots;  // by the handle's value
  std::unordered_map<const void*, int64_t> values;                            // spares a read from the device
  std::atomic<int64_t> issued = 0;
};
Handles& all_handles = *new Handles;  // runtimes may outlive static destructors

std::optional<int64_t> known_value(const Tensor& handle) {
  const std::lock_guard lock(all_handles.mutex);
  const auto known = all_handles.values.find(handle.const_data_ptr());
  return known == all_handles.values.end() ? std::nullopt : std::optional(known->second);
}

}  // namespace

Tensor new_handle(const std::shared_ptr<Runtime>& runtime, int slot) {
  const int64_t value = ++all_handles.issued;
  Tensor handle = at::full({1}, value, at::device(runtime->model.device).dtype(at::kLong));
  const std::lock_guard lock(all_handles.mutex);
  all_handles.slots[value] = {runtime, slot};
  all_handles.values[handle.const_data_ptr()] = value;
  return handle;
}

std::pair<std::shared_ptr<Runtime>, int> resolve(const Tensor& handle) {
  const std::optional<int64_t> known = known_value(handle);
  const int64_t value = known ? *known : handle.item<int64_t>();  // saved-tensor hooks may have copied the handle
  const std::lock_guard lock(all_handles.mutex);
  const auto entry = all_handles.slots.find(value);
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
