// Tells whether places in Python's heap hold the same objects as before. A large model has tens of thousands.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <unordered_map>
#include <vector>

namespace dc {

// The address of a number that changes with each edit of the dict, for as long as that lives. Null if there is none.
inline const uint64_t* edit_count_of(PyObject* dict) {
#if PY_VERSION_HEX < 0x030C0000
  return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#else
  static auto& counts = *new std::unordered_map<PyObject*, uint64_t>;  // never freed: dicts outlive static objects
  static const int watcher = PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* edited, PyObject*, PyObject*) {
    if (event == PyDict_EVENT_DEALLOCATED) {
      counts.erase(edited);
    } else {
      ++counts[edited];
    }
    return 0;
  });
  if (watcher >= 0 && PyDict_Watch(watcher, dict) == 0) return &counts[dict];
  PyErr_Clear();  // other libraries have taken all of Python's watchers
  return nullptr;
#endif
}

// A place is a collection, or a tuple of a getter and its arguments. `held` lists what each place held, and then the
// place itself. Both lists stay with Python, whose garbage collector can't see a cycle through C++.
//
// Most places have a *stamp*: a word that changes whenever they do. They are read again only if it has.
class PlaceChecker {
 public:
  // Takes the address of each place's stamp, or null.
  explicit PlaceChecker(const std::vector<const void*>& addresses) : starts_(addresses.size() + 1) {
    for (const void* address : addresses) stamps_.push_back({address});
  }

  bool holds_same(const pybind11::list& places, const pybind11::list& held) {
    for (size_t index = 0, count = stamps_.size(); index < count; ++index) {
      if (index + 32 < count) __builtin_prefetch(stamps_[index + 32].address);  // the time goes to cache misses
      Stamp& stamp = stamps_[index];
      uint64_t now = 0;
      if (stamp.address) std::memcpy(&now, stamp.address, sizeof now);
      if (stamp.address && now == stamp.seen) continue;
      Py_ssize_t next = starts_[index];
      if (!matches(PyList_GET_ITEM(places.ptr(), index), held.ptr(), next)) return false;
      stamp.seen = now;
      starts_[index + 1] = next;
    }
    return true;
  }

 private:
  struct Stamp {
    const void* address = nullptr;
    uint64_t seen = UINT64_MAX;  // so the first check reads every place, and finds where each starts
  };

  // Reads a place, and moves `next` past its part of `held`. A getter's error reads as None, and a dict as its keys
  // and values in turn.
  static bool matches(PyObject* place, PyObject* held, Py_ssize_t& next) {
    const auto is_next = [&](PyObject* object) {
      return next < PyList_GET_SIZE(held) && PyList_GET_ITEM(held, next++) == object;
    };
    if (PyTuple_CheckExact(place)) {
      PyObject** call = PySequence_Fast_ITEMS(place);
      const auto got = pybind11::reinterpret_steal<pybind11::object>(
          PyObject_Vectorcall(*call, call + 1, Py_SIZE(place) - 1, nullptr));
      if (!got) PyErr_Clear();
      if (!is_next(got ? got.ptr() : Py_None)) return false;
    } else if (PyDict_Check(place)) {
      PyObject *key = nullptr, *value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(place, &position, &key, &value);) {
        if (!is_next(key) || !is_next(value)) return false;
      }
    } else {
      for (const pybind11::handle item : pybind11::handle(place)) {
        if (!is_next(item.ptr())) return false;
      }
    }
    return is_next(place);
  }

  std::vector<Stamp> stamps_;
  std::vector<Py_ssize_t> starts_;  // by place: where its part of `held` begins
};

}  // namespace dc
