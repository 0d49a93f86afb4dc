#include "machine/overlap.h"

void Overlap::read_early(const Allocation& allocation, u64 offset, u64 size, const Site& site) {
  if (bytes_of(reads, allocation).add(offset, size))
    early_reads.push_back({{allocation.base, allocation.size}, offset, size, site});
}

void Overlap::check(const char* writers) {
  for (const EarlyRead& read : early_reads) {
    auto found = writes.find(read.allocation);
    if (found == writes.end() || !found->second.has_any(read.offset, read.size)) continue;
    read.site.fault(CUDA_ERROR_LAUNCH_FAILED,
                    join("a dependent kernel reads, before its griddepcontrol.wait, what ", writers,
                         " writes, at offset ", read.offset, " in an allocation of ", read.allocation.second,
                         " bytes"));
  }
  early_reads.clear();
  reads.clear();
}
