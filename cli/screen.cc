#include "cli/screen.h"

#include <langinfo.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <clocale>
#include <cstdlib>
#include <string>

#include "core/status.h"

// This comes last, since its macros would break other headers.
#define NCURSES_NOMACROS
#define NCURSES_WIDECHAR 1
#include <curses.h>

namespace paramd::cli {
namespace {

using ColorNumber = NCURSES_PAIRS_T;

// An ink's color pair has the number of the ink.
constexpr std::array<std::pair<Ink, ColorNumber>, 6> kColors = {{{Ink::kRed, COLOR_RED},
                                                                 {Ink::kGreen, COLOR_GREEN},
                                                                 {Ink::kYellow, COLOR_YELLOW},
                                                                 {Ink::kBlue, COLOR_BLUE},
                                                                 {Ink::kMagenta, COLOR_MAGENTA},
                                                                 {Ink::kCyan, COLOR_CYAN}}};
constexpr ColorNumber kTerminalsOwnColor = -1;

std::string Variable(const char* name) {
  const char* const value = std::getenv(name);
  return value == nullptr ? "" : value;
}

attr_t AttributesOf(Ink ink, bool has_color) {
  if (ink == Ink::kFaint) return A_DIM;
  if (ink == Ink::kInverse) return A_REVERSE | A_BOLD;
  return ink == Ink::kBold || (ink == Ink::kRed && !has_color) ? A_BOLD : A_NORMAL;
}

}  // namespace

absl::Status Screen::Check() {
  const std::string remedy = "; 'paramctl status --watch' works without one";
  if (isatty(STDIN_FILENO) == 0 || isatty(STDOUT_FILENO) == 0) {
    return FailedPrecondition("top needs a terminal as its standard input and output", remedy);
  }
  if (const std::string type = Variable("TERM"); type.empty() || type == "dumb") {
    return FailedPrecondition("top needs a terminal that it can draw on, but $TERM is '", type, "'",
                              remedy);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Screen>> Screen::Open() {
  RETURN_IF_ERROR(Check());
  static_cast<void>(std::setlocale(LC_CTYPE, ""));
  // With these set, ncurses would never follow a change of the terminal's size.
  unsetenv("COLUMNS");
  unsetenv("LINES");
  // A server often lacks the description of a new terminal, and those all understand xterm's codes.
  if (newterm(nullptr, stdout, stdin) == nullptr &&
      newterm("xterm-256color", stdout, stdin) == nullptr) {
    return FailedPrecondition("no description of terminal '", Variable("TERM"),
                              "' is installed; on Debian, it is in ncurses-base or ncurses-term");
  }
  return std::unique_ptr<Screen>(new Screen());
}

Screen::Screen()
    : has_unicode_(std::string(nl_langinfo(CODESET)) == "UTF-8"),
      has_color_(Variable("NO_COLOR").empty() && has_colors()) {
  cbreak();
  noecho();
  curs_set(0);
  keypad(stdscr, true);
  if (!has_color_) return;
  start_color();
  const ColorNumber background = use_default_colors() == OK ? kTerminalsOwnColor : COLOR_BLACK;
  for (const auto& [ink, color] : kColors) {
    init_pair(static_cast<ColorNumber>(ink), color, background);
  }
}

Screen::~Screen() { endwin(); }

Surface Screen::surface() const {
  return {getmaxx(stdscr), getmaxy(stdscr), has_unicode_, has_color_};
}

void Screen::Show(const Canvas& canvas) {
  werase(stdscr);
  for (int y = 0; y < canvas.surface().height; ++y) {
    for (int x = 0; x < canvas.surface().width; ++x) {
      const auto& [characters, ink] = canvas.at(x, y);
      if (characters.empty()) continue;
      const auto pair =
          static_cast<ColorNumber>(has_color_ && ink >= Ink::kRed ? ink : Ink::kPlain);
      cchar_t cell = {};
      setcchar(&cell, characters.c_str(), AttributesOf(ink, has_color_), pair, nullptr);
      mvwadd_wch(stdscr, y, x, &cell);
    }
  }
  wrefresh(stdscr);
}

Key Screen::ReadKey(std::chrono::milliseconds longest) {
  constexpr int kControlL = '\f';
  wtimeout(stdscr, static_cast<int>(longest.count()));
  switch (wgetch(stdscr)) {
    case 'q':
    case 'Q':
      return Key::kQuit;
    case KEY_RIGHT:
    case KEY_DOWN:
    case '\t':
      return Key::kNext;
    case KEY_LEFT:
    case KEY_UP:
    case KEY_BTAB:
      return Key::kPrevious;
    case '+':
    case '=':
      return Key::kZoomIn;
    case '-':
      return Key::kZoomOut;
    case kControlL:
      clearok(curscr, true);
      return Key::kRedraw;
    case KEY_RESIZE:
      return Key::kRedraw;
    default:
      // With no events asked for, poll reports only a hang-up or an error.
      pollfd input = {.fd = STDIN_FILENO};
      return poll(&input, 1, 0) > 0 ? Key::kQuit : Key::kNone;
  }
}

}  // namespace paramd::cli
