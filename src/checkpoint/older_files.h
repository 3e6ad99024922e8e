// Keeping the files that are in a folder already from hiding a new save.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "headrace/checkpoint_writer.h"

namespace headrace {

// The companions to save: those of `options`, with a config.json that no longer sends loaders to another file of
// weights. Throws CheckpointError if loading would prefer older weights, apply an older adapter to the new ones,
// or misread another variant. Those files are not the save's to remove. The caller holds the folder's lock.
std::map<std::string, std::string> companions_beside_older_files(const std::filesystem::path& folder,
                                                                 const SaveOptions& options);

}  // namespace headrace
