#include "autograd/backward.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

namespace dc {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// One graph task: for each leaf that it accumulates into, the edges that have yet to deliver.
struct Task {
  static constexpr int kDelivered = -1;
  std::unordered_map<Node*, int> open_edges;
  std::vector<std::pair<uint64_t, Node*>> unoffered;  // leaves, each with the number of a node that used it
  std::unordered_set<int> idle_runtimes;
};

// One call of backward(), with the graph tasks nested in it. The engine's callback keeps it alive.
struct Backward {
  std::unordered_map<int, Task> tasks;
  std::vector<std::shared_ptr<Runtime>> runtimes;
  bool nested = false;
  std::optional<uint64_t> caller;  // the thread
};

std::weak_ptr<Backward> running;
// Never destroyed: it holds a Python object, and static destructors run after Python has ended.
auto& adopter = *new std::function<void(const std::vector<Tensor>&)>;

// False under torch.autograd.grad(), and for leaves left out of backward(inputs=...).
bool accumulates(Node* leaf) {
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  if (!wanted || wanted->empty()) return true;
  const auto entry = wanted->find(leaf);
  return entry != wanted->end() && entry->second.needed_;
}

// Holds a user's post-accumulate hook back until the end of backward, when the gradient is reduced.
struct DeferredHook final : autograd::PostAccumulateGradHook {
  std::unique_ptr<autograd::PostAccumulateGradHook> users_hook;
  std::weak_ptr<Runtime> holder;

  void operator()(const Tensor& param) override {
    if (holder.expired()) (*users_hook)(param);
  }
};

void defer_hook(const Tensor& param, const std::weak_ptr<Runtime>& holder) {
  auto& hook = autograd::impl::post_acc_grad_hooks(param);
  if (!hook) return;
  if (!dynamic_cast<DeferredHook*>(hook.get())) {
    auto deferred = std::make_unique<DeferredHook>();
    deferred->users_hook = std::move(hook);
    hook = std::move(deferred);
  }
  static_cast<DeferredHook&>(*hook).holder = holder;
}

void finish_after_task(std::shared_ptr<Backward> backward);

struct FinishLater final : autograd::FunctionPostHook {
  std::shared_ptr<Backward> backward;
  variable_list operator()(const variable_list& outputs, const variable_list&) override {
    if (backward) finish_after_task(std::move(backward));
    return outputs;
  }
};

void finish(const std::shared_ptr<Backward>& backward) {
  const std::lock_guard lock(process_mutex);
  if (const NodePtr outer = autograd::get_current_node()) {
    // Only a nested task has ended. The node that ran it passes the job on to its own task.
    auto hook = std::make_unique<FinishLater>();
    hook->backward = backward;
    backward->nested = true;
    outer->add_post_hook(std::move(hook));
    return;
  }
  running.reset();
  auto runtimes = std::move(backward->runtimes);
  std::stable_sort(runtimes.begin(), runtimes.end(),
                   [](const auto& a, const auto& b) { return a->scheduler.id() < b->scheduler.id(); });
  for (const auto& runtime : runtimes) {
    const StreamGuard guard(*runtime);
    runtime->end_backward(backward->nested || backward->tasks.size() > 1);
  }
  const at::NoGradGuard no_grad;
  for (const auto& runtime : runtimes) {
    for (const int index : c10::irange(runtime->model.slots.size())) {
      const Slot& slot = runtime->model.slots[index];
      if (!runtime->gradients.marks[index].reached || !slot.param.grad().defined()) continue;
      defer_hook(slot.param, runtime);  // this rank's backward may not have reached it
      if (const auto& hook = autograd::impl::post_acc_grad_hooks(slot.param)) {
        (*static_cast<DeferredHook&>(*hook).users_hook)(slot.param);
      }
    }
  }
}

void finish_after_task(std::shared_ptr<Backward> backward) {
  autograd::Engine::get_default_engine().queue_callback([backward = std::move(backward)] { finish(backward); });
}

// A CPU's backward runs on the thread that called it. A device's runs on the engine's, so the thread that ran
// forward stands in. That tells nothing for a nested task, whose forward the engine ran too.
std::optional<uint64_t> caller_of(Node& node) {
  const uint64_t thread = at::RecordFunction::currentThreadId();
  if (node.device().is_cpu()) return thread;
  const auto& listed = *autograd::get_current_graph_task_nodes_in_graph();
  std::vector<const Node*> nodes{&node};  // the engine's list leaves out the root
  nodes.insert(nodes.end(), listed.begin(), listed.end());
  std::optional<uint64_t> caller;
  for (const Node* each : nodes) {
    if (each->num_outputs() == 0) continue;  // a leaf is older than this forward
    if (each->thread_id() == thread) return std::nullopt;
    caller = each->thread_id();
  }
  return caller;
}

std::pair<std::shared_ptr<Backward>, Task*> current_task() {
  auto backward = running.lock();
  if (!backward) {
    running = backward = std::make_shared<Backward>();
    finish_after_task(backward);
  }
  const int id = autograd::get_current_graph_task_id();
  if (const auto known = backward->tasks.find(id); known != backward->tasks.end()) return {backward, &known->second};
  if (const auto caller = caller_of(*autograd::get_current_node())) {
    TORCH_CHECK(backward->caller.value_or(*caller) == caller, "two threads are running backward() at once. ",
                kOneThread);
    backward->caller = caller;
  }
  Task& task = backward->tasks[id];
  const auto count_edges = [&](Node* node) {
    for (const auto& edge : node->next_edges()) {
      Node* next = edge.function.get();
      if (!dynamic_cast<autograd::AccumulateGrad*>(next) || !accumulates(next)) continue;
      ++task.open_edges[next];
      task.unoffered.emplace_back(node->sequence_nr(), next);
    }
  };
  const auto& nodes = *autograd::get_current_graph_task_nodes_in_graph();
  for (Node* node : nodes) count_edges(node);
  // The engine's list leaves out the root.
  if (const NodePtr node = autograd::get_current_node(); !nodes.count(node.get())) count_edges(node.get());
  return {backward, &task};
}

bool joined(const Backward& backward, const std::shared_ptr<Runtime>& runtime) {
  return std::find(backward.runtimes.begin(), backward.runtimes.end(), runtime) != backward.runtimes.end();
}

Task& join(const std::shared_ptr<Runtime>& runtime) {
  const auto [backward, task] = current_task();
  if (!joined(*backward, runtime)) {
    backward->runtimes.push_back(runtime);
    const auto& edges = task->open_edges;
    runtime->begin_backward(backward, [&](const Slot& slot) { return edges.count(slot.accumulator.get()) > 0; });
  }
  return *task;
}

void offer_unknown_leaves();

// Sits on a parameter's accumulator. It marks the parameter as a runtime's, and takes eager gradients.
struct Intake final : autograd::FunctionPreHook {
  std::weak_ptr<Runtime> holder;
  int slot = 0;

  variable_list operator()(const variable_list& grads) override {
    const std::lock_guard lock(process_mutex);
    const auto runtime = holder.lock();
    if (!runtime || !runtime->model.slots[slot].param.requires_grad()) return grads;
    Slot& target = runtime->model.slots[slot];
    TORCH_CHECK(!at::GradMode::is_enabled(), "backward(create_graph=True) can't make the reduced gradient of ",
                target.name, " differentiable. Use torch.autograd.grad(..., create_graph=True) instead.");
    defer_hook(target.param, holder);
    offer_unknown_leaves();
    const StreamGuard guard(*runtime);
    Task& task = join(runtime);
    if (grads[0].defined()) {
      runtime->mirror.take_replacement(slot);
      runtime->gradients.add(slot, grads[0]);
      runtime->took_eager_path[slot] = true;
    }
    int& open_edges = task.open_edges[target.accumulator.get()];
    if (std::exchange(open_edges, Task::kDelivered) != Task::kDelivered) runtime->delivered(slot);
    return {Tensor()};
  }
};

const Intake* intake_of(Node* leaf) {
  for (const auto& hook : leaf->pre_hooks()) {
    const auto* intake = dynamic_cast<const Intake*>(hook.get());
    if (intake && !intake->holder.expired()) return intake;
  }
  return nullptr;
}

void offer_unknown_leaves() {
  auto uses = std::exchange(current_task().second->unoffered, {});
  const auto is_known = [](const auto& use) { return intake_of(use.second) != nullptr; };
  uses.erase(std::remove_if(uses.begin(), uses.end(), is_known), uses.end());
  if (uses.empty()) return;
  // In the order in which forward used them.
  std::stable_sort(uses.begin(), uses.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Tensor> leaves;
  for (const auto& [number, leaf] : uses) leaves.push_back(static_cast<autograd::AccumulateGrad*>(leaf)->variable);
  adopter(leaves);
  // Autograd may be past all of a new model's parameters, and then nothing else would make it join.
  std::map<int, std::shared_ptr<Runtime>> adopted;
  for (const auto& [number, leaf] : uses) {
    if (const Intake* intake = intake_of(leaf)) adopted[intake->holder.lock()->scheduler.id()] = intake->holder.lock();
  }
  for (const auto& [id, runtime] : adopted) {
    const StreamGuard guard(*runtime);
    join(runtime);
  }
}

}  // namespace

std::pair<std::shared_ptr<Runtime>, int> slot_behind(const autograd::Edge& edge) {
  auto* leaf = dynamic_cast<autograd::AccumulateGrad*>(edge.function.get());
  if (!leaf || !accumulates(leaf)) return {};
  offer_unknown_leaves();
  const Intake* intake = intake_of(leaf);
  if (!intake || !leaf->variable.requires_grad() || !leaf->tensor_pre_hooks().empty()) return {};
  return {intake->holder.lock(), intake->slot};
}

void join_backward(const std::shared_ptr<Runtime>& runtime) { join(runtime); }

bool was_last_edge(const Slot& slot) {
  int& open_edges = current_task().second->open_edges[slot.accumulator.get()];
  if (open_edges <= 0 || --open_edges > 0) return false;
  open_edges = Task::kDelivered;
  return true;
}

void join_backward_if_training(const std::shared_ptr<Runtime>& runtime) {
  if (!autograd::get_current_node()) return;
  const auto [backward, task] = current_task();
  if (joined(*backward, runtime) || task->idle_runtimes.count(runtime->scheduler.id())) return;
  for (const Slot& slot : runtime->model.slots) {
    if (task->open_edges.count(slot.accumulator.get())) return static_cast<void>(join(runtime));
  }
  task->idle_runtimes.insert(runtime->scheduler.id());
}

void attach(const std::shared_ptr<Runtime>& runtime, const std::vector<Tensor>& params) {
  for (const int index : c10::irange(params.size())) {
    Slot& slot = runtime->model.slots.at(index);
    slot.param = params[index];
    if (!slot.param.is_floating_point() && !slot.param.is_complex()) continue;
    // A frozen parameter gets its accumulator now, so that unfreezing it needs no further call.
    const bool trainable = slot.param.requires_grad();
    slot.accumulator = autograd::impl::grad_accumulator(slot.param.set_requires_grad(true));
    slot.param.set_requires_grad(trainable);
    auto intake = std::make_unique<Intake>();
    intake->holder = runtime;
    intake->slot = index;
    slot.accumulator->add_pre_hook(std::move(intake));
  }
}

void set_adopter(std::function<void(const std::vector<Tensor>&)> function) { adopter = std::move(function); }

}  // namespace dc
