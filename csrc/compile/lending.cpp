// Exchanges the tensors under Python objects, so that an optimizer's step finds its own parameters over other memory.
//
// torch.utils.swap_tensors is for good, so it refuses a tensor that anything else refers to, even weakly, as a
// profiler does. Here those references stay with their tensor, which gets its object back before they are used.

#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

namespace dc {
namespace {

void put_under(const py::object& object, const at::Tensor& tensor) {
  reinterpret_cast<THPVariable*>(object.ptr())->cdata = tensor;
  tensor.unsafeGetTensorImpl()->pyobj_slot()->store_pyobj(object.ptr());
}

// A tensor with several holders holds one reference to its object. The lists are such holders, so the counts stay
// right.
void exchange_objects(at::TensorList these, at::TensorList those) {
  const py::gil_scoped_acquire gil;
  for (size_t i = 0; i < these.size(); ++i) {
    const py::object first = py::cast(these[i]), second = py::cast(those.at(i));
    put_under(first, those[i]);
    put_under(second, these[i]);
  }
}

}  // namespace
}  // namespace dc

TORCH_LIBRARY_FRAGMENT(dc, library) {
  library.def("exchange_objects(Tensor[] these, Tensor[] those) -> ()", dc::exchange_objects);
}
