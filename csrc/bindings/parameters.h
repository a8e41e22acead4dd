#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "array/dtype.h"
#include "bindings/python.h"
#include "codec/policy.h"

namespace allrail {

// A vectorcall's arguments, as CPython passes them.
struct CallArguments {
  PyObject* const* values;
  size_t positional_count;
  PyObject* keyword_names;
};

inline std::string_view to_string_view(py::handle text) {
  Py_ssize_t size = 0;
  const char* utf8 = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (utf8 == nullptr) throw py::error_already_set();
  return {utf8, static_cast<size_t>(size)};
}

// Returns the arguments in the order of `names`. An absent or None argument is a null handle.
template <size_t kCount>
std::array<py::handle, kCount> parse_arguments(
    const CallArguments& arguments,
    const char* const (&names)[kCount],  // NOLINT(modernize-avoid-c-arrays)
    size_t required_count, size_t max_positional) {
  if (arguments.positional_count > max_positional)
    throw_argument_error("takes at most ", max_positional, " positional arguments");
  std::array<py::handle, kCount> values{};
  std::copy_n(arguments.values, arguments.positional_count, values.begin());
  const Py_ssize_t keyword_count =
      arguments.keyword_names != nullptr ? PyTuple_GET_SIZE(arguments.keyword_names) : 0;
  for (Py_ssize_t i = 0; i < keyword_count; ++i) {
    const std::string_view keyword = to_string_view(PyTuple_GET_ITEM(arguments.keyword_names, i));
    const auto index = static_cast<size_t>(std::ranges::find(names, keyword) - names);
    if (index == kCount) throw_argument_error("has no argument named '", keyword, "'");
    if (values[index]) throw_argument_error("got two values for '", keyword, "'");
    values[index] = arguments.values[arguments.positional_count + static_cast<size_t>(i)];
  }
  for (size_t i = 0; i < kCount; ++i) {
    if (values[i].is_none()) values[i] = {};
    if (i < required_count && !values[i])
      throw_argument_error("needs the argument '", names[i], "'");
  }
  return values;
}

// Returns 0 if `value` is null.
inline int64_t parse_integer(py::handle value, const char* name) {
  if (!value) return 0;
  const int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw_argument_error(name, " must be a 64-bit integer; got ", Py_TYPE(value.ptr())->tp_name);
  }
  return result;
}

// Negative zero becomes zero, so that ranks with equal values have equal bits.
inline float parse_float(py::handle value, const char* name, float default_value) {
  if (!value) return default_value;
  const double result = PyFloat_AsDouble(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    throw_argument_error(name, " must be a number; got ", Py_TYPE(value.ptr())->tp_name);
  }
  if (std::isnan(result) || std::abs(result) > std::numeric_limits<float>::max())
    throw_argument_error(name, "=", result, " is not a finite float32");
  return static_cast<float>(result) + 0.0F;
}

// Returns an empty vector if `values` is null.
inline std::vector<int64_t> parse_integers(py::handle values, const char* name) {
  std::vector<int64_t> result;
  if (!values) return result;
  if (!py::isinstance<py::iterable>(values))
    throw_argument_error(name, " must be a sequence of integers, one per rank");
  for (const py::handle value : values) result.push_back(parse_integer(value, name));
  if (result.empty()) throw_argument_error(name, " is empty");
  return result;
}

// Returns the index of the string `value` in `names`. `requirement` starts the error message.
inline size_t parse_name(py::handle value, std::span<const std::string_view> names,
                         const char* requirement) {
  const bool is_string = PyUnicode_Check(value.ptr());
  const auto name = std::ranges::find(names, is_string ? to_string_view(value) : "");
  if (name == names.end()) {
    throw_argument_error(
        requirement, "; got ",
        is_string ? py::repr(value).cast<std::string>() : Py_TYPE(value.ptr())->tp_name);
  }
  return static_cast<size_t>(name - names.begin());
}

inline ReduceOp parse_reduce_op(py::handle value) {
  if (!value) return ReduceOp::kSum;
  return static_cast<ReduceOp>(
      parse_name(value, kReduceOpNames, "op must be 'sum', 'avg', 'max', 'min' or 'prod'"));
}

inline std::optional<Compression> parse_compression(py::handle value) {
  if (!value) return std::nullopt;
  return static_cast<Compression>(
      parse_name(value, kCompressionNames,
                 "compression must be 'auto', 'none', 'lossless', 'int8' or 'int6'"));
}

}  // namespace allrail
