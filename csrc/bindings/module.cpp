#include "array/reduce.h"
#include "bindings/experts.h"
#include "bindings/profiler.h"
#include "bindings/python.h"

PYBIND11_MODULE(_core, module) {
  using namespace allrail;
  module.doc() = "allrail's native core. Not a public interface.";
  module.attr("INSTRUCTION_SET") = get_instruction_sets().front().name;
  bind_errors();
  bind_links(module);
  bind_communicator(module);
  bind_dispatched_tokens(module);
  bind_profiler(module);
  bind_gpu(module);
  bind_codec(module);
  bind_bulk(module);
#ifdef ALLRAIL_VERBS
  bind_verbs(module);
  module.attr("HAS_VERBS") = true;
#else
  module.attr("HAS_VERBS") = false;
#endif
}
