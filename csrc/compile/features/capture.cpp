// What deepcompile.capture() needs in C++: a runtime's state as data that it can set again, and quick comparisons.
#include <c10/core/StreamGuard.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "features/places.h"

namespace dc {

// A runtime between two calls of a captured function, with nothing in flight.
struct RuntimeSnapshot {
  bool is_plain = true;                     // nothing is pending that only a plain run would handle
  std::string form;                         // the marks and the kinds of param.grad, as text to compare
  std::vector<Tensor> tensors, grads;       // all that the gradient store holds; param.grad by slot
  std::vector<int64_t> addresses, gathers;  // by bucket: of its gathered weights, or zero; how many so far
  std::vector<GradientStore::Marks> marks;
  bool needs_flush = false;

  static RuntimeSnapshot of(Runtime& runtime) {
    Scheduler& scheduler = runtime.scheduler;
    GradientStore& gradients = runtime.gradients;
    runtime.notice_cleared();
    scheduler.finish_plan();
    const bool is_idle = runtime.phase() == Phase::kIdle;
    RuntimeSnapshot self;
    self.is_plain = is_idle && !runtime.edited_apart_ && !scheduler.owes_backward() && runtime.mirror.is_plain();
    if (is_idle) scheduler.drop_all();
    for (const int index : c10::irange(runtime.model.buckets.size())) {
      gradients.receive(index);
      runtime.weights.wait(index);
      const GradientStore::Gradient& gradient = gradients[index];
      self.tensors.insert(self.tensors.end(), {gradient.local, gradient.unmerged, gradient.reduced});
      const Tensor& whole = runtime.weights[index].whole;
      self.addresses.push_back(whole.defined() ? reinterpret_cast<intptr_t>(whole.const_data_ptr()) : 0);
      self.gathers.push_back(runtime.weights[index].gathers);
      self.is_plain &= scheduler.bucket(index).holds == 0;
    }
    self.tensors.push_back(gradients.scale);
    for (const int slot : c10::irange(runtime.model.slots.size())) {
      const GradientStore::Marks& marks = gradients.marks[slot];
      // A backward begins by clearing `reached`, so that one makes no difference.
      self.form += {static_cast<char>('a' + marks.written + 2 * marks.used + 4 * marks.sent + 8 * marks.has_grad),
                    runtime.mirror.kind(slot)};
      self.grads.push_back(runtime.model.slots[slot].param.grad());
    }
    self.form += {runtime.needs_flush ? 'f' : '-', runtime.sync ? 's' : '-'};
    self.marks = gradients.marks;
    self.needs_flush = runtime.needs_flush;
    return self;
  }

  // Gives the runtime this state, with other tensors. By slot, `keeps_grad` tells whether param.grad stays the object
  // that it is.
  static void restore(Runtime& runtime, const RuntimeSnapshot& self, const std::vector<std::optional<Tensor>>& tensors,
                      const std::vector<bool>& keeps_grad) {
    auto next = tensors.begin();
    for (const int index : c10::irange(runtime.model.buckets.size())) {
      GradientStore::Gradient& gradient = runtime.gradients[index];
      for (Tensor* tensor : {&gradient.local, &gradient.unmerged, &gradient.reduced})
        *tensor = next++->value_or(Tensor());
    }
    runtime.gradients.scale = next->value_or(Tensor());
    runtime.gradients.marks = self.marks;
    runtime.needs_flush = self.needs_flush;
    runtime.mirror.expose_as([&](int slot) { return self.form[2 * slot + 1]; }, keeps_grad);
  }

  // Moves the runtime to the current stream. The result moves it back, and takes back all that it did meanwhile.
  static Undo begin_recording(Runtime& runtime) {
    const std::vector<Undo> parts{
        runtime.gradients.undo(), runtime.weights.undo(), runtime.mirror.undo(), runtime.scheduler.undo(),
        undo_of(runtime.needs_flush, runtime.backwards, runtime.phase_, runtime.backward_, runtime.deliveries_,
                runtime.reentrant_, runtime.edited_apart_, runtime.model.events, runtime.model.gathered_bytes)};
    const auto own = runtime.stream;
    move(runtime, current_stream(runtime.model.device));
    return [&runtime, parts, own] {
      for (const Undo& undo : parts) undo();
      move(runtime, own);
    };
  }

  // Autograd makes an accumulator's stream wait for each gradient, which no stream outside a recording may do.
  static void move(Runtime& runtime, std::optional<c10::Stream> target) {
    runtime.stream = target;
    const c10::OptionalStreamGuard guard(target);
    for (const Slot& slot : runtime.model.slots) {
      if (!slot.accumulator) continue;
      slot.accumulator->clear_input_metadata();
      slot.accumulator->add_input_metadata(slot.param);
    }
  }
};

static bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

// The word that changes whenever a place does, if there is one. `table` is the dict that the place reads, or None.
static const void* stamp_of(PyObject* place, PyObject* table) {
  if (PyDict_Check(table)) return edit_count_of(table);
  if (!PyTuple_CheckExact(place) || Py_SIZE(place) < 2) return nullptr;
  PyObject** call = PySequence_Fast_ITEMS(place);
  if (call[0] == reinterpret_cast<PyObject*>(&PyType_Type)) return &call[1]->ob_type;
  if (Py_SIZE(place) != 3 || !is_tensor(call[1]) || !PyUnicode_Check(call[2])) return nullptr;
  const auto* tensor = reinterpret_cast<THPVariable*>(call[1]);
  const auto gets = [&](const char* name) { return PyUnicode_CompareWithASCIIString(call[2], name) == 0; };
  if (gets("_backward_hooks")) return &tensor->backward_hooks;
  return gets("_post_accumulate_grad_hooks") ? &tensor->post_accumulate_grad_hooks : nullptr;
}

static PlaceChecker checker_of(const py::list& places, const py::list& tables) {
  std::vector<const void*> stamps;
  for (const size_t index : c10::irange(places.size()))
    stamps.push_back(stamp_of(places[index].ptr(), tables[index].ptr()));
  return PlaceChecker(stamps);
}

// Appends the class, address and form of each tensor in the dict, and in dicts down to `depth` below it.
static void describe(PyObject* dict, int depth, std::vector<int64_t>& words) {
  words.push_back(PyDict_GET_SIZE(dict));
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, nullptr, &value);) {
    if (depth > 0 && PyDict_Check(value)) describe(value, depth - 1, words);
    if (!is_tensor(value)) continue;
    const Tensor& tensor = THPVariable_Unpack(value);
    words.push_back(reinterpret_cast<intptr_t>(Py_TYPE(value)) + tensor.requires_grad());  // the address is even
    if (!THPVariable_CheckExact(value) || tensor.layout() != at::kStrided || tensor.is_nested()) continue;
    words.push_back(reinterpret_cast<intptr_t>(tensor.const_data_ptr()));
    words.push_back(tensor.dim() << 16 | static_cast<int>(tensor.scalar_type()) << 8 | tensor.is_cpu());
    for (const int64_t size : tensor.sizes()) words.push_back(size);
    for (const int64_t stride : tensor.strides()) words.push_back(stride);
  }
}

// All that a graph takes for granted of the tensors in a dict, or in a dict of dicts, as bytes to compare.
static py::bytes describe_tensors(const py::dict& tensors) {
  std::vector<int64_t> words;
  words.reserve(16 * tensors.size());
  describe(tensors.ptr(), 1, words);
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

// The same memory, without keeping it allocated.
static Tensor borrow(In tensor) {
  auto maker = at::for_blob(tensor.data_ptr(), tensor.sizes());
  return maker.strides(tensor.strides()).options(tensor.options()).target_device(tensor.device()).make_tensor();
}

static const MoreBindings capture_bindings([](py::module_& module) {
  using Self = RuntimeSnapshot;
  py::class_<Self>(module, "RuntimeSnapshot")
      .def_readonly("is_plain", &Self::is_plain)
      .def_readonly("form", &Self::form)
      .def_readonly("tensors", &Self::tensors)
      .def_readonly("grads", &Self::grads)
      .def_readonly("addresses", &Self::addresses)
      .def_readonly("gathers", &Self::gathers)
      .def("release_tensors", [](Self& self) { self.tensors.clear(), self.grads.clear(); });
  module.def("snapshot", guarded(&Self::of));
  module.def("restore",
             guarded<const Self&, const std::vector<std::optional<Tensor>>&, const std::vector<bool>&>(&Self::restore));
  module.def("begin_recording", &Self::begin_recording);
  py::class_<PlaceChecker>(module, "PlaceChecker")
      .def(py::init(&checker_of))
      .def("holds_same", &PlaceChecker::holds_same);
  module.def("describe_tensors", &describe_tensors);
  module.def("borrow", &borrow);
});

}  // namespace dc
