// Programmatic dependent launch. Kernels run one after the other here, so this finds what an overlap would spoil.
#pragma once

#include <map>
#include <memory>

#include "machine/kernel.h"

// What some kernels that may overlap have written, and what they have read before their griddepcontrol.wait.
class Overlap {
 public:
  // One bit for each byte of an allocation.
  class Bytes {
   public:
    explicit Bytes(u64 size) : words(static_cast<u64*>(std::calloc(size / 64 + 1, sizeof(u64))), std::free) {}

    // Returns whether any of them is new.
    bool add(u64 offset, u64 size) {
      u64 fresh = 0;
      for_words(offset, size, [&](u64& word, u64 bits) { fresh |= bits & ~word, word |= bits; });
      return fresh;
    }

    bool has_any(u64 offset, u64 size) const {
      u64 found = 0;
      for_words(offset, size, [&](u64& word, u64 bits) { found |= bits & word; });
      return found;
    }

   private:
    std::unique_ptr<u64[], void (*)(void*)> words;

    template <class F>
    void for_words(u64 offset, u64 size, F body) const {
      for (u64 count; size; offset += count, size -= count) {
        count = std::min(size, 64 - offset % 64);
        body(words[offset / 64], ~0ull >> (64 - count) << offset % 64);
      }
    }
  };

  Bytes& written(const Allocation& allocation) { return bytes_of(writes, allocation); }
  void read_early(const Allocation& allocation, u64 offset, u64 size, const Site& site);
  // Fails if an early read since the last check is of written memory. `writers` names the kernels for the report.
  void check(const char* writers);

 private:
  using Key = std::pair<u64, u64>;  // An allocation's address and size.

  struct EarlyRead {
    Key allocation;
    u64 offset, size;
    Site site;
  };

  std::map<Key, Bytes> writes, reads;
  std::vector<EarlyRead> early_reads;

  static Bytes& bytes_of(std::map<Key, Bytes>& all, const Allocation& allocation) {
    return all.try_emplace({allocation.base, allocation.size}, allocation.size).first->second;
  }
};
