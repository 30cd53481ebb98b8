#include "fault_origin.h"

#include <signal.h>
#include <unistd.h>

namespace outlast {
namespace {

volatile uint64_t* origin_cell;

void on_fault(int number, siginfo_t* info, void*) {
#if defined(__linux__)
  const bool sent = info->si_code <= 0;
#else
  // macOS never sets SI_USER. It names no sender of SIGSEGV, SIGBUS, SIGILL or SIGFPE either, so those count as faults.
  const bool sent = info->si_pid != 0;
#endif
  *origin_cell = sent && info->si_pid != getpid() ? 1 : 2;
  signal(number, SIG_DFL);  // POSIX lets SA_RESETHAND leave SIGILL and SIGTRAP as they are
  raise(number);
}

}  // namespace

void record_signal_origin(int signal, uint64_t* cell) {
  origin_cell = cell;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO;
  sigaction(signal, &action, nullptr);
}

}  // namespace outlast
