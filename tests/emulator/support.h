// What every part of the emulator needs: its settings, a pause, and a way to end the process.
#pragma once

namespace emulator {

// The number in an environment variable. It is read at each use, so a test may change it at will.
double setting(const char* name, double otherwise);
bool is_set(const char* name);

void sleep_s(double seconds);

// Ends the process with a message, where real hardware would hang or give wrong numbers.
[[noreturn, gnu::format(printf, 1, 2)]] void die(const char* format, ...);

}  // namespace emulator
