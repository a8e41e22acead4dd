#include <array>

#include "bindings/python.h"

namespace allrail {

py::object make_exception(const Failure& failure, int rank) {
  using namespace py::literals;
  constexpr std::array kClassNames{"AllrailError", "ArgumentError", "StartupError", "MismatchError",
                                   "PeerError"};
  const auto value_or_none = [](bool is_set, const py::object& value) {
    return is_set ? value : py::none();
  };
  return py::module_::import("allrail.errors")
      .attr(kClassNames.at(static_cast<size_t>(failure.kind)))(
          decode_utf8(failure.message), "rank"_a = value_or_none(rank >= 0, py::int_(rank)),
          "peer"_a = value_or_none(failure.peer >= 0, py::int_(failure.peer)),
          "rail"_a = value_or_none(!failure.rail.empty(), decode_utf8(failure.rail)),
          "operation"_a = value_or_none(!failure.operation.empty(), decode_utf8(failure.operation)),
          "sequence"_a = value_or_none(failure.sequence != 0, py::int_(failure.sequence)));
}

void raise_exception(const py::object& exception) {
  PyErr_SetObject(py::type::handle_of(exception).ptr(), exception.ptr());
}

void bind_errors() {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const Error& error) {
      raise_exception(make_exception(error.get_failure(), -1));
    } catch (const std::system_error& error) {
      raise_exception(py::handle(PyExc_OSError)(error.code().value(), decode_utf8(error.what())));
    }
  });
}

}  // namespace allrail
