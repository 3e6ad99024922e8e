#include <cstring>
#include <exception>

#include "binding.h"
#include "headrace/error.h"

namespace headrace::binding {
namespace {

// The classes live in headrace.errors, so that catching one does not load the extension.
void set_python_error(const char* class_name, const std::exception& error) {
  const nb::object message = nb::steal(
      PyUnicode_DecodeUTF8(error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
  PyErr_SetObject(nb::module_::import_("headrace.errors").attr(class_name).ptr(), message.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const CheckpointError& error) {
    set_python_error("CheckpointError", error);
  } catch (const BudgetError& error) {
    set_python_error("BudgetError", error);
  } catch (const ArgumentError& error) {
    set_python_error("ArgumentError", error);
  } catch (const RangeError& error) {
    set_python_error("RangeError", error);
  } catch (const HeadraceError& error) {
    set_python_error("HeadraceError", error);
  }
}

}  // namespace
}  // namespace headrace::binding

NB_MODULE(_engine, module) {
  using namespace headrace::binding;
  // Models are often still alive when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  bind_base(module);
  bind_checkpoint(module);
  bind_quantization(module);
  bind_original_checkpoint(module);
  bind_device_map(module);
  bind_residency(module);
  bind_model(module);
  bind_weight_store(module);
  bind_gguf(module);
  bind_cell(module);
  bind_handle_kernels(module);
  bind_shortcuts(module);
  bind_graph_operators(module);
  bind_generation(module);
  bind_kv_store(module);
  bind_tiles(module);
  bind_rearranging(module);
  bind_device(module);
  bind_checkpoint_io(module);
  bind_training(module);
  bind_offload(module);
  bind_ranks(module);
  bind_steps(module);
  bind_launch(module);
  bind_machine(module);
  bind_serving(module);
}
