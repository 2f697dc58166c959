// What Python controls and reads.
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "backward.h"

namespace py = pybind11;

// These may wait for other ranks, or for the engine's threads, so they let go of the GIL.
template <class Result, class... Args>
static auto inside(Result (dc::Runtime::*method)(Args...)) {
  return [method](dc::Runtime& runtime, Args... args) {
    const py::gil_scoped_release release;
    const dc::Inside guard(runtime);
    return (runtime.*method)(args...);
  };
}

// For a collective that Python makes after a meeting.
template <class... Args, class Call>
static auto in_turn(Call call) {
  return [call](dc::Channel& channel, Args... args) {
    const py::gil_scoped_release release;
    const std::lock_guard lock(dc::process_mutex);
    const dc::PlainMode plain;
    channel.check_turn();
    call(channel, args...);
  };
}

// Calls an operator through the dispatcher, without the boxing that makes torch.ops several times dearer.
template <class Result, class... Args>
static void bind_operator(py::module_& module, const char* name) {
  const auto schema = c10::Dispatcher::singleton().findSchemaOrThrow(c10::str("dc::", name).c_str(), "");
  module.def(name, [op = schema.typed<Result(Args...)>()](Args... args) {
    HANDLE_TH_ERRORS
    const py::gil_scoped_release release;
    return op.call(args...);
    END_HANDLE_TH_ERRORS_PYBIND
  });
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace dc;
  using py::arg;
  constexpr auto borrowed = py::return_value_policy::reference_internal;

  module.def("set_adopter", &set_adopter);

  using In = const Tensor&;
  using Text = const std::string&;
  bind_operator<Tensor, In, int64_t>(module, "reduce_grad");
  bind_operator<void, In, In, int64_t>(module, "reduce_grad_mm");
  bind_operator<Tensor, In>(module, "sync_grad");
  bind_operator<Tensor, In, at::IntArrayRef, at::IntArrayRef, at::ScalarType>(module, "allgather_param");
  bind_operator<Tensor, In, In>(module, "wait_allgather");
  bind_operator<void, In, In>(module, "release_param");

  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel")
      .def(py::init<c10d::ProcessGroup*, bool, c10d::Backend*>(), arg("data").none(), arg("gloo"),
           arg("control").none())
      .def("meet",
           [](Channel& self, Text purpose) {
             const py::gil_scoped_release release;
             const std::lock_guard lock(process_mutex);
             self.meet(purpose);
           })
      .def("exchange", in_turn<In, Text>([](Channel& self, In values, Text name) { self.exchange(values, name); }))
      .def("sum", in_turn<In, Text>([](Channel& self, In values, Text name) { self.group.sum(values, name).wait(); }))
      .def("broadcast",
           in_turn<In, Text>([](Channel& self, In values, Text name) { self.group.broadcast(values, name).wait(); }))
      .def("all_gather", in_turn<In, In, Text>([](Channel& self, In whole, In shard, Text name) {
             self.group.all_gather(whole, shard, name).wait();
           }));

  py::class_<Slot>(module, "Slot")
      .def(py::init(
          [](std::string name, int bucket, int64_t offset, std::vector<int64_t> sizes, std::vector<int64_t> strides) {
            return Slot{std::move(name), Tensor(), bucket, offset, std::move(sizes), std::move(strides)};
          }))
      .def_readonly("took_eager_path", &Slot::took_eager_path);

  py::class_<Bucket>(module, "Bucket")
      .def(py::init([](std::string label, int64_t numel, at::ScalarType dtype, at::ScalarType reduce_dtype,
                       at::ScalarType accumulate_dtype, std::optional<Tensor> weights) {
        return Bucket{std::move(label), numel, dtype, reduce_dtype, accumulate_dtype, weights.value_or(Tensor())};
      }))
      .def_readonly("local", &Bucket::local)
      .def_readonly("reduced", &Bucket::reduced)
      .def_readonly("whole", &Bucket::whole)
      .def_readonly("holds", &Bucket::holds)
      .def_readonly("gathers", &Bucket::gathers)
      .def_readonly("reduces", &Bucket::reduces);

  py::class_<Step>(module, "Step")
      .def_readonly("bucket", &Step::bucket)
      .def_readonly("gather", &Step::gather)
      .def_readonly("number", &Step::number)
      .def_readonly("start", &Step::start);
  module.def("make_plan", &make_plan);

  py::class_<Event>(module, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("bucket", &Event::bucket)
      .def_readonly("seconds", &Event::seconds)
      .def_readonly("gathered_bytes", &Event::gathered_bytes);

  py::class_<Callbacks>(module, "Callbacks")
      .def(py::init<decltype(Callbacks::lazy_grads), decltype(Callbacks::before_backward),
                    decltype(Callbacks::after_backward), decltype(Callbacks::check_finite)>());

  py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime")
      .def(py::init(&Runtime::create))
      .def("attach",
           [](const std::shared_ptr<Runtime>& self, const std::vector<Tensor>& params) {
             for (const int slot : c10::irange(params.size())) {
               self->slots.at(slot).param = params[slot];
               attach(self, slot);
             }
           })
      .def(
          "slot", [](Runtime& self, int index) -> Slot& { return self.slots.at(index); }, borrowed)
      .def(
          "bucket", [](Runtime& self, int index) -> Bucket& { return self.buckets.at(index); }, borrowed)
      .def("has_grads",
           [](const Runtime& self) {
             std::vector<bool> marks;
             for (const Slot& slot : self.slots) marks.push_back(slot.has_grad);
             return marks;
           })
      .def("settle", inside(&Runtime::settle), arg("purpose"), arg("flag") = false)
      .def("notice_user_changes", inside(&Runtime::notice_user_changes))
      .def("zero_grad", inside(&Runtime::zero_grad))
      .def("apply_scale", inside(&Runtime::apply_scale))
      .def("wait_grad", inside(&Runtime::wait_grad))
      .def("wait_allgather", inside(&Runtime::wait_allgather))
      .def("hold", inside(&Runtime::hold))
      .def("unhold", inside(&Runtime::unhold))
      .def("publish", inside(&Runtime::publish))
      .def("set_memory_plan", inside(&Runtime::set_memory_plan))
      .def("agreed_plan", &Runtime::agreed_plan, arg("backward"))
      .def("note", &Runtime::note)
      .def_readwrite("sync", &Runtime::sync)
      .def_readwrite("scale", &Runtime::scale)
      .def_readwrite("peak_gathered_bytes", &Runtime::peak_gathered_bytes)
      .def_readonly("gathered_bytes", &Runtime::gathered_bytes)
      .def_readonly("handles", &Runtime::handles)
      .def_readonly("unsettled", &Runtime::unsettled)
      .def_readonly("backwards", &Runtime::backwards)
      .def_property_readonly("events", [](const Runtime& self) { return self.events; });
}
