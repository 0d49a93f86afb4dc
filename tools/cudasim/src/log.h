// The file named by CUDASIM_LOG: one JSON object per line.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <atomic>

#include "common.h"

inline std::atomic<const char*> log_path = std::getenv("CUDASIM_LOG");

template <class... Parts>
void record(const char* event, const Parts&... fields) {
  const char* path = log_path;
  if (!path || !*path) return;
  // Opened anew for each line, so that a program may empty or move the file between its phases.
  std::string line = join("{\"event\": \"", event, '"', fields..., "}\n");
  int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
  bool is_written = file >= 0 && write(file, line.data(), line.size()) == ssize_t(line.size());
  if (file >= 0) close(file);
  if (!is_written) fail(CUDA_ERROR_INVALID_VALUE, "cannot write to the log, ", path);
}

template <class Value>
std::string field(const char* name, const Value& value) {
  return join(", \"", name, "\": ", value);
}

inline std::string text_field(const char* name, const std::string& text) { return field(name, '"' + text + '"'); }
