// Lets code that has launched no kernel take back what it did on the host.
#pragma once

#include <functional>
#include <tuple>

namespace dc {

using Undo = std::function<void()>;

// Calling the result gives the fields the values that they have now.
template <class... Fields>
Undo undo_of(Fields&... fields) {
  return [live = std::tie(fields...), saved = std::tuple(fields...)]() mutable { live = saved; };
}

}  // namespace dc
