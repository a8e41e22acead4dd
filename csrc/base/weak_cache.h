#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace allrail {

// Shares one `Value` for each key for as long as anyone holds it. Thread-safe.
template <class Key, class Value>
class WeakCache {
 public:
  // Returns the living value of `key` if `is_usable(value)`, and otherwise stores `create()`.
  template <class Create, class Predicate>
  std::shared_ptr<Value> get_or_create(const Key& key, Create create, Predicate is_usable) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(values_, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<Value> value = values_[key].lock();
    if (!value || !is_usable(*value)) values_[key] = value = create();
    return value;
  }

  template <class Create>
  std::shared_ptr<Value> get_or_create(const Key& key, Create create) {
    return get_or_create(key, create, [](const Value& /*value*/) { return true; });
  }

  std::vector<std::shared_ptr<Value>> get_values() {
    const std::scoped_lock lock(mutex_);
    std::vector<std::shared_ptr<Value>> values;
    for (const auto& entry : values_) {
      if (auto value = entry.second.lock()) values.push_back(std::move(value));
    }
    return values;
  }

 private:
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Value>> values_;
};

}  // namespace allrail
