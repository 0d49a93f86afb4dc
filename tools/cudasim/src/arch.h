// The device and the driver that are simulated.
#pragma once

#include "common.h"

struct Arch {
  const char* name;
  int number, multiprocessors, clock_khz, l2_bytes;
  u64 most_shared_bytes;  // Of a block that opts in.
};

inline const Arch& arch() {
  static constexpr Arch H100{"H100", 90, 132, 1755000, 50 << 20, 227 << 10};
  static constexpr Arch A100{"A100", 80, 108, 1410000, 40 << 20, 163 << 10};
  static const Arch& chosen = []() -> const Arch& {
    const char* text = std::getenv("CUDASIM_ARCH");
    std::string name = text && *text ? text : "sm_90";
    if (name != "sm_90" && name != "sm_80")
      fail(CUDA_ERROR_INVALID_DEVICE, "CUDASIM_ARCH is ", name, ", but must be sm_90 or sm_80");
    return name == "sm_90" ? H100 : A100;
  }();
  return chosen;
}

inline int driver_version() { return setting("CUDASIM_VERSION", 13000); }

// The newest PTX that the driver compiles, as 86 for 8.6. CUDA 12.6 brought no new one.
inline int newest_ptx() {
  int major = driver_version() / 1000, minor = driver_version() % 1000 / 10;
  return (major - 4) * 10 + minor - (major == 12 && minor >= 6);
}
