#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "core/unique_fd.h"

namespace paramd::test {

// Runs a program from the test binary's folder, with pipes to its standard input and output.
class Child {
 public:
  // `environment` has entries such as "NAME=value", to add to this process's.
  Child(const std::string& program, std::vector<std::string> arguments,
        std::vector<std::string> environment = {});
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void WriteLine(const std::string& line);
  std::string ReadLine();  // Empty at the end of its output.

  // After SIGSTOP, this returns only once the child has stopped.
  void Signal(int signal) const;
  void CloseInput() { input_ = UniqueFd(); }
  // Returns the exit status, or the negated number of the signal that ended the child.
  int Wait();

 private:
  pid_t pid_ = 0;  // 0 once the child has been waited for.
  int status_ = 0;
  UniqueFd input_;
  UniqueFd output_;
};

}  // namespace paramd::test
