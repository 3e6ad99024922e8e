// The Python extension. Most files bind one header of the engine, and hold no logic.
#pragma once

#include <nanobind/nanobind.h>

namespace headrace::binding {

namespace nb = nanobind;

void bind_base(nb::module_& module);
void bind_cell(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_checkpoint_io(nb::module_& module);
void bind_device(nb::module_& module);
void bind_device_map(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_gguf(nb::module_& module);
void bind_graph_operators(nb::module_& module);
void bind_handle_kernels(nb::module_& module);
void bind_kv_store(nb::module_& module);
void bind_launch(nb::module_& module);
void bind_machine(nb::module_& module);
void bind_model(nb::module_& module);
void bind_offload(nb::module_& module);
void bind_original_checkpoint(nb::module_& module);
void bind_quantization(nb::module_& module);
void bind_ranks(nb::module_& module);
void bind_rearranging(nb::module_& module);
void bind_residency(nb::module_& module);
void bind_serving(nb::module_& module);
void bind_shortcuts(nb::module_& module);
void bind_steps(nb::module_& module);
void bind_tiles(nb::module_& module);
void bind_training(nb::module_& module);
void bind_weight_store(nb::module_& module);

}  // namespace headrace::binding
