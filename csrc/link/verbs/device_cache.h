// Needs no verbs header, so a build without verbs can hold a cache too.
#pragma once

#include <memory>
#include <string>

#include "base/weak_cache.h"

namespace allrail {

class VerbsDevice;

// The open devices of a process. Thread-safe.
class VerbsDeviceCache {
 public:
  // Opens the device unless it is open already and has not been removed since. Throws with code
  // ENODEV if there is no such device.
  std::shared_ptr<VerbsDevice> open_device(const std::string& name);

 private:
  WeakCache<std::string, VerbsDevice> devices_;
};

}  // namespace allrail
