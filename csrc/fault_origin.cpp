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
  const bool sent = info->si_code == SI_USER || info->si_code == SI_QUEUE;
#endif
  *origin_cell = sent && info->si_pid != getpid() ? 1 : 2;
  raise(number);  // SA_RESETHAND has restored the default action
}

}  // namespace

void record_signal_origin(int signal, uint64_t* cell) {
  origin_cell = cell;
  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_RESETHAND;
  sigaction(signal, &action, nullptr);
}

}  // namespace outlast
