// What Python controls and reads.
#include "autograd/backward.h"
#include "bindings.h"
#include "comm/gloo_channel.h"

using namespace dc;

static void check_turn(const Collectives& ranks) {
  if (ranks.size > 1) check_same_thread_as_meeting();
}

template <class... Args>
static auto waited(Transfer (Collectives::*start)(Args...) const) {
  return [start](const Collectives& ranks, Args... args) { check_turn(ranks), (ranks.*start)(args...).wait(); };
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

// One bucket, as the scheduler and the two stores have it now.
struct BucketStatus {
  Tensor local, reduced, whole;
  int64_t holds, gathers, reduces, merges;
};

static void bind_ranks(py::module_& module) {
  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel")
      .def(py::init())
      .def("maximum", &Channel::maximum, Blocking())
      .def_readwrite("unsent", &Channel::unsent)
      .def_readwrite("delay_seconds", &Channel::delay_seconds)
      .def_readonly("waits", &Channel::waits)
      .def_readonly("posts", &Channel::posts);
  py::class_<GlooChannel, Channel, std::shared_ptr<GlooChannel>>(module, "GlooChannel")
      .def(py::init<c10d::Backend&>())
      .def_static("connect", &GlooChannel::connect, py::call_guard<py::gil_scoped_release>())
      .def("close", &GlooChannel::close, Blocking())
      .def_readwrite("timeout", &GlooChannel::timeout);
  py::class_<Coordinator, std::shared_ptr<Coordinator>>(module, "Coordinator")
      .def(py::init<std::shared_ptr<Channel>>())
      .def_readonly("channel", &Coordinator::channel)
      .def("meet", &Coordinator::meet, Blocking())
      .def("vote", &Coordinator::vote, Blocking())
      .def("undo", &Coordinator::undo);

  py::class_<Transfer>(module, "Transfer").def("wait", &Transfer::wait, Blocking());
  py::class_<Collectives, std::shared_ptr<Collectives>>(module, "Collectives")
      .def(py::init(&Collectives::create), py::arg("group").none(), py::arg("gloo"), py::arg("job_rank"))
      .def("sum", waited(&Collectives::sum), Blocking())
      .def("broadcast", waited(&Collectives::broadcast), Blocking())
      .def("all_gather", waited(&Collectives::all_gather), Blocking())
      .def(
          "all_to_all",
          [](const Collectives& ranks, In received, In sent, Sizes received_sizes, Sizes sent_sizes, Text name) {
            return check_turn(ranks), ranks.all_to_all(received, sent, received_sizes, sent_sizes, name);
          },
          Blocking());
}

static void bind_data(py::module_& module) {
  using Dtype = at::ScalarType;
  py::class_<Slot>(module, "Slot").def(py::init<std::string, int, int64_t, Sizes, Sizes, int64_t, int64_t>());
  py::class_<Bucket>(module, "Bucket")
      .def(py::init<std::string, int64_t, Dtype, Dtype, Dtype, std::vector<int>, std::optional<Tensor>,
                    std::shared_ptr<Collectives>, std::shared_ptr<Collectives>>());
  py::class_<Model>(module, "Model")
      .def(py::init<std::vector<Slot>, std::vector<Bucket>, bool, bool, bool, bool, at::Device,
                    std::shared_ptr<Collectives>, std::shared_ptr<Collectives>>());
  py::class_<Callbacks>(module, "Callbacks")
      .def(py::init<MakeStandIns, std::function<void()>, std::function<void()>, std::function<void(int)>>());

  py::class_<BucketStatus>(module, "BucketStatus")
      .def_readonly("local", &BucketStatus::local)
      .def_readonly("reduced", &BucketStatus::reduced)
      .def_readonly("whole", &BucketStatus::whole)
      .def_readonly("holds", &BucketStatus::holds)
      .def_readonly("gathers", &BucketStatus::gathers)
      .def_readonly("reduces", &BucketStatus::reduces)
      .def_readonly("merges", &BucketStatus::merges);
  py::class_<Step>(module, "Step")
      .def_readonly("bucket", &Step::bucket)
      .def_property_readonly("kind",
                             [](const Step& step) { return std::array{"gather", "reduce", "merge"}[step.kind]; })
      .def_readonly("number", &Step::number)
      .def_readonly("start", &Step::start);
  py::class_<Event>(module, "Event")
      .def_readonly("kind", &Event::kind)
      .def_readonly("bucket", &Event::bucket)
      .def_readonly("seconds", &Event::seconds)
      .def_readonly("gathered_bytes", &Event::gathered_bytes);
}

static void bind_runtime(py::module_& module) {
  using Buckets = const std::vector<int>&;
  py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime")
      .def(py::init([](std::shared_ptr<Coordinator> coordinator, Model model, Callbacks callbacks) {
        const py::gil_scoped_release release;
        const CoreGuard guard;
        auto runtime = std::make_shared<Runtime>(coordinator, std::move(model), std::move(callbacks));
        runtime->scheduler.enrol(runtime);
        for (const int slot : c10::irange(runtime->model.slots.size()))
          runtime->handles.push_back(new_handle(runtime, slot));
        return runtime;
      }))
      .def("attach", &attach)
      .def("flush", guarded<Text, bool>(&Runtime::flush))
      .def("notice_cleared", guarded(&Runtime::notice_cleared))
      .def("zero_grad", guarded<int>(&Runtime::zero_grad))
      .def("wait_grad", guarded<int>(&Runtime::wait_grad))
      .def("apply_scale", guarded([](Runtime& self) { self.gradients.apply_scale(); }))
      .def("shard_changed",
           guarded<int>([](Runtime& self, int bucket) { check_turn(*self.model.ranks), self.shard_changed(bucket); }))
      .def("gather_if_resident",
           guarded<int>([](Runtime& self, int bucket) { self.scheduler.gather_if_resident(bucket); }))
      .def("wait_allgather", guarded<int>([](Runtime& self, int bucket) { self.weights.wait(bucket); }))
      .def("hold", guarded<int>([](Runtime& self, int bucket) {
             check_turn(*self.model.ranks);
             self.scheduler.hold(bucket);
             self.weights.wait(bucket);
             return self.weights[bucket].whole;
           }))
      .def("unhold", guarded<int>([](Runtime& self, int bucket) { self.scheduler.unhold(bucket); }))
      .def("set_memory_plan",
           guarded<int64_t, Buckets, Buckets>([](Runtime& self, int64_t prefetch, Buckets resident, Buckets local) {
             self.scheduler.set_memory_plan(prefetch, resident, local);
           }))
      .def("set_reductions", guarded<size_t, bool>([](Runtime& self, size_t most_in_flight, bool run_on) {
             self.gradients.most_in_flight = most_in_flight;
             self.reductions_run_on = run_on && self.model.shards_state;  // a plain gradient can't wait when it is read
             self.gradients.receive_all();
           }))
      .def("set_weights",
           guarded<int, In>([](Runtime& self, int bucket, In flat) { self.model.buckets.at(bucket).weights = flat; }))
      .def("set_on_host", guarded<int, bool, std::optional<Tensor>>(
                              [](Runtime& self, int bucket, bool weights, std::optional<Tensor> gradient) {
                                self.model.buckets.at(bucket).on_host = weights;
                                self.gradients.set_home(bucket, gradient.value_or(Tensor()));
                              }))
      .def("receive", guarded<int>([](Runtime& self, int bucket) { self.gradients.receive(bucket); }))
      .def("sample_waits", guarded<bool>([](Runtime& self, bool next) { self.model.waits.sample(next); }))
      .def("waits", guarded([](Runtime& self) { return self.model.waits.latest(); }))
      .def("settle", guarded([](Runtime& self) { self.scheduler.settle(); }))
      .def_property_readonly("forward_has_ended",
                             [](const Runtime& self) { return self.scheduler.forward_has_ended(); })
      .def("ask_for_leaner_plan",
           guarded<int64_t>([](Runtime& self, int64_t prefetch) { self.scheduler.ask_for_leaner_plan(prefetch); }))
      .def(
          "agreed_plan", [](Runtime& self, bool backward) { return self.scheduler.agreed_plan(backward); },
          py::arg("backward"))
      .def("note", [](Runtime& self, const char* kind) { self.model.note(kind); })
      .def("bucket",
           [](Runtime& self, int index) -> BucketStatus {
             const auto& gradient = self.gradients[index];
             return {gradient.local,
                     gradient.reduced,
                     self.weights[index].whole,
                     self.scheduler.bucket(index).holds,
                     self.weights[index].gathers,
                     gradient.reduces,
                     gradient.merges};
           })
      .def("has_grads",
           [](const Runtime& self) {
             return c10::fmap(self.gradients.marks, [](const auto& marks) { return marks.has_grad; });
           })
      .def_property(
          "scale", [](Runtime& self) { return self.gradients.scale; },
          [](Runtime& self, In scale) { self.gradients.scale = scale; })
      .def_property(
          "peak_gathered_bytes", [](Runtime& self) { return self.model.peak_gathered_bytes; },
          [](Runtime& self, int64_t bytes) { self.model.peak_gathered_bytes = bytes; })
      .def_property_readonly("events", [](const Runtime& self) { return self.model.events; })
      .def_property_readonly("negotiations", [](const Runtime& self) { return self.scheduler.negotiations; })
      .def_property_readonly("plan_misses", [](const Runtime& self) { return self.scheduler.plan_misses; })
      .def_property_readonly("latest_miss", [](const Runtime& self) { return self.scheduler.latest_miss; })
      .def_readwrite("sync", &Runtime::sync)
      .def_readonly("handles", &Runtime::handles)
      .def_readonly("took_eager_path", &Runtime::took_eager_path)
      .def_readonly("needs_flush", &Runtime::needs_flush)
      .def_property_readonly("is_settled", [](const Runtime& self) { return self.scheduler.is_settled(); })
      .def_readonly("entries", &Runtime::entries)
      .def_readwrite("backwards", &Runtime::backwards);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  bind_operator<Tensor, In, int64_t>(module, "reduce_grad");
  bind_operator<void, In, In, int64_t>(module, "reduce_grad_mm");
  bind_operator<Tensor, In>(module, "sync_grad");
  bind_operator<Tensor, In, at::IntArrayRef, at::IntArrayRef, at::ScalarType>(module, "allgather_param");
  bind_operator<Tensor, In, In>(module, "wait_allgather");
  bind_operator<void, In, In>(module, "release_param");
  module.def("set_adopter", &set_adopter);
  module.def("resolve", &resolve);
  module.def("forbid_memory_access", [](In tensor, Text message) {
    tensor.unsafeGetTensorImpl()->release_storage_and_set_meta_custom_data_ptr_error_msg_(message);
  });
  module.def("move_to_copy", [](const c10::Storage& storage) {  // all tensors on it then share new memory
    const auto bytes = at::empty({0}, at::device(storage.device()).dtype(at::kByte)).set_(storage).clone();
    storage.set_data_ptr_noswap(bytes.storage().set_data_ptr(at::DataPtr(nullptr, storage.device())));
  });
  module.def("make_plan", &make_plan);
  bind_ranks(module);
  bind_data(module);
  bind_runtime(module);
  for (const auto bind : MoreBindings::all) bind(module);
}
