// A record of reads, stalls and compute, in Chrome's trace format, which Perfetto and chrome://tracing show.
//
// A process has one, which all its stores write to. HEADRACE_TIMELINE=PATH keeps one from the first store until the
// process exits. Both functions are thread-safe.
#pragma once

#include <filesystem>

namespace headrace {

// Replaces the file. In a job of several ranks, each puts ".rank-N" before the extension, and a process that
// finds another writing there puts ".process-ID". Forked children record nothing.
// Throws CheckpointError if it cannot be made, and ArgumentError if a timeline is being kept already.
void start_timeline(const std::filesystem::path& path);
// Completes the file, if there is one. Throws CheckpointError if any of it could not be written.
void stop_timeline();

}  // namespace headrace
