// What deepcompile.capture() needs in C++: a runtime's state as data that it can set again, and a quick comparison.
#include <c10/core/StreamGuard.h>

#include "bindings.h"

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

// Whether the places hold these very objects, with each place after its own. A large model has tens of thousands.
// A tuple is a getter with its arguments, whose error reads as None. A dict holds keys and values in turn.
static bool holds_same(const py::list& places, const py::list& objects) {
  Py_ssize_t next = 0, count = py::len(objects);
  const auto is_next = [&](PyObject* object) {
    return next < count && PyList_GET_ITEM(objects.ptr(), next++) == object;
  };
  for (Py_ssize_t at = 0, last = py::len(places) - 1; at <= last; ++at) {
    __builtin_prefetch(PyList_GET_ITEM(places.ptr(), std::min(at + 16, last)));  // the time goes to cache misses
    PyObject *place = PyList_GET_ITEM(places.ptr(), at), *key = nullptr, *value = nullptr;
    if (PyTuple_CheckExact(place)) {
      PyObject** call = PySequence_Fast_ITEMS(place);
      const auto got =
          py::reinterpret_steal<py::object>(PyObject_Vectorcall(*call, call + 1, Py_SIZE(place) - 1, nullptr));
      if (!got) PyErr_Clear();
      if (!is_next(got ? got.ptr() : Py_None)) return false;
    } else if (PyDict_Check(place)) {
      for (Py_ssize_t index = 0; PyDict_GET_SIZE(place) && PyDict_Next(place, &index, &key, &value);) {
        if (!is_next(key) || !is_next(value)) return false;
      }
    } else {
      for (const py::handle item : py::handle(place)) {
        if (!is_next(item.ptr())) return false;
      }
    }
    if (!is_next(place)) return false;
  }
  return true;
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
  module.def("holds_same", &holds_same);
  module.def("borrow", &borrow);
});

}  // namespace dc
