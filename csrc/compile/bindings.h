// What every file with bindings for Python shares.
#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "autograd/runtime.h"

namespace dc {

using In = const Tensor&;
using Text = const std::string&;
using Sizes = std::vector<int64_t>;

// A call that may wait for other ranks, or for the engine's threads, lets go of the GIL.
using Blocking = py::call_guard<py::gil_scoped_release, CoreGuard>;

// Wraps a function of a runtime, so that it runs without the GIL and on the runtime's stream.
template <class... Args, class Call>
auto guarded(Call call) {
  return [call](Runtime& runtime, Args... args) {
    const py::gil_scoped_release release;
    const StreamGuard guard(runtime);
    return std::invoke(call, runtime, args...);
  };
}

// A file in features/ defines one of these, to add its own bindings to the module.
struct MoreBindings {
  explicit MoreBindings(void (*bind)(py::module_&)) { all.push_back(bind); }
  static inline std::vector<void (*)(py::module_&)> all;
};

}  // namespace dc
