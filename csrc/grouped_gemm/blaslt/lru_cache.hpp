// A bounded cache that forgets the entry used longest ago. Not thread-safe.
#pragma once

#include <cstddef>
#include <list>
#include <map>

namespace grouped_gemm {

template <class Key, class Value>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}

  // The reference holds until the next call.
  template <class Make>
  Value& get(const Key& key, Make make) {
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
    } else {
      entries_.emplace_front(key, make());
      index_[key] = entries_.begin();
      if (entries_.size() > capacity_) {
        index_.erase(entries_.back().first);
        entries_.pop_back();
      }
    }
    return entries_.front().second;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;  // the latest first
  size_t capacity_;
  Entries entries_;
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace grouped_gemm
