// A call of one of PyTorch's Python functions, as `__torch_function__` gets it.
#pragma once

#include <algorithm>
#include <vector>

#include "tensors.h"

namespace headrace::binding {

struct Call {
  // Makes the call with as many other arguments.
  nb::object with(const std::vector<nb::object>& others) const {
    const std::size_t positional = arguments.size() - (keywords ? nb::len(keywords) : 0);
    std::vector<PyObject*> items(others.size());
    std::ranges::transform(others, items.begin(), &nb::object::ptr);
    return owned(PyObject_Vectorcall(func.ptr(), items.data(), positional, keywords.ptr()));
  }

  nb::handle func;
  const nb::tuple& arguments;  // The values of the keywords come last.
  nb::handle keywords;         // A tuple of their names, or null.
};

// Whether it is an argument such as a number or a shape, which can be passed on as it is.
inline bool is_plain_value(nb::handle value) {
  PyObject* const object = value.ptr();
  return value.is_none() || PyLong_Check(object) || PyFloat_Check(object) || PyTuple_Check(object) ||
         PyList_Check(object) || PyUnicode_Check(object);
}

}  // namespace headrace::binding
