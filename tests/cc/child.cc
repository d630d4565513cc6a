#include "tests/cc/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace paramd::test {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::pair<UniqueFd, UniqueFd> NewPipe() {
  std::array<int, 2> ends{};
  PARAMD_CHECK(pipe2(ends.data(), O_CLOEXEC) == 0);
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

}  // namespace

Child::Child(const std::string& program, std::vector<std::string> arguments,
             std::vector<std::string> environment) {
  arguments.insert(arguments.begin(),
                   std::filesystem::read_symlink("/proc/self/exe").replace_filename(program));
  environment.push_back("NCCL_HOSTID=" + RandomHex());
  // The added entries come first, so they override inherited ones of the same name.
  for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);

  auto [its_input, our_input] = NewPipe();
  auto [our_output, its_output] = NewPipe();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, its_input.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, its_output.get(), STDOUT_FILENO);
  PARAMD_CHECK(posix_spawn(&pid_, arguments[0].c_str(), &actions, nullptr,
                           Pointers(arguments).data(), Pointers(environment).data()) == 0);
  posix_spawn_file_actions_destroy(&actions);
  input_ = std::move(our_input);
  output_ = std::move(our_output);
}

Child::~Child() {
  Signal(SIGKILL);
  Wait();
}

void Child::WriteLine(const std::string& line) {
  const std::string text = line + "\n";
  PARAMD_CHECK(std::cmp_equal(write(input_.get(), text.data(), text.size()), text.size()));
}

std::string Child::ReadLine() {
  std::string line;
  for (char c = 0; read(output_.get(), &c, 1) == 1 && c != '\n';) line += c;
  return line;
}

void Child::Signal(int signal) const {
  if (pid_ == 0) return;
  kill(pid_, signal);
  if (signal == SIGSTOP) waitpid(pid_, nullptr, WUNTRACED);
}

int Child::Wait() {
  if (pid_ != 0) waitpid(std::exchange(pid_, 0), &status_, 0);
  return WIFEXITED(status_) ? WEXITSTATUS(status_) : -WTERMSIG(status_);
}

}  // namespace paramd::test
