// The files that a conversion takes along with the weights. headrace/internal/side_files.h says which they are.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "headrace/checkpoint_writer.h"

namespace headrace {

// The configuration files beside `source`, which change together with the weights, for SaveOptions::companions.
std::map<std::string, std::string> companions_of(const Checkpoint& source, const ConvertOptions& options);
// Gives a config.json among them the dtype that the weights are converted to, if a model can compute in that.
std::map<std::string, std::string> with_converted_dtype(std::map<std::string, std::string> companions,
                                                        const ConvertOptions& options);

// Copies the other side files into the folder of `saved`, in bounded memory. A tokenizer, a processor or code that is
// there already stays, and the result gains a warning if it differs from the source's.
SaveResult with_side_files(const Checkpoint& source, SaveResult saved);

}  // namespace headrace
