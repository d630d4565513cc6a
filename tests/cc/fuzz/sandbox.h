#pragma once

#include <filesystem>
#include <string>

namespace paramd::fuzz {

// An empty snapshot directory. While it lives, the process ends before any call that would open,
// examine, create or rename a path outside that directory's layout. Only one may exist at a time.
class Sandbox {
 public:
  Sandbox();
  Sandbox(const Sandbox&) = delete;
  Sandbox& operator=(const Sandbox&) = delete;
  ~Sandbox();

  const std::filesystem::path& root() const { return root_; }

  // Creates the file's directories too.
  void Write(const std::string& relative, const std::string& content) const;

 private:
  const std::filesystem::path root_;
};

}  // namespace paramd::fuzz
