// What every file shares, and the places where torch versions differ.
#pragma once

#include <ATen/ATen.h>
#include <torch/csrc/autograd/function.h>
#include <torch/version.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define DC_TORCH_AT_LEAST(minor) (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= (minor))

namespace dc {

using at::Tensor;
using torch::autograd::Node;
using NodePtr = decltype(torch::autograd::get_current_node());

// The runtime's buffers are ordinary tensors, whatever mode the caller is in.
struct PlainMode {
  c10::InferenceMode inference{false};
  at::NoGradGuard grad;
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
};

// Held by whichever thread is in a runtime or talks to other ranks. Never taken while holding the GIL.
inline std::recursive_mutex& process_mutex = *new std::recursive_mutex;

// Ends the message of every wait that failed.
inline constexpr const char* kWhyRanksGoMissing =
    ". Another rank has died, raised or stalled: look at its output. Or it never makes this call, which every rank "
    "must. Or it waits in a collective of your own or of another model's group: ranks whose paths through the model "
    "differ must make those after backward().\n";

inline constexpr const char* kOneThread = "Train all models from one thread, or give each a process of its own.";

// The same on every rank, and safe to negate.
inline int64_t fingerprint(const std::string& text) {
  uint64_t hash = 14695981039346656037ull;
  for (unsigned char letter : text) hash = (hash ^ letter) * 1099511628211ull;
  return static_cast<int64_t>(hash >> 1);
}

}  // namespace dc
