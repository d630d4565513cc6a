#include "server/log_writer.h"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <string_view>
#include <thread>
#include <utility>

namespace paramd::server {
namespace {

// The text is lost if the file is closed or its disk is full.
void WriteToStderr(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written > 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN || errno == EINTR) {
      pollfd output = {STDERR_FILENO, POLLOUT};
      poll(&output, 1, -1);
    } else {
      return;
    }
  }
}

}  // namespace

LogWriter::LogWriter(std::function<std::string(std::uint64_t)> describe_gap)
    : describe_gap_(std::move(describe_gap)) {
  std::thread(&LogWriter::Run, this).detach();
}

void LogWriter::Write(std::string line) {
  const MutexLock lock(mutex_);
  pending_bytes_ += line.size();
  pending_.push_back(std::move(line));
  for (; pending_bytes_ > kMaxPendingBytes && pending_.size() > 1; pending_.pop_front()) {
    pending_bytes_ -= pending_.front().size();
    ++dropped_;
  }
  changed_.NotifyAll();
}

void LogWriter::Flush() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  const MutexLock lock(mutex_);
  while ((writing_ || !pending_.empty()) && std::chrono::steady_clock::now() < deadline) {
    changed_.WaitFor(mutex_, std::chrono::milliseconds(100));
  }
}

void LogWriter::Run() {
  while (true) {
    std::string line;
    std::uint64_t dropped = 0;
    {
      const MutexLock lock(mutex_);
      writing_ = false;
      changed_.NotifyAll();
      while (pending_.empty()) changed_.Wait(mutex_);
      writing_ = true;
      line = std::move(pending_.front());
      pending_.pop_front();
      pending_bytes_ -= line.size();
      dropped = std::exchange(dropped_, 0);
    }
    if (dropped > 0) WriteToStderr(describe_gap_(dropped));
    WriteToStderr(line);
  }
}

}  // namespace paramd::server
