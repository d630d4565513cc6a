// The terminal in full-screen mode. Only this file's source uses ncurses.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "cli/display/canvas.h"

namespace paramd::cli {

enum class Key : std::uint8_t { kNone, kQuit, kNext, kPrevious, kZoomIn, kZoomOut, kRedraw };

// There may be only one at a time. The destructor leaves the terminal as it was.
class Screen {
 public:
  // Fails if standard input and output are no terminal that can be drawn on.
  static absl::Status Check();
  static absl::StatusOr<std::unique_ptr<Screen>> Open();

  Screen(const Screen&) = delete;
  Screen& operator=(const Screen&) = delete;
  ~Screen();

  Surface surface() const;
  void Show(const Canvas& canvas);

  // A change of size gives kRedraw, and a terminal that has gone gives kQuit.
  Key ReadKey(std::chrono::milliseconds longest);

 private:
  Screen();

  bool has_unicode_;
  bool has_color_;
};

}  // namespace paramd::cli
