// torch's recorder includes this library, which the wheel lacks. Its JSON dump has to parse, and is never instantiated.
#pragma once
#include <list>
#include <string>

namespace nlohmann {
struct json {
  template <class Key> json& operator[](const Key&);
  template <class Value> json& operator=(const Value&);
  std::string dump() const;
};
}
